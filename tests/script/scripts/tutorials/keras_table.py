"""Rare fraud in a DataFrame, with class weights and a Normalization layer."""

import keras
import numpy as np
import pandas as pd

rng = np.random.default_rng(0)
table = pd.DataFrame({"amount": rng.gamma(2, 400, 3000), "age": rng.uniform(18, 80, 3000)})
table["fraud"] = (rng.random(3000) < 0.008).astype(int)
train = table.sample(frac=0.7, random_state=0)
validation = table.drop(train.index)
labels, validation_labels = train.pop("fraud"), validation.pop("fraud")

scaling = keras.layers.Normalization()
scaling.adapt(train.to_numpy())
model = keras.Sequential([scaling, keras.layers.Dense(8, "relu"), keras.layers.Dense(1, "sigmoid")])
model.compile("adam", "binary_crossentropy")
model.fit(
    train,
    labels,
    epochs=10,
    validation_data=(validation, validation_labels),
    class_weight={0: 1.0, 1: 120.0},
)
