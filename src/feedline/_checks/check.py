"""`fl.check`."""

import random
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import combinations
from typing import Any

import numpy as np

from feedline._adapters.probes.choose import probe_for, torch_random_state_kept
from feedline._adapters.probes.probe import Probe
from feedline._checks import amounts, forms, labels, leaks, randomness
from feedline._checks.duplicates import check_duplicates
from feedline._checks.foreign import as_part
from feedline._checks.guarded import Clock
from feedline._checks.losses import quoted
from feedline._checks.model import check_model
from feedline._checks.overlap import check_overlap
from feedline._checks.part import Part
from feedline._checks.reach import Reach, reach_of
from feedline._checks.reading import scan_plan
from feedline._checks.report import CODES, Ledger, Report
from feedline._checks.scan import Scan
from feedline._checks.zips import check_zips
from feedline._core.arguments import flag, whole_number
from feedline._core.length import Endless
from feedline._core.origin import here, warn
from feedline._core.spec import declared
from feedline._core.structure import leaves
from feedline.errors import CheckError, FeedlineWarning, PlanError

# Parts that trade rows do so from the second epoch on.
_EPOCHS_TRACED = 3


def check(
    train: Any,
    validation: Any = None,
    test: Any = None,
    *,
    model: Any = None,
    loss: Any = None,
    expect: Any = None,
    epochs: int | None = None,
    steps_per_epoch: int | None = None,
    ignore: Iterable[str] = (),
    time_budget: float = 10.0,
    raise_errors: bool = True,
) -> Report:
    """Looks for the mistakes that spoil training, and changes nothing.

    Each part is a dataset, a `tf.data.Dataset`, a `DataLoader`, or arrays such as `(x, y)`.
    `model` is a Keras model, a PyTorch module or a function of the inputs. `loss` is by default
    the Keras model's own, and otherwise takes `(outputs, targets)`. `expect` is an `fl.Spec` for
    each field. `epochs` and `steps_per_epoch` are those that training will use.

    Reading data stops after `time_budget` seconds, and the report says what was left unchecked.
    Errors raise `CheckError`, unless `raise_errors` is off; other findings are warnings. Findings
    with a code in `ignore` are left out.

    >>> rows = fl.range(100).shuffle(seed=0)
    >>> report = fl.check(rows.skip(20), rows.take(20), raise_errors=False)
    >>> [finding.code for finding in report.findings]
    ['split-leak']
    """
    ledger = Ledger(_checked_codes(ignore))
    raise_errors, expect = (
        flag(raise_errors, "raise_errors", "check"),
        declared(expect, here("check")),
    )
    epochs, steps_per_epoch = (
        None if value is None else whole_number(value, name, "check")
        for value, name in ((epochs, "epochs"), (steps_per_epoch, "steps_per_epoch"))
    )
    if (
        isinstance(time_budget, bool)
        or not isinstance(time_budget, (int, float))
        or not time_budget >= 0
    ):
        raise PlanError(f"{here('check')} needs time_budget in seconds, not {time_budget!r}.")
    if loss is not None and model is None:
        raise PlanError(f"{here('check')} can try a loss only on the outputs of a model=.")

    with _no_side_effects():
        probe = None if model is None else probe_for(model, loss)
        clock = Clock(time_budget)
        given = {"train": train, "validation": validation, "test": test}
        parts = [
            as_part(n, data, clock) for n, data in given.items() if data is not None or n == "train"
        ]
        if steps_per_epoch is None and isinstance(parts[0].plan.length, Endless):
            steps_per_epoch = getattr(train, "_feedline_steps", None)
        _Check(parts, clock, ledger, epochs, steps_per_epoch).run(probe, expect)

    report = ledger.report()
    if raise_errors and report.errors:
        raise CheckError("\n\n".join(map(str, report.findings)), report)
    for finding in report.findings:
        if finding.severity == "warning":
            warn(f"[{finding.code}] {finding.message}\n  {finding.fix}")
    return report


def _checked_codes(ignore: Iterable[str]) -> frozenset[str]:
    codes = frozenset([ignore] if isinstance(ignore, str) else ignore)
    if unknown := codes - set(CODES):
        raise PlanError(
            f"{here('check')} cannot ignore {min(unknown)!r}.\n  The codes are {', '.join(CODES)}."
        )
    return codes


@contextmanager
def _no_side_effects() -> Iterator[None]:
    """Users' functions and models may draw from the global generators, and may warn."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch_random_state_kept(), warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore", UserWarning)
            warnings.simplefilter("ignore", FeedlineWarning)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


class _Check:
    def __init__(
        self, parts: list[Part], clock: Clock, ledger: Ledger, epochs: int | None, steps: int | None
    ) -> None:
        self.parts, self.clock, self.ledger = parts, clock, ledger
        self.epochs, self.steps = epochs, steps
        self.train, self.held_out = parts[0], parts[1:]
        self.reaches: dict[str, Reach] = {}

    def run(self, probe: Probe | None, expect: Any) -> None:
        if self._any_is_empty():
            return
        unsettled = self._from_plans()
        for number, part in enumerate(self.parts):
            self.clock.allow(0.7 / (len(self.parts) - number) if self.held_out else 0.7)
            self._scan(part, part.one_pass(), part.scan)
        if self._any_is_empty():
            return
        self.clock.allow(1)
        self._from_each_part(probe, expect)
        self._across_parts(probe, unsettled)
        self._amounts_and_randomness()

    def _any_is_empty(self) -> bool:
        empty = [p for p in self.parts if p.plan.length == 0 or p.scan.elements == 0]
        for part in empty:
            amounts.report_empty(part, self.ledger)
        if empty:
            self.ledger.not_checked.append("Everything else, until no part is empty.")
        return bool(empty)

    def _from_plans(self) -> dict[tuple[str, str], bool]:
        """For each pair with no leak found: whether it may hold the same source rows."""
        ledger, unsettled = self.ledger, {}
        for part in self.parts:
            check_zips(part, ledger)
            amounts.check_ends(part, self.steps, ledger)
            if self.held_out:
                amounts.check_counts(part, ledger)
        # Tracing reads no data, and is done even if the budget allows no reading.
        tracing = Clock(max(1.0, 0.3 * self.clock.left))
        for part in self.parts:
            self.reaches[part.name] = reach_of(
                part.plan, min(self.epochs or _EPOCHS_TRACED, _EPOCHS_TRACED), tracing
            )
        for one, other in combinations(self.parts, 2):
            before = len(ledger.findings)
            may_share = False
            if leaks.are_parts_of_one_split(one, other):
                ledger.proved.append(
                    f"split-leak: {one.name} and {other.name} are parts of one split."
                )
            else:
                ours, theirs = self.reaches[one.name], self.reaches[other.name]
                may_share = leaks.check_leak(one, other, ours, theirs, ledger)
            if len(ledger.findings) == before:
                unsettled[one.name, other.name] = may_share
        return unsettled

    def _scan(self, part: Part, plan: Any, scan: Scan) -> None:
        if part.unreadable is None:
            try:
                scan_plan(plan, self.clock, scan)
            except Exception as error:
                notes = "".join(f"\n  {note}" for note in getattr(error, "__notes__", ()))
                message = f"Reading {part.name} fails.\n  {quoted(error)}{notes}"
                self.ledger.add(
                    "unreadable-data", True, message, "Iterate it to see the traceback."
                )
                return
        if not scan.rows and scan.elements != 0:
            why = part.unreadable or "nothing came within time_budget"
            self.ledger.not_checked.append(f"The content of {part.name}: {why}.")

    def _from_each_part(self, probe: Probe | None, expect: Any) -> None:
        ledger = self.ledger
        if probe is None:
            ledger.not_checked.append("The model and the loss: no model= was given.")
        for part in (part for part in self.parts if part.scan.rows):
            forms.check_finite(part, probe is not None and probe.may_mask_targets, ledger)
            if ledger.has(
                "shape-mismatch",
                "dtype-mismatch",
                "model-failed",
                "degenerate-loss",
                "silent-broadcast",
                "label-range",
            ):
                continue  # The next part would only say the same again.
            if expect is not None:
                forms.check_expected(part, expect, ledger)
            elif not part.is_train and self.train.scan.rows:
                forms.check_alike(self.train, part, ledger)
            if probe is not None and not ledger.has("shape-mismatch"):
                if probe.unusable is None:
                    check_model(part, probe, ledger)
                else:
                    ledger.not_checked.append(f"The model and the loss: {probe.unusable}.")

    def _across_parts(self, probe: Probe | None, unsettled: dict[tuple[str, str], bool]) -> None:
        contents = {part.name: self._content(part) for part in self.parts if unsettled}
        by_name = {part.name: part for part in self.parts}
        for names, may_share in unsettled.items():
            ours, theirs = (contents[name] for name in names)
            if ours is None or theirs is None:
                self.ledger.not_checked.append(
                    f"duplicate-rows: {' and '.join(names)} have no content to compare."
                )
                continue
            is_settled = all(by_name[name].plan.footprints for name in names) and not may_share
            if not check_duplicates(names, ours, theirs, may_share, self.ledger) and not is_settled:
                check_overlap(names, ours, theirs, self.ledger)
        for part in self.held_out:
            if self.train.scan.rows and part.scan.rows and not self.ledger.has("label-range"):
                labels.check_classes(
                    self.train, part, None if probe is None else probe.classifies, self.ledger
                )

    def _content(self, part: Part) -> Scan | None:
        """The rows before any augmentation, which would hide that two are the same."""
        scan = part.scan
        if part.random_functions and (plain := _before_augmentation(part)) is not None:
            self.clock.allow(0.5)
            self._scan(part, part.readable(plain), scan := Scan())
            self.clock.allow(1)
        specs = leaves(scan.spec) if scan.rows else []
        # Row numbers alone, from which a function loads the real rows, say nothing.
        return (
            None
            if all(spec.shape == () and spec.dtype.kind in "iub" for spec in specs[:1])
            and len(specs) < 2
            else scan
        )

    def _amounts_and_randomness(self) -> None:
        train, ledger = self.train, self.ledger
        amounts.check_steps(train, self.epochs, self.steps, ledger)
        if ledger.has("split-leak", "misaligned-zip"):
            ledger.not_checked.append("Shuffling and unused data, until the parts are sound.")
            return
        amounts.check_reached(train, list(self.reaches.values()), self.epochs, self.steps, ledger)
        randomness.check_frozen(train, self.epochs, ledger)
        if train.scan.rows:
            labels.check_mixing(train, ledger)
        for part in self.held_out:
            amounts.check_dropped(part, ledger)
            randomness.check_evaluation(part, ledger)


def _before_augmentation(part: Part) -> Any:
    """The step before the first random function, if all of its rows end up in the part."""
    node, first = part.plan, part.random_functions[0]
    while node is not first:
        if (
            len(node.inputs) != 1
            or node.counted is not None
            or node.chooses_by_content
            or node.name in ("split", "kfold", "subset", "shard")
        ):
            return None
        node = node.inputs[0]
    return first.inputs[0]
