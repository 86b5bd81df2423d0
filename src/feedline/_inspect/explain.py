"""Describes a plan in words."""

from collections.abc import Sequence
from functools import partial

from feedline._core.node import Node, call_of, unit_of, walk
from feedline._core.positions import length_text
from feedline._core.structure import render
from feedline._kernels.backend import has_native
from feedline._runtime.placement import places
from feedline.errors import printable

_WIDEST_SPEC = 72
_one_line = partial(printable, one_line=True)


def explain(plan: Node) -> str:
    numbers: dict[Node, int] = {}
    rows = [("", "step", "where", "gives", "element", "runs")]
    notes, place = [], places(plan)
    for node in dict.fromkeys(walk(plan)):
        number = numbers[node] = len(numbers) + 1
        sources = [numbers[source] for source in node.inputs]
        call = call_of(node)
        if sources and sources != [number - 1]:
            call += f" of {', '.join(map(str, sources))}"
        spec, spec_note = _spec_text(node)
        gives = length_text(node.length, unit_of(node))
        runs = f"{'indexed' if node.indexed else 'stream'}, {place[node]}"
        rows.append((str(number), call, node.origin, gives, spec, runs))
        is_drawn = node.seed is not None and node.seed.drawn
        drawn = ["The seed was drawn; pass it to repeat this run."] * is_drawn
        notes += [f"{number}: {note}" for note in (*drawn, *node.notes(), *spec_note)]
    kernels = "native" if has_native() else "NumPy twins (the native module is absent or off)"
    return "\n".join([*table(rows), *map(_one_line, notes), f"Kernels: {kernels}."])


def table(rows: Sequence[tuple[str, ...]]) -> list[str]:
    rows = [tuple(map(_one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _spec_text(node: Node) -> tuple[str, list[str]]:
    """The spec for its cell, and a note where the cell cannot tell all."""
    try:
        text = render(node.spec)
    except Exception as error:  # A plan that fails is the one most in need of explaining.
        inherited = any(_spec_text(source)[0] == "?" for source in node.inputs)
        reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        return "?", [] if inherited else [f"Its elements could not be observed. {reason}"]
    if len(text) <= _WIDEST_SPEC:
        return text, []
    return text[: _WIDEST_SPEC - 3] + "...", [] if node.inputs else [f"In full: {text}"]


def summary(plan: Node) -> str:
    """One line for `repr`. It runs no user's function."""
    spec = "" if plan.spec_is_observed else f" of {_spec_text(plan)[0]}"
    return _one_line(f"<Dataset {_chain(plan)}: {length_text(plan.length, unit_of(plan))}{spec}>")


def _chain(node: Node) -> str:
    if len(node.inputs) == 1:
        return f"{_chain(node.inputs[0])}.{call_of(node)}"
    if not node.inputs:
        return call_of(node)
    shown = [_chain(source) for source in node.inputs[:3]] + ["..."] * (len(node.inputs) > 3)
    return f"{node.name}({', '.join(shown)})"
