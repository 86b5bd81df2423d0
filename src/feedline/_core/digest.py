"""Short digests and settings, by which a saved state recognises its data."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline._core.ragged import Ragged
from feedline._core.structure import Index, fields

_SAMPLED_ROWS = 16


def sample_rows(count: int) -> Index:
    """A few rows spread from the first to the last."""
    last = _SAMPLED_ROWS - 1
    rows = {(count - 1) * i // last for i in range(_SAMPLED_ROWS)} if count else set()
    return np.array(sorted(rows), np.int64)


def digest(*elements: Any) -> str:
    """The same on every platform, and whatever the order of a dict's keys."""
    hasher = hashlib.blake2b(digest_size=8)
    for element in elements:
        for _, leaf in sorted(fields(element), key=lambda field: repr(field[0])):
            _add(hasher, leaf)
    return hasher.hexdigest()


def _add(hasher: hashlib.blake2b, value: Any) -> None:
    if isinstance(value, Ragged):
        _add(hasher, value.offsets)
        _add(hasher, value.values)
    elif isinstance(value, (str, bytes)):
        content = value.encode("utf-8", "surrogatepass") if isinstance(value, str) else value
        hasher.update(len(content).to_bytes(8, "little") + content)
    elif not isinstance(value, (np.ndarray, np.generic)):
        # Another object's repr may hold an address, and a path the data's folder.
        hasher.update(b"\xff")
    elif value.dtype == object:
        for item in value.flat:
            _add(hasher, item)
    elif value.dtype.names:
        # The padding between a record's fields is not content.
        records: Any = np.asarray(value)
        for name in value.dtype.names:
            _add(hasher, records[name])
    else:
        hasher.update(np.asarray(value).astype(value.dtype.newbyteorder("<"), copy=False).tobytes())


class LenientSetting(str):
    """Saved as the text that it is. `also_fits` is asked about a saved value that differs."""

    also_fits: Callable[[object], bool]

    def __new__(cls, text: str, also_fits: Callable[[object], bool]) -> "LenientSetting":
        setting = super().__new__(cls, text)
        setting.also_fits = also_fits
        return setting


def fits(saved: object, setting: object) -> bool:
    """Whether `setting`, which differs from `saved`, accepts it all the same."""
    return isinstance(setting, LenientSetting) and setting.also_fits(saved)
