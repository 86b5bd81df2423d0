"""What a check is given, and how it declares what it reads and what silences it."""

import os
import traceback
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Literal, NamedTuple

from feedline._adapters.probes.clash import Clash, maker_of, quoted
from feedline._adapters.probes.probe import Head, Probe
from feedline._adapters.probes.trial import Trial
from feedline._checks.findings import ReportBuilder
from feedline._checks.layout import Layout
from feedline._checks.plans import RowTrace, cuts_among
from feedline._checks.reading import Clock, OutOfTime, Ranks, Reader, guarded, unpadded
from feedline._checks.scan import Accumulator, Scan, batch_size_of
from feedline._core.cached import cached_property
from feedline._core.node import Node, identity_of, walk
from feedline._core.passes import optimised, rewrite
from feedline._core.positions import Endless
from feedline._core.seeds import Purpose
from feedline._core.structure import Path
from feedline._ops.repeat import Repeat
from feedline._runtime.run import Iteration, Progress, blocks_left

Library = Literal["feedline", "tf", "torch", "plain"]
"""What the user made a part with. Arrays, generators and a `PyDataset` are plain."""
_NOT_THE_USERS = (os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)))


class Sampling(NamedTuple):
    """A `DataLoader` that draws its rows at random."""

    loader: str
    sampler: str
    rows: int
    weights: int | None = None
    """How many its sampler has, if that is a weighted one."""
    draws: int = 0
    distinct: int = 0
    """The rows that so many `draws` of a weighted sampler reached."""


@dataclass(eq=False)
class Part:
    """One of the datasets under check, and what is known of it."""

    name: str
    plan: Node
    """As written. Other libraries' datasets are described by a plan too."""
    clock: Clock = field(default_factory=lambda: Clock(0))
    """That of the check, once it runs."""
    library: Library = "feedline"
    is_loaded_by_others: bool = False
    """Plain arrays, which the framework will shuffle and batch."""
    unreadable: str | None = None
    """Why its elements must not be read, if so."""
    has_own_batches: bool = False
    """Whether the elements of a generator are taken for batches."""
    one_pass: Node | None = None
    """For another library's endless stream: the same without its `repeat()`."""
    is_one_shot: bool = False
    """Whether it is an iterator, which does not start again with each epoch."""
    sampling: Sampling | None = None
    collated_rows: int | None = None
    """How many rows a loader's own `collate_fn` gets for the first batch."""
    trace: RowTrace = field(default_factory=RowTrace)
    scan: Scan = field(default_factory=Scan)
    arrange: Callable[[Any], Any] | None = None
    """Groups a flat tuple into inputs and targets, for a model that takes several inputs."""
    trial: Trial | None = None
    """Of a batch that the model has taken."""
    _copies: dict[Node, Node] = field(default_factory=dict)

    @cached_property
    def steps(self) -> list[Node]:
        """Each once, inputs first."""
        return list(dict.fromkeys(walk(self.plan)))

    @property
    def sources(self) -> set[Hashable]:
        return {identity_of(step) for step in self.steps if not step.inputs}

    @property
    def random_functions(self) -> list[Node]:
        return [step for step in self.steps if step.purpose is Purpose.DRAWS]

    def is_mixed_up(self, path: Path) -> bool:
        """Whether that field holds soft labels, where other parts may have class numbers."""
        return path == (1,) and any(step.name == "mixup" for step in self.random_functions)

    @property
    def is_train(self) -> bool:
        return self.name == "train"

    @property
    def is_batched(self) -> bool:
        return bool(self.plan.batch_depth) or self.has_own_batches

    @property
    def length(self) -> int | None:
        """The elements of an epoch, by the plan or by what was read."""
        return self.plan.length if isinstance(self.plan.length, int) else self.scan.elements

    @property
    def has_own_source(self) -> bool:
        """Whether its elements come from a user's code, which may have batched them."""
        return any(step.calls_user_code for step in self.steps if not step.inputs)

    @property
    def may_hold_batches(self) -> bool:
        """A generator's `(32, 6)` and `(32,)` may be a batch, or one labelled sequence."""
        if self.is_batched or self.is_loaded_by_others or not self.scan.rows:
            return False
        return self.has_own_source and batch_size_of(self.scan.first) is not None

    def cure(self, plain: str, *, feedline: str = "", tf: str = "", torch: str = "") -> str:
        """The advice for the library that made this part. `plain` has to suit any of them."""
        return {"feedline": feedline, "tf": tf, "torch": torch}.get(self.library) or plain

    def head_of(self, path: Path) -> Head | None:
        """The output and loss that these targets met when the model was tried."""
        heads = [] if self.trial is None else self.trial.heads
        return next((head for head in heads if head.path == path and head.is_dense), None)

    def maker_of(self, path: Path) -> str:
        """The step that gave a field its shape and dtype."""
        return maker_of(self.plan, path, lambda n: unpadded(self.readable(n).spec), (OutOfTime,))

    def readable(self, step: Node | None = None) -> Node:
        """The plan, or one of its steps, in the form that is safe to read."""
        return optimised(guarded(step or self.plan, self.clock, self._copies))

    def elements_of(self, step: Node) -> Generator[Any, None, None]:
        """From its start, for a check that stops once it has seen enough. May raise `OutOfTime`."""
        plan = self.readable(step)
        self.clock.check()
        with closing(blocks_left(plan, Progress(plan, 0), Iteration(only_looks=True))) as blocks:
            for block in blocks:
                for element in block:
                    yield self.clock.check(element)

    def read_into(self, scan: Scan, report: ReportBuilder, step: Node | None = None) -> None:
        """Reads the plan, or one of its steps, and reports what kept it from seeing every row."""
        reader = self._reader(scan, step)
        scan.arrange = self.arrange or scan.arrange
        if self.unreadable is None:
            try:
                reader.read()
            except Exception as error:
                notes = "".join(f"\n  {note}" for note in getattr(error, "__notes__", ()))
                message = f"Reading {self.name} fails{_line_of(error)}.\n  {quoted(error)}{notes}"
                report.add("unreadable-data", True, message, "Iterate it to see the traceback.")
                return
        if (world := reader.plan.world) is not None and world.size > 1:
            report.not_checked.append(
                f"The content of {self.name} on other ranks: only that of {world} was read."
            )
        if scan is self.scan and scan.layout is Layout.OTHER:
            report.not_checked.append(
                f"Single rows of {self.name}: its batches do not have them on every first axis."
            )
        if not scan.rows and scan.elements != 0:
            why = self.unreadable or "nothing came within time_budget"
            report.not_checked.append(f"The content of {self.name}: {why}.")

    def _reader(self, scan: Scan, step: Node | None) -> Reader:
        """Of the plan or of a step. Where a `repeat()` only makes it endless, of one pass."""
        plan = step or self.plan
        once = self._one_pass() if step is None else None
        if (ranks := Ranks.of(once or plan)) is not None:
            plan, ranks = ranks.whole, replace(ranks, is_one_pass=bool(once))
        elif plan.world is None:
            plan = once or plan
        is_batched = bool(ranks or plan.batch_depth or self.has_own_batches)
        steps = [node for node in walk(step or self.plan) if node.batch_depth]
        is_users = any(n.calls_user_code and not n.row_mapping.keeps_fields for n in steps)
        if is_users or self.has_own_batches:
            scan.layout = None
        sizes = filter(None, (node.settings().get("batch_size") for node in steps))
        size = self.collated_rows or next(sizes, None)
        return Reader(self.readable(plan), is_batched, ranks, self.clock, scan, size)

    def _one_pass(self) -> Node | None:
        plan = self.plan
        if not (isinstance(plan.length, Endless) and plan.indexed):
            return self.one_pass
        if cuts_among(self.steps) or any(step.row_mapping.pairs_inputs for step in self.steps):
            return None
        once = rewrite(plan, lambda n: replace(n, count=1) if isinstance(n, Repeat) else n)
        return once if once.indexed and once.length != 0 else None


def is_users_file(path: str) -> bool:
    """Whether code is neither Python's, nor Feedline's, nor that of an installed package."""
    is_installed = "site-packages" in path or "dist-packages" in path
    return not (is_installed or path.startswith(("<", *(root + os.sep for root in _NOT_THE_USERS))))


def _line_of(error: Exception) -> str:
    """The last line of the user's own that the error came through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users_file(f.filename)]
    return f" at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""


@dataclass
class Context:
    """The arguments of one call of `fl.check`, and the report so far."""

    parts: list[Part]
    """Train comes first."""
    probe: Probe | None
    expect: Any
    epochs: int | None
    steps_per_epoch: int | None
    clock: Clock
    report: ReportBuilder
    validation_steps: int | None = None
    class_weight: Mapping[int, float] | None = None
    """As given to Keras's `fit`. Its `sample_weight` is the third member of train's rows."""
    model_line: str | None = None
    """Where a script under `feedline check` made its model, as in "train.py:12"."""
    may_leak: set[tuple[Part, Part]] = field(default_factory=set)
    """The pairs that may hold the same source rows, where their plans do not settle it."""
    are_apart: set[tuple[Part, Part]] = field(default_factory=set)
    """The pairs whose plans prove that they do not."""
    contents: dict[Part, Scan | None] = field(default_factory=dict)
    """The rows of each part before any augmentation, once they have been read."""

    @property
    def train(self) -> Part:
        return self.parts[0]

    def report_clash(self, part: Part, clash: Clash) -> None:
        message = clash.message(part.name)
        if clash.path is not None:
            message += f"\n  It comes from {part.maker_of(clash.path)}."
        elif self.model_line is not None:
            message += f"\n  The model comes from {self.model_line}."
        self.report.add(clash.code, clash.is_certain, message, clash.fix)

    def warn_of_field(self, code: str, part: Part, path: Path, problem: str, fix: str) -> None:
        """`problem` continues a sentence that begins with the field."""
        self.report_clash(part, Clash(code, False, path, problem, fix))


Subjects = Sequence[tuple[Part, ...]]
Scope = Callable[[list[Part]], Subjects]
"""Given all parts: those that a check gets, in each of its calls."""


def once(parts: list[Part]) -> Subjects:
    return [()]


def each_part(parts: list[Part]) -> Subjects:
    return [(part,) for part in parts]


def train_only(parts: list[Part]) -> Subjects:
    return [(parts[0],)]


def each_held_out(parts: list[Part]) -> Subjects:
    return [(part,) for part in parts[1:]]


def train_with_each(parts: list[Part]) -> Subjects:
    return [(parts[0], part) for part in parts[1:]]


def each_pair(parts: list[Part]) -> Subjects:
    return list(combinations(parts, 2))


@dataclass(frozen=True, eq=False)
class Check:
    """A function that adds to the report, and what it declares. `declare` explains each field."""

    run: Callable[..., None]
    scope: Scope
    finds: Sequence[str] = ()
    reads: Sequence[type[Accumulator]] = ()
    needs_rows: bool = False
    silenced_by: Sequence["str | Check"] = ()
    silences_later_parts: Sequence[str] = ()
    if_silenced: str | None = None


def declare(scope: Scope, **declared: Any) -> Callable[[Callable[..., None]], Check]:
    """Makes a check of a function of the context, and of the parts that `scope` picks.

    `finds` has the codes that it may report, and `reads` the accumulators that it takes from a
    part's scan. With `needs_rows`, which is the default if it reads any, it passes over the parts
    of which no row could be read.

    A check is silenced where it would only echo a cause. A code in `silenced_by` does that once it
    has been found anywhere, and a check there once it has found something in the same parts. A
    code in `silences_later_parts` does it from the next part on. The report then has `if_silenced`
    among what was not checked.
    """
    declared.setdefault("needs_rows", "reads" in declared)
    return lambda run: Check(run, scope, **declared)


UNTIL_SOUND: dict[str, Any] = {
    "silenced_by": ["split-leak", "misaligned-zip"],
    "if_silenced": "Shuffling and unused data, until the parts are sound.",
}
"""For `declare`, where the verdict may change once the parts are cut and paired anew."""
