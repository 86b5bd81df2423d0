"""Windows over a long series, split so that training never sees a step of validation."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import feedline as fl

steps = np.arange(1_462_220)
noise = np.random.default_rng(0).normal(0, 0.1, len(steps))
series = (np.sin(steps / 9) + noise).astype(np.float32)[:, None]

# From the series: the split leaves out the windows that would straddle the border.
train, validation = fl.from_arrays(series).windows(30, horizon=30).split(validation=0.2)
print(f"from the series: {len(train):,} and {len(validation):,} windows")

# From ready-made windows: each spans 60 steps, so it shares some with the next 59.
both = sliding_window_view(series, 60, axis=0).transpose(0, 2, 1)
inputs, labels = both[:, :30], both[:, 30:]
parts = fl.from_arrays(inputs, labels).split(validation=0.2, shuffle=False, gap=59)
print(f"from ready-made windows: {len(parts.train):,} and {len(parts.validation):,} windows")

train = train.shuffle().batch(500, drop_remainder=True)
print(train.explain())

weights = np.zeros((30, 30), np.float32)
for x, y in train:
    weights -= 0.05 * x[..., 0].T @ (x[..., 0] @ weights - y[..., 0]) / len(x)
errors = [np.square(x[..., 0] @ weights - y[..., 0]).mean() for x, y in validation.batch(5000)]
print(f"validation error: {np.mean(errors):.3f}, of which 0.010 is noise")
