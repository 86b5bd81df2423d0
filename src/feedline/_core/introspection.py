"""Tells the user's own code from a library's, and what a function's code refers to."""

import dis
import hashlib
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType
from typing import Any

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


@dataclass
class CodeFacts:
    """What a function refers to, with every function, class and comprehension written in it."""

    digest: str = ""
    globals: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)
    """Every name and short text in it: whatever may be the attribute of a module."""
    texts: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    """The globals, attributes and keys that it sets."""
    imports: list[tuple[str, int, tuple[str, ...]]] = field(default_factory=list)
    """Each `import` statement's module, its number of leading dots, and the names it takes."""


# Code objects that compare equal differ in nothing that is read here.
@lru_cache(maxsize=4096)
def facts_of(code: CodeType) -> CodeFacts:
    facts = CodeFacts()
    facts.digest = hashlib.sha256(repr(_read(code, facts)).encode()).hexdigest()
    return facts


def _read(code: CodeType, facts: CodeFacts) -> Any:
    recent: list[Any] = [0, None]
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            facts.globals.add(instruction.argval)
        elif instruction.opname in ("STORE_GLOBAL", "STORE_ATTR"):
            facts.assigned.add(instruction.argval)
        elif instruction.opname == "STORE_SUBSCR" and isinstance(recent[1], str):
            facts.assigned.add(recent[1])
        elif instruction.opname == "IMPORT_NAME":
            facts.imports.append((instruction.argval, recent[0], recent[1] or ()))
        if instruction.opname != "EXTENDED_ARG":
            recent = [recent[1], instruction.argval]
    facts.words.update(code.co_names)
    counts = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    return (code.co_code, code.co_exceptiontable, counts, names, _constant(code.co_consts, facts))


def _constant(value: Any, facts: CodeFacts) -> Any:
    if isinstance(value, CodeType):
        return _read(value, facts)
    if isinstance(value, tuple):
        return tuple(_constant(item, facts) for item in value)
    if isinstance(value, frozenset):  # Its order differs from one process to the next.
        return sorted(repr(_constant(item, facts)) for item in value)
    if isinstance(value, str):
        facts.texts.add(value)
        if value.isidentifier():
            facts.words.add(value)
    return {hex(value)} if type(value) is int else value


def environment_names(words: set[str], texts: set[str], names: Iterable[str]) -> list[str]:
    """Those of the variables `names` that code with these words and texts may read."""
    if not words & {"environ", "environb", "getenv", "expandvars"}:
        return []
    pieces = {piece for text in texts if "$" in text for piece in re.findall(r"\w+", text)}
    pieces |= texts | ({text.upper() for text in texts} if "upper" in words else set())
    # A name may be put together, as in f"{PREFIX}_SIZE".
    parts = [piece for piece in pieces if len(piece) > 2 and piece.isupper()]
    starts = tuple(f"{part.rstrip('_')}_" for part in parts if part[-1] == "_" or "_" in texts)
    ends = tuple(part for part in parts if part[0] == "_")
    return sorted(n for n in names if n in pieces or n.startswith(starts) or n.endswith(ends))
