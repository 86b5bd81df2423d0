"""`fl.check` leads from an empty training set, through two leaks, to a sound split."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import feedline as fl

series = np.random.default_rng(0).normal(size=(1_462_220, 1)).astype(np.float32)
both = sliding_window_view(series, 60, axis=0).transpose(0, 2, 1)
windows = fl.from_arrays(both[:, :30], both[:, 30:])


def show(title: str, train: fl.Dataset, validation: fl.Dataset) -> None:
    print(f"\n# {title}")
    try:
        print(fl.check(train, validation))
    except fl.CheckError as error:
        print(error)


batches = windows.shuffle().repeat(3).batch(500, drop_remainder=True)
show("Counts of rows, used on batches", batches.skip(292432).take(1169728), batches.take(292432))
show("The batches, divided 80 to 20", batches.skip(1754), batches.take(1754))

try:
    windows.split(validation=0.2)
except fl.PlanError as error:
    print(f"\n# The default split\n{error}")

train, validation = windows.split(validation=0.2, shuffle=True)
show("A random split", train.shuffle().batch(500), validation.batch(500))

train, validation = windows.split(validation=0.2, shuffle=False, gap=59)
show("In order, with a gap", train.shuffle().batch(500), validation.batch(500))
