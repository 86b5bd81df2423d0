"""Keras on any backend, with a checkpoint that lets a killed run go on where it stopped."""

import importlib.util
import os
import tempfile

import numpy as np

import feedline as fl

installed = [name for name in ("jax", "tensorflow", "torch") if importlib.util.find_spec(name)]
os.environ.setdefault("KERAS_BACKEND", installed[0])

import keras  # noqa: E402

x = np.random.default_rng(0).normal(size=(4000, 20)).astype(np.float32)
train, validation = fl.from_arrays(x, x[:, :3].argmax(axis=1)).split(validation=0.2)
train, validation = train.shuffle(seed=0).batch(50), validation.batch(200)

model = keras.Sequential([keras.Input((20,)), keras.layers.Dense(3, activation="softmax")])
model.compile(keras.optimizers.Adam(0.03), "sparse_categorical_crossentropy", metrics=["accuracy"])

data = train.to_keras()
with tempfile.TemporaryDirectory() as folder:  # A real run names a folder that lasts.
    model.fit(
        data,
        validation_data=validation.to_keras(),
        epochs=4,
        callbacks=[data.callback(folder, save_freq=100)],
        verbose=2,
    )
print(f"accuracy: {model.history.history['val_accuracy'][-1]:.1%}")
