"""The contract that every source and operator keeps. `check_contract` holds one pipeline to it."""

import json
from contextlib import contextmanager
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from feedline._kernels import backend
from feedline._runtime import read_ahead


def plain(element):
    """An element as nested Python values that compare with ==, dtypes and shapes included."""
    if isinstance(element, tuple):
        return tuple(map(plain, element))
    if isinstance(element, dict):
        return {key: plain(value) for key, value in element.items()}
    if isinstance(element, fl.Ragged):
        return ["ragged", plain(element.values), element.offsets.tolist()]
    if isinstance(element, (np.ndarray, np.generic)):
        # Bytes, so that NaN equals NaN.
        content = element.tolist() if element.dtype == object else element.tobytes()
        return [str(element.dtype), element.shape, content]
    return element


def values(element):
    """An element as nested Python lists, for comparing with a model."""
    if isinstance(element, tuple):
        return tuple(map(values, element))
    if isinstance(element, dict):
        return {key: values(value) for key, value in element.items()}
    if isinstance(element, fl.Ragged):
        return element.to_list()
    return element.tolist() if isinstance(element, (np.ndarray, np.generic)) else element


def epoch_of(dataset, epoch, limit=None):
    dataset.set_epoch(epoch)
    return [plain(element) for element in islice(dataset, limit)]


def through_json(state):
    return json.loads(json.dumps(state))


@contextmanager
def block_bytes(size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(read_ahead, "BLOCK_BYTES", size)
        yield


@contextmanager
def twins():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "native", None)
        yield


def assert_fits(element, spec, *, sizes=True):
    if isinstance(spec, (tuple, dict)):
        assert isinstance(element, dict if isinstance(spec, dict) else tuple)
        assert len(element) == len(spec)
        for key in spec if isinstance(spec, dict) else range(len(spec)):
            assert_fits(element[key], spec[key], sizes=sizes)
    elif not isinstance(element, (np.ndarray, np.generic, fl.Ragged)):
        assert (spec.shape, spec.dtype) == ((), object)
    else:
        assert element.dtype == spec.dtype
        assert len(element.shape) == len(spec.shape)
        if sizes:
            assert all(b in (None, a) for a, b in zip(element.shape, spec.shape, strict=True))


def arrays_in(element):
    if isinstance(element, (tuple, dict)):
        for item in element.values() if isinstance(element, dict) else element:
            yield from arrays_in(item)
    elif isinstance(element, fl.Ragged):
        yield from arrays_in(element.values)
    elif isinstance(element, np.ndarray):
        yield element


def check_contract(build, *, epoch=1, limit=None, exact_spec=True, every=1):
    """Checks the pipeline that `build()` makes, and returns the elements of `epoch`.

    `build` must seed its random steps. An endless pipeline needs a `limit`. `exact_spec=False`
    allows for sizes that were only observed. A long pipeline can be saved at `every` n-th position.
    """
    dataset = build()
    dataset.set_epoch(epoch)
    states, elements = [dataset.state_dict()], []
    for element in islice(dataset, limit):
        assert len(elements) < 1_000_000, f"no end and no limit; length is {dataset._plan.length}"
        elements.append(element)
        states.append(dataset.state_dict() if len(elements) % every == 0 else None)
    expected = [plain(element) for element in elements]

    _check_what_is_known(build(), elements, limit, exact_spec)
    _check_ownership(build(), epoch, limit, expected)
    for size in (1, 300):
        with block_bytes(size):
            assert epoch_of(build(), epoch, limit) == expected, f"blocks of {size} bytes"
    with twins():
        assert epoch_of(build(), epoch, limit) == expected, "the twins"
    for position, state in enumerate(states):
        if state is not None:
            _check_resume(build, state, expected[position:], limit is not None)
    if limit is None:
        resumed = build()
        resumed.load_state_dict(through_json(dataset.state_dict()))
        assert [plain(element) for element in resumed] == epoch_of(build(), epoch + 1)
    return elements


def _check_what_is_known(dataset, elements, limit, exact_spec):
    try:
        length = len(dataset)
    except TypeError:
        pass
    else:
        assert len(elements) == (length if limit is None else min(limit, length))
    for element in elements:
        assert_fits(element, dataset.element_spec, sizes=exact_spec)
    assert dataset.explain()
    assert repr(dataset).startswith("<Dataset")
    assert dataset.epoch == 0, "looking moved the cursor"


def _check_ownership(dataset, epoch, limit, expected):
    """Overwriting each element must change neither later elements nor the next reading."""
    for _ in range(2):
        dataset.set_epoch(epoch)
        seen = []
        for element in islice(dataset, limit):
            seen.append(plain(element))
            for array in arrays_in(element):
                assert array.flags.c_contiguous
                assert array.dtype.isnative
                array[...] = np.ones((), array.dtype)
        assert seen == expected


def _check_resume(build, state, rest, endless):
    first = build()
    first.load_state_dict(through_json(state))
    assert first.state_dict() == through_json(state)
    iterator = iter(first)
    head = [plain(element) for element in islice(iterator, min(2, len(rest)))]
    second = build()
    second.load_state_dict(through_json(first.state_dict()))
    more = len(rest) - len(head) if endless else None
    assert head + [plain(element) for element in islice(iterator, more)] == rest
    assert head + [plain(element) for element in islice(second, more)] == rest, "resumed twice"
