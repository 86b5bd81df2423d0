"""Dtypes as JSON values, with those that a `.npy` header cannot name."""

import importlib
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

_EXTENSION = "ml_dtypes"


def dtype_to_json(dtype: np.dtype[Any]) -> Any:
    """As in a `.npy` header, unless that would lose something."""
    if dtype.type.__module__ == _EXTENSION:
        return f"{_EXTENSION}.{dtype.name}"
    with suppress(TypeError, ValueError):
        if dtype_from_json(descr := dtype_to_descr(dtype)) == dtype:
            return descr
    if dtype.fields is None or dtype.names is None:
        raise TypeError(f"{dtype} has no stored form")
    members: list[Any] = [(name, *dtype.fields[name]) for name in dtype.names]
    return {
        "itemsize": dtype.itemsize,
        "fields": [
            [name, dtype_to_json(kind.base), kind.shape, offset, *title]
            for name, kind, offset, *title in members
        ],
    }


def dtype_from_json(value: Any) -> np.dtype[Any]:
    if isinstance(value, dict):
        fields = value["fields"]
        layout: Any = {
            "names": [field[0] for field in fields],
            "formats": [(dtype_from_json(field[1]), tuple(field[2])) for field in fields],
            "offsets": [field[3] for field in fields],
            "titles": [field[4] if len(field) > 4 else None for field in fields],
            "itemsize": value["itemsize"],
        }
        return np.dtype(layout)  # type: ignore[no-any-return]
    if isinstance(value, str) and value.startswith(f"{_EXTENSION}."):
        return named_dtype(value.partition(".")[2])
    return descr_to_dtype(as_descr(value))


def named_dtype(name: Any) -> np.dtype[Any]:
    """As `np.dtype`, which knows names such as "bfloat16" only once ml_dtypes is imported."""
    with suppress(ImportError):
        importlib.import_module(_EXTENSION)
    dtype: np.dtype[Any] = np.dtype(name)
    return dtype


def as_descr(descr: Any) -> Any:
    """JSON has turned the tuples of a structured dtype into lists."""
    if isinstance(descr, str):
        return descr
    return [
        (name if isinstance(name, str) else tuple(name), as_descr(kind), *map(tuple, shape))
        for name, kind, *shape in descr
    ]
