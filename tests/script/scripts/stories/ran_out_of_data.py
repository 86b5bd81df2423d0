"""Ready-made windows, cut into parts in one of several ways. The last argument is their number."""

import sys

import numpy as np
import tensorflow as tf
from numpy.lib.stride_tricks import sliding_window_view

way, count = sys.argv[1], int(sys.argv[2])
series = np.random.default_rng(0).normal(size=count + 59).astype("float32")
windows = sliding_window_view(series, 60)[..., None]
rows = tf.data.Dataset.from_tensor_slices((windows[:, :30], windows[:, 30:]))
held, steps = count // 5, None

if way == "rows":
    batches = rows.shuffle(count).repeat(3).batch(500, drop_remainder=True)
    validation = batches.take(held).cache()
    train, steps = batches.skip(held).take(4 * held).cache(), 1
elif way in ("repeated", "shuffled"):
    batches = rows.shuffle(count).repeat(3 if way == "repeated" else 1).batch(500, True)
    validation, train = batches.take(len(batches) // 5), batches.skip(len(batches) // 5)
    validation, train = validation.cache(), train.cache()
elif way == "random":
    mixed = rows.shuffle(count, reshuffle_each_iteration=False)
    validation, train = mixed.take(held).batch(500), mixed.skip(held).shuffle(count).batch(500)
else:
    train, validation = rows.take(4 * held).shuffle(count), rows.skip(4 * held + 59)
    train, validation = train.batch(500, drop_remainder=True), validation.batch(500)

model = tf.keras.Sequential([tf.keras.Input((30, 1)), tf.keras.layers.Conv1D(1, 3, padding="same")])
model.compile("adam", "mse")
model.fit(train, validation_data=validation, epochs=1000, steps_per_epoch=steps)
