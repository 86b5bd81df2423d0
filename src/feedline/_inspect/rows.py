"""Looks at the rows of the next epoch: `ds[i]`, `row_numbers`, `head` and `describe`."""

import html
import operator
import re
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
from feedline._core.node import Node, identity_of, sources_of, unit_of, walk
from feedline._core.origin import here
from feedline._core.positions import LONGEST, Positions, length_text
from feedline._core.ragged import Ragged
from feedline._core.row_mapping import Kind
from feedline._core.spec import kind_of
from feedline._core.stacking import stack
from feedline._core.structure import Array, Index, Path, fields, leaves
from feedline._core.values import UnfitValue, is_missing
from feedline._inspect.explain import table
from feedline._ops.combining.tracing import trace_positions
from feedline._ops.requirements import finite_length, require_end
from feedline._ops.unbatch import unbatch
from feedline._runtime.run import Iteration, Progress, Skips, blocks_left
from feedline.errors import DataError, PlanError, printable, redacted

_UNSET = -1
_WIDEST_CELL = 48
_MOST_COUNTED, _MOST_SHOWN = 1000, 3
_ROWS_AT_ONCE, _LARGE_ROWS_AT_ONCE, _VALUES_AT_ONCE = 16_384, 128, 1 << 20


def element_at(plan: Node, epoch: int, index: Any) -> Any:
    if isinstance(index, (bool, np.bool_)) or np.ndim(index) or not hasattr(index, "__index__"):
        raise TypeError(
            f"A dataset's index is one whole number, not {index!r:.60}.\n  For fields, use "
            "select(name).to_numpy(). For several rows, use take, skip, subset or head."
        )
    if not plan.indexed:
        finite_length(plan, here(f"ds[{index}]"))
    length = plan.length if isinstance(plan.length, int) else None
    position = operator.index(index)
    if not -(length or 0) <= position < (LONGEST if length is None else length):
        size = "endless" if length is None else f"{length:,}"
        raise IndexError(f"Index {position:,} is outside a dataset of {size} {unit_of(plan)}.")
    with closing(Iteration(only_looks=True)) as run:
        return next(iter(plan.read(Positions.of([position % (length or LONGEST)], epoch), run)))


def source_rows(plan: Node, epoch: int) -> Index:
    step = here("row_numbers()")
    at = Positions.between(0, finite_length(plan, step), epoch)
    if plan.world is not None and plan.world.size > 1:
        raise PlanError(f"{step} follows distribute.\n  Call it on the dataset from before that.")
    while plan.batch_depth and len(plan.inputs) == 1 and len(traced := plan.trace(at)) == 1:
        ((plan, at),) = traced
    return _traced_rows(plan, at, _first_numbers(plan), step)


def _first_numbers(node: Node) -> dict[Any, int]:
    """Sources that follow each other are numbered on, and those that are paired are not."""
    firsts: dict[Any, int] = {}

    def number(node: Node, start: int) -> int:
        if not node.inputs:
            first = firsts.setdefault(identity_of(node), start)
            return max(start, first + (node.length if isinstance(node.length, int) else 0))
        if node.row_mapping.kind is Kind.IDENTITY:
            return max(number(source, start) for source in node.inputs)
        for source in node.inputs:
            start = number(source, start)
        return start

    number(node, 0)
    return firsts


def _traced_rows(plan: Node, at: Positions, firsts: dict[Any, int], step: str) -> Index:
    numbers = np.full(len(at), _UNSET, np.int64)
    for node, places, rows, _ in trace_positions(plan, at, lambda _: False) if len(at) else ():
        if not node.inputs:
            rows = rows + firsts[identity_of(node)]
        elif node.row_mapping.cuts_windows:
            ((series, steps),) = node.trace(Positions.of(rows))
            starts = steps.pick(slice(None, None, len(steps) // len(rows)))
            rows = _traced_rows(series, starts, firsts, step)
        else:
            raise PlanError(
                f"{step} cannot follow the rows back through {node.label}.\n"
                "  Give each row its number as a field, with enumerate right after the source."
            )
        if ((numbers[places] != _UNSET) & (numbers[places] != rows)).any():
            paired = " and ".join(source.label for source in sources_of(plan)[:2])
            raise PlanError(
                f"{step} finds elements that pair different rows of {paired}.\n"
                "  Call it on one of the datasets that were zipped."
            )
        numbers[places] = rows
    return numbers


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
    return shortened(text)


def name_of(path: Path) -> str:
    return ".".join(map(str, path)) if path else "value"


def shortened(text: str, most: int = _WIDEST_CELL, *, keep_end: bool = False) -> str:
    """Credentials go first, since they may not be recognised in a part of a URL."""
    text = redacted(text)
    text = spelt_out(text[-most - 1 :] if keep_end else text[: most + 1])
    if len(text) <= most:
        return text
    return "..." + text[3 - most :] if keep_end else text[: most - 3] + "..."


def spelt_out(text: str) -> str:
    """XML refuses control characters, and one that reverses text would garble its neighbours."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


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
    shown = Table({name_of(path): [row.get(path) for row in rows] for path in paths})
    shown.caption = f"{len(rows):,} of {length_text(plan.length, unit_of(plan))}"
    return shown


def describe(plan: Node, epoch: int) -> Table:
    require_end(plan, here("describe()"))
    plan, rows = _unbatched(plan), 0
    specs = dict(fields(plan.spec))
    summaries = defaultdict(_Summary, {path: _Summary() for path in specs})
    with closing(_blocks(plan, epoch)) as blocks:
        for block in blocks:
            rows += len(block)
            for path, column in _columns(block):
                summaries[path].add(column)
    shown = Table(
        field=list(map(name_of, summaries)),
        type=[str(specs.get(path, "?")) for path in summaries],
        missing=[summary.missing for summary in summaries.values()],
        min=[summary.span[0] for summary in summaries.values()],
        max=[summary.span[1] for summary in summaries.values()],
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
        self.dates: dict[str, list[Any]] | None = None
        """The first and the last, for each way in which all text so far can be read as dates."""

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
        counts = Counter(words)
        if counts and self.dates != {}:
            self._add_dates(list(counts))
        if len(words) < len(values):
            self.missing += sum(map(is_missing, values))
            counts.update(value for value in values if type(value) is bytes and len(value) < 256)
        self._count(counts)

    def _add_dates(self, texts: list[str]) -> None:
        earlier, self.dates = self.dates, {}
        if re.search(r"\d", texts[0]) and not texts[0].isdecimal():
            from feedline._ops.windowing.dates import readings  # It loads pyarrow.

            with suppress(UnfitValue, ValueError):
                for one in readings(np.array(texts, object)):
                    if one.times.dtype.kind == "M" and (earlier is None or one.order in earlier):
                        ends = [
                            one.times.min(),
                            one.times.max(),
                            *(earlier or {}).get(one.order, ()),
                        ]
                        self.dates[one.order] = [min(ends), max(ends)]

    @property
    def span(self) -> list[Any]:
        """The least and the greatest. Text has none while 01/02 may be either of two days."""
        spans = list((self.dates or {}).values())
        return spans[0] if len(spans) == 1 else [self.least, self.greatest]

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
