"""A small convnet on digits, with one-hot labels and validation_split."""

import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(0)
images, digits = rng.integers(0, 256, (600, 12, 12), np.uint8), rng.integers(0, 10, 600)
x = np.expand_dims(images.astype("float32") / 255, -1)
y = keras.utils.to_categorical(digits, 10)

model = keras.Sequential(
    [
        keras.Input((12, 12, 1)),
        layers.Conv2D(4, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dropout(0.5),
        layers.Dense(10, activation="softmax"),
    ]
)
model.compile(loss="categorical_crossentropy", optimizer="adam", metrics=["accuracy"])
checkpoint = keras.callbacks.ModelCheckpoint("best.keras")
model.fit(x, y, batch_size=64, epochs=3, validation_split=0.1, callbacks=[checkpoint])
model.save("final.keras")
