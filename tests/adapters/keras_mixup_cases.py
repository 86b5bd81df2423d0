"""`mixup` through Keras's `fit`. test_keras.py runs this file once for each backend."""

import keras
import numpy as np
import pytest

import feedline as fl


@pytest.mark.parametrize("weight", [None, "weight"])
def test_fit_learns_from_mixed_batches_but_not_from_labels_without_weight(weight):
    x = np.random.default_rng(0).normal(size=(512, 3)).astype(np.float32)
    is_right = np.arange(len(x)) % 4 == 0 if weight else np.ones(len(x), bool)
    columns = {"x": x, "y": np.where(is_right, x.argmax(1), x.argmin(1)), "weight": is_right}
    rows = fl.from_arrays(columns).as_supervised("y", features="x", weight=weight)
    train = rows.shuffle(seed=0).batch(64).mixup(1.0, classes=3, seed=0)
    validation = fl.from_arrays(x, x.argmax(1)).batch(512).mixup(0, classes=3)
    layer = keras.layers.Dense(3, "softmax", kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((3,)), layer])
    model.compile(keras.optimizers.SGD(1.0), "categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(train.to_keras(), epochs=2, verbose=0).history
    assert history["loss"][1] < history["loss"][0]
    assert model.evaluate(validation.to_keras(), verbose=0)[1] > 0.85
