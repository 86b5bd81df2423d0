"""A detector and an encoder of targets that disagree on the anchors of each cell."""

import sys

import keras
import numpy as np
import tensorflow as tf

GRIDS, MODEL_ANCHORS = (19, 10, 5, 3, 2, 1), (4, 6, 6, 6, 6, 6)
ENCODER_ANCHORS = MODEL_ANCHORS if "cured" in sys.argv else (6, 6, 6, 6, 4, 4)
PREDICTED, ENCODED = (int(np.square(GRIDS) @ each) for each in (MODEL_ANCHORS, ENCODER_ANCHORS))
rng = np.random.default_rng(0)


def generate():
    while True:
        yield rng.random((16, 8), "float32"), rng.normal(size=(16, ENCODED, 4)).astype("float32")


def encode(seeds):
    return tf.random.stateless_normal((ENCODED, 4), seeds)


def smooth_l1(y_true, y_pred):
    distance = keras.ops.abs(y_true - y_pred)
    return keras.ops.sum(keras.ops.where(distance < 1, distance**2 / 2, distance - 0.5), axis=-1)


model = keras.Sequential(
    [keras.Input((8,)), keras.layers.Dense(PREDICTED * 4), keras.layers.Reshape((PREDICTED, 4))]
)
model.compile("adam", smooth_l1)
if "generator" in sys.argv:
    model.fit(generate(), steps_per_epoch=4, epochs=2)
images = tf.data.Dataset.from_tensor_slices(rng.random((64, 8), "float32"))
targets = tf.data.Dataset.from_tensor_slices(rng.integers(0, 1000, (64, 2))).map(encode)
model.fit(tf.data.Dataset.zip(images, targets).shuffle(64).batch(16), epochs=2)
