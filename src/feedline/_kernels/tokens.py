"""Makes a language model's inputs and targets from rows of tokens."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._kernels import backend

_NATIVE_DTYPES = frozenset(map(np.dtype, ("uint16", "int32", "uint32")))


def shifted(tokens: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each row without its last token, and without its first, as int64."""
    rows, width = tokens.shape
    is_plain = tokens.dtype in _NATIVE_DTYPES and tokens.flags.c_contiguous and width > 1
    if backend.native is None or not is_plain:
        return tokens[:, :-1].astype(np.int64), tokens[:, 1:].astype(np.int64)
    inputs, targets = np.empty((rows, width - 1), np.int64), np.empty((rows, width - 1), np.int64)
    backend.native.shift_tokens(tokens, inputs, targets)
    return inputs, targets
