"""Two inputs and two outputs from a PyDataset, and validation from a generator."""

import keras
import numpy as np

rng = np.random.default_rng(0)
title, tags = rng.integers(1, 50, (400, 6)), rng.normal(size=(400, 4)).astype("float32")
priority, department = rng.random((400, 1), "float32"), rng.integers(0, 4, 400)


class Tickets(keras.utils.PyDataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        rows = slice(32 * index, 32 * index + 32)
        return (title[rows], tags[rows]), (priority[rows], department[rows])


def held_out():
    while True:
        for start in (320, 360):
            rows = slice(start, start + 40)
            yield (title[rows], tags[rows]), (priority[rows], department[rows])


words, numbers = keras.Input((6,), dtype="int32"), keras.Input((4,))
pooled = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(50, 4)(words))
both = keras.layers.concatenate([pooled, numbers])
outputs = keras.layers.Dense(1, "sigmoid")(both), keras.layers.Dense(4, "softmax")(both)
model = keras.Model([words, numbers], outputs)
model.compile("adam", ["mse", "sparse_categorical_crossentropy"])
model.fit(Tickets(), validation_data=held_out(), validation_steps=2, epochs=3)
