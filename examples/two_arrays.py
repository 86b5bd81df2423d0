"""Shuffled batches from two arrays: every row once an epoch, inputs and labels in step."""

import numpy as np

import feedline as fl

rng = np.random.default_rng(0)
inputs = rng.normal(size=(20_050, 8)).astype(np.float32)
true_weights = rng.normal(size=8)
labels = inputs @ true_weights
weights = np.zeros(8)

batches = fl.from_arrays(inputs, labels).shuffle().batch(100)
for epoch in range(3):
    seen = 0
    for x, y in batches:  # NumPy arrays, so they also suit a feed_dict.
        weights -= 0.05 * x.T @ (x @ weights - y) / len(x)
        seen += len(x)
    print(f"epoch {epoch}: {seen:,} rows in {len(batches)} batches, the last of {len(x)}")
print(f"largest error in a weight: {np.abs(weights - true_weights).max():.4f}")
