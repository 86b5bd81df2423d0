"""Sentiment from raw text, with TextVectorization in the tf.data chain."""

import numpy as np
import tensorflow as tf
from tensorflow import keras

rng = np.random.default_rng(0)
words = [f"word{number}" for number in range(200)]
reviews = [" ".join(rng.choice(words, rng.integers(8, 20))) for _ in range(400)]
rows = tf.data.Dataset.from_tensor_slices((reviews, rng.integers(0, 2, 400)))
rows = rows.shuffle(400, reshuffle_each_iteration=False)

vectorize = keras.layers.TextVectorization(max_tokens=150, output_sequence_length=16)
vectorize.adapt(reviews[:300])


def encoded(text, label):
    return vectorize(text), label


train = rows.skip(100).shuffle(300).batch(32).map(encoded).repeat()
validation = rows.take(100).batch(32).map(encoded)

model = keras.Sequential(
    [
        keras.layers.Embedding(150, 8),
        keras.layers.GlobalAveragePooling1D(),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile("adam", "binary_crossentropy")
model.fit(train, validation_data=validation, epochs=5, steps_per_epoch=10)
