"""What a function's compiled code does and refers to, without its line numbers."""

import dis
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any


@dataclass
class CodeFacts:
    """Of the function and of every function, class and comprehension that is written in it."""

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
