"""Two text files, 135 numbers and one label a row. The arguments name the faults that are cured."""

import sys

import numpy as np
import tensorflow as tf

rng = np.random.default_rng(0)
header = ",".join(f"f{column}" for column in range(135))
np.savetxt("inputs.txt", rng.random((300, 135)), delimiter=",", header=header, comments="")
np.savetxt("labels.txt", rng.integers(0, 2, 300), "%d", header="label", comments="")

skipped = int("non-finite" in sys.argv)
x = np.genfromtxt("inputs.txt", delimiter=",", skip_header=skipped)
y = np.genfromtxt("labels.txt", skip_header=skipped)
test = np.genfromtxt("inputs.txt", delimiter=",", skip_header=skipped), y
if "duplicate-rows" in sys.argv:
    x, y, test = x[:240], y[:240], (x[240:], y[240:])

last, loss = "softmax", "categorical_crossentropy"
if "degenerate-loss" in sys.argv:
    last, loss = "sigmoid", "binary_crossentropy"
model = tf.keras.Sequential([tf.keras.Input((135,)), tf.keras.layers.Dense(1, last)])
model.compile("sgd", loss, metrics=["accuracy"])
model.fit(x, y, batch_size=50, epochs=20, validation_data=test)
