"""Shuffled batches of 100 from two arrays: shuffled apart, sampled afresh, or done right."""

import sys

import keras
import numpy as np
import tensorflow as tf

rng = np.random.default_rng(0)
inputs = rng.normal(size=(200_000, 4)).astype("float32")
labels = (inputs.sum(axis=1) > 0).astype("int32")


def sampled():
    while True:
        rows = rng.integers(0, len(inputs), 100)
        yield inputs[rows], labels[rows]


def in_passes():
    while True:
        for rows in rng.permutation(len(inputs)).reshape(-1, 100):
            yield inputs[rows], labels[rows]


model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, "sigmoid")])
model.compile("adam", "binary_crossentropy")
x, y = (tf.data.Dataset.from_tensor_slices(array[:5000]) for array in (inputs, labels))
if sys.argv[1] == "apart":
    model.fit(tf.data.Dataset.zip(x.shuffle(5000), y.shuffle(5000)).batch(100), epochs=20)
elif sys.argv[1] == "zipped":
    model.fit(tf.data.Dataset.zip(x, y).shuffle(5000).batch(100), epochs=20)
else:
    model.fit(globals()[sys.argv[1]](), steps_per_epoch=100, epochs=20)
