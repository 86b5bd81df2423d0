"""Columns that are kept in the names of folders, as in `year=2024/part-0.parquet`."""

import os
import re
from typing import Any
from urllib.parse import unquote

from feedline._storage.files import Files

_PATTERN = r"[*?[{]"
_MISSING = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def partition_values(files: Files, paths: Any) -> dict[str, dict[str, Any]]:
    """For each file's path, its values. A key is a whole number if all its values are."""
    if isinstance(paths, (str, os.PathLike)):
        # The folders that the user spelt out say where the data is, not what it holds.
        given = os.fspath(paths)
        spelt = re.split(_PATTERN, given)[0] if re.search(_PATTERN, given) else given + "/"
        found = {file.path: dict(_pairs(file.path)[len(_pairs(spelt)) :]) for file in files}
    else:
        found = {file.path: dict(_pairs(file.name)) for file in files}
    for key in {key for values in found.values() for key in values}:
        known = [values for values in found.values() if values.get(key) is not None]
        if all(_WHOLE_NUMBER.fullmatch(values[key]) for values in known):
            for values in known:
                values[key] = int(values[key])
    return found


def _pairs(path: str) -> list[tuple[str, Any]]:
    parts = (folder.partition("=") for folder in path.replace(os.sep, "/").split("/")[:-1])
    return [
        (unquote(key), None if value == _MISSING else unquote(value))
        for key, equals, value in parts
        if key and equals
    ]
