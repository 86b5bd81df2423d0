"""What `stratify=` and `groups=` refuse."""

import numpy as np
import pytest

import feedline as fl


@pytest.mark.parametrize("name", ["groups", "stratify"])
def test_values_that_are_collections_are_refused(name):
    values = np.fromiter(["a", "a", {"user": 1}, "b"], object)
    with pytest.raises(fl.PlanError, match=rf"{name}= .* row 2 holds the dict \{{'user': 1\}}"):
        fl.range(4).split(test=1, **{name: values})
