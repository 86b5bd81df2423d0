"""`head` and `describe`: small tables of a dataset's rows."""

import html
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from heapq import nlargest
from itertools import islice, zip_longest
from math import prod
from typing import Any

import numpy as np

from feedline._core.blocks import Block, Columns
from feedline._core.chainable import Chainable
from feedline._core.node import Node, unit_of, walk
from feedline._core.origin import here
from feedline._core.positions import Endless, length_text
from feedline._core.ragged import Ragged
from feedline._core.spec import kind_of
from feedline._core.stacking import stack
from feedline._core.structure import Array, Path, fields, leaves
from feedline._core.values import is_missing
from feedline._inspect.explain import table
from feedline._ops.unbatch import unbatch
from feedline._runtime.run import Iteration, Progress, Skips, blocks_left
from feedline.errors import DataError, PlanError, printable

_WIDEST_CELL = 48
_MOST_COUNTED, _MOST_SHOWN = 1000, 3
_ROWS_AT_ONCE, _LARGE_ROWS_AT_ONCE, _VALUES_AT_ONCE = 16_384, 128, 1 << 20


class Table(dict[str, list[Any]]):
    """A dict of columns, which prints as a table, also in a notebook."""

    caption = ""

    def _lines(self) -> list[tuple[str, ...]]:
        return [tuple(self), *(tuple(map(_cell, row)) for row in zip_longest(*self.values()))]

    def __repr__(self) -> str:
        return "\n".join([*table(self._lines()), self.caption]).rstrip()

    def _repr_html_(self) -> str:
        def line(cells: tuple[str, ...], tag: str) -> str:
            texts = (html.escape(printable(cell, one_line=True)) for cell in cells)
            return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>"

        names, *rows = self._lines()
        body = "".join(line(row, "td") for row in rows)
        # Without these classes, a notebook typesets what lies between two dollar signs.
        start = '<table class="tex2jax_ignore mathjax_ignore">'
        return f"{start}{line(names, 'th')}{body}</table><p>{html.escape(self.caption)}</p>"


def _cell(value: Any) -> str:
    if isinstance(value, _Commonest):
        return ", ".join(f"{_cell(item)} ({value.sign}{count:,})" for item, count in value.items())
    if isinstance(value, bytes) and len(value) > _WIDEST_CELL:
        return f"{len(value):,} bytes"
    if isinstance(value, np.ndarray) and value.ndim and value.size <= 8:
        text = f"[{' '.join(map(_cell, value))}]"
    elif isinstance(value, (np.ndarray, Ragged)):
        text = f"{value.dtype}{list(value.shape)}"
    elif isinstance(value, (float, np.floating)) and abs(float(value)) < 1e6:
        text = f"{value:.7g}"
    else:
        text = "" if value is None else str(value)
    return text if len(text) <= _WIDEST_CELL else text[: _WIDEST_CELL - 3] + "..."


def _name(path: Path) -> str:
    return ".".join(map(str, path)) if path else "value"


def _unbatched(plan: Node) -> Node:
    with suppress(PlanError):  # Batches whose fields differ in length are shown as they are.
        while plan.batch_depth:
            plan = unbatch(Chainable(plan))._plan
    return plan


def head(plan: Node, epoch: int, count: int) -> Table:
    plan = _unbatched(plan)
    with closing(blocks_left(plan, Progress(plan, epoch), Iteration(only_looks=True))) as blocks:
        rows = [dict(fields(row)) for row in islice((e for b in blocks for e in b), count)]
    paths = dict.fromkeys(path for row in rows or [dict(fields(plan.spec))] for path in row)
    shown = Table({_name(path): [row.get(path) for row in rows] for path in paths})
    shown.caption = f"{len(rows):,} of {length_text(plan.length, unit_of(plan))}"
    return shown


def describe(plan: Node, epoch: int) -> Table:
    if isinstance(plan.length, Endless):
        raise PlanError(
            f"{here('describe()')} reads every row, and {plan.length.step} makes this dataset "
            "endless.\n  Use take(n) first."
        )
    plan, rows = _unbatched(plan), 0
    specs = dict(fields(plan.spec))
    summaries = defaultdict(_Summary, {path: _Summary() for path in specs})
    with closing(_blocks(plan, epoch)) as blocks:
        for block in blocks:
            rows += len(block)
            for path, column in _columns(block):
                summaries[path].add(column)
    shown = Table(
        field=list(map(_name, summaries)),
        type=[str(specs.get(path, "?")) for path in summaries],
        missing=[summary.missing for summary in summaries.values()],
        min=[summary.least for summary in summaries.values()],
        max=[summary.greatest for summary in summaries.values()],
        distinct=[summary.distinct for summary in summaries.values()],
        commonest=[summary.commonest() for summary in summaries.values()],
    )
    shown.caption = length_text(rows, unit_of(plan))
    return shown


def _blocks(plan: Node, epoch: int) -> Generator[Block, None, None]:
    """Of a size that the plan alone decides, since counts that are bounds depend on it."""
    width = sum(prod(size or 256 for size in spec.shape) for spec in leaves(plan.spec))
    has_files = any(spec.holds is bytes for spec in leaves(plan.spec))
    may_be_large = has_files or any(node.calls_user_code for node in walk(plan))
    most = _LARGE_ROWS_AT_ONCE if may_be_large else _ROWS_AT_ONCE
    size = max(1, min(most, _VALUES_AT_ONCE // max(1, width)))
    skips = Skips()
    with closing(Iteration(skips)) as run, closing(run.open(plan, epoch, None)) as stage:
        while (chunk := stage.read_fully(size)) is not None:
            yield chunk.block
    skips.report()


def _columns(block: Block) -> Iterator[tuple[Path, Any]]:
    if isinstance(block, Columns):
        yield from fields(block.data)
        return
    rows = list(block)
    try:
        batches = [stack(rows, frozenset(), "describe()")]
    except DataError:  # They differ in shape, as images do.
        batches = [stack([row], frozenset(), "describe()") for row in rows]
    for batch in batches:
        yield from fields(batch)


class _Commonest(dict[Any, int]):
    """The commonest values of a field, and how often each comes, or at least comes."""

    sign = ""


class _Summary:
    """The gaps, the range and the commonest values of one field, in constant memory."""

    def __init__(self) -> None:
        self.missing = 0
        self.least: Any = None
        self.greatest: Any = None
        self.counts: Counter[Any] = Counter()
        self.is_exact = True

    def add(self, column: Any) -> None:
        is_single = isinstance(column, np.ndarray) and column.ndim == 1
        while isinstance(column, Ragged):
            column = column.values
        values, kind = column.reshape(-1), kind_of(column.dtype)
        if kind == "O":
            self._add_objects(values.tolist())
        elif kind in "biufmM":
            self._add_numbers(values, is_counted=is_single)

    def _add_objects(self, values: list[Any]) -> None:
        words: list[Any] = [value for value in values if type(value) is str]
        if len(words) < len(values):
            self.missing += sum(map(is_missing, values))
            words += [value for value in values if type(value) is bytes and len(value) < 256]
        self._count(Counter(words))

    def _add_numbers(self, values: Array, *, is_counted: bool) -> None:
        if values.dtype.kind not in "biu" and (gaps := values != values).any():
            self.missing += int(gaps.sum())
            values = values[~gaps]
        if not len(values):
            return
        low, high = values.min(), values.max()
        self.least = low if self.least is None else min(self.least, low)
        self.greatest = high if self.greatest is None else max(self.greatest, high)
        if is_counted:
            distinct, counts = np.unique(values, return_counts=True)
            if len(counts) > _MOST_COUNTED:  # As in `_count`, before Python sees the values.
                counts -= np.partition(counts, -_MOST_COUNTED - 1)[-_MOST_COUNTED - 1]
                distinct, counts, self.is_exact = distinct[counts > 0], counts[counts > 0], False
            self._count(dict(zip(distinct, counts.tolist(), strict=True)))

    def _count(self, counts: dict[Any, int]) -> None:
        """Misra and Gries's summary: a count is short by a thousandth of the rows at most."""
        self.counts.update(counts)
        if len(self.counts) > _MOST_COUNTED:
            cut = nlargest(_MOST_COUNTED + 1, self.counts.values())[-1]
            self.counts = Counter({key: n - cut for key, n in self.counts.items() if n > cut})
            self.is_exact = False

    @property
    def distinct(self) -> int | str | None:
        return (len(self.counts) or None) if self.is_exact else f">{_MOST_COUNTED:,}"

    def commonest(self) -> _Commonest:
        pairs = self.counts.most_common(_MOST_SHOWN)
        found = _Commonest(pair for pair in pairs if pair[1] > 1)
        found.sign = "" if self.is_exact else ">="
        return found
