"""Tells the user's own code, which may be edited or set at run time, from a library's."""

import hashlib
import os
import site
import sys
import sysconfig
from functools import cache, lru_cache
from pathlib import Path

_LARGEST_READ = 4 << 20


@cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths[key] for key in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[1])]
    return tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)


@cache
def is_library_file(path: str) -> bool:
    if path.startswith("<"):
        return path.startswith("<frozen ")
    return path.endswith((".so", ".pyd")) or _is_library_folder(os.path.dirname(path))


@cache
def _is_library_folder(folder: str) -> bool:
    real = os.path.join(os.path.realpath(folder), "")
    installed = {"site-packages", "dist-packages"} & {*real.split(os.sep)}
    return bool(installed) or real.startswith(_library_folders())


def is_library_module(name: str) -> bool:
    top = name.partition(".")[0]
    if top in ("__main__", "__mp_main__"):
        return False
    for module in (sys.modules.get(name), sys.modules.get(top)):
        known = vars(module) if module is not None else {}
        if place := known.get("__file__") or next(iter(known.get("__path__", ())), None):
            return is_library_file(place)
    return top in sys.stdlib_module_names


def library_version(name: str) -> str:
    """Its package's version; and its own file's digest, for a package that states none."""
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names:
        return ""
    path = getattr(sys.modules.get(name), "__file__", None)
    return f"{getattr(sys.modules.get(top), '__version__', '')} {path and _file_digest(path)}"


@lru_cache(maxsize=1024)
def _file_digest(path: str) -> str:
    try:
        size = os.path.getsize(path)
        small = size <= _LARGEST_READ
        return hashlib.sha256(Path(path).read_bytes()).hexdigest() if small else str(size)
    except OSError:
        return ""
