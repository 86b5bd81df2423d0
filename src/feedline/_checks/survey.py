"""Runs the checks in order: causes first, and what needs no data before what does."""

from contextlib import suppress
from itertools import combinations
from math import inf
from typing import Any

from feedline._adapters.probes.probe import Probe
from feedline._checks import amounts, finite, forms, labels, leaks, mixing, randomness
from feedline._checks.clock import Clock, OutOfTime
from feedline._checks.duplicates import check_duplicates, periodic_share
from feedline._checks.encodings import check_encodings
from feedline._checks.failures import quoted
from feedline._checks.meanings import check_meanings
from feedline._checks.model import check_model
from feedline._checks.overlap import check_overlap
from feedline._checks.own_batches import find_own_batches
from feedline._checks.part import Part
from feedline._checks.rank_order import check_rank_order
from feedline._checks.ranks import unpadded
from feedline._checks.reach import Reach, reach_of
from feedline._checks.reading import Reading, scan_plan
from feedline._checks.report import CODES, Ledger
from feedline._checks.roles import content_fields
from feedline._checks.scan import Scan
from feedline._checks.series import check_series
from feedline._checks.zips import check_zips
from feedline._core.bases import RowByRow
from feedline._core.node import Node, walk

# Parts that trade rows do so from the second epoch on.
_EPOCHS_TRACED = 3
_NEARLY_ALL = 0.9
_FORM_CODES = CODES[CODES.index("shape-mismatch") : CODES.index("non-finite")]


class Survey:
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
        self.clock.allow(0.3)
        find_own_batches(self.parts, probe, self.ledger)
        for number, part in enumerate(self.parts):
            self.clock.allow(0.7 / (len(self.parts) - number) if self.held_out else 0.7)
            self._scan(part, part.reading(), part.scan)
        if self._any_is_empty():
            return
        self.clock.allow(1)
        self._from_each_part(probe, expect)
        self._across_parts(probe, unsettled)
        self._amounts_and_randomness()
        check_series(self.parts, self.ledger)
        check_encodings(self.parts, self.ledger)
        for part in self.parts:
            check_rank_order(part, self.ledger)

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

    def _scan(self, part: Part, reading: Reading, scan: Scan) -> None:
        if part.unreadable is None:
            try:
                scan_plan(reading, self.clock, scan)
            except Exception as error:
                notes = "".join(f"\n  {note}" for note in getattr(error, "__notes__", ()))
                message = f"Reading {part.name} fails.\n  {quoted(error)}{notes}"
                self.ledger.add(
                    "unreadable-data", True, message, "Iterate it to see the traceback."
                )
                return
        if part.moves_on:
            self.ledger.sampled.append(
                f"{part.name} could not be copied, so reading it has moved its shuffle on."
            )
        if (world := reading.plan.world) is not None and world.size > 1:
            self.ledger.not_checked.append(
                f"The content of {part.name} on other ranks: only that of {world} was read."
            )
        if not scan.rows and scan.elements != 0:
            why = part.unreadable or "nothing came within time_budget"
            self.ledger.not_checked.append(f"The content of {part.name}: {why}.")

    def _from_each_part(self, probe: Probe | None, expect: Any) -> None:
        ledger = self.ledger
        if probe is None:
            ledger.not_checked.append("The model and the loss: no model= was given.")
        for part in (part for part in self.parts if part.scan.rows):
            finite.check_finite(part, probe is not None and probe.may_mask_targets, ledger)
            if part.may_hold_batches:
                ledger.not_checked.append(
                    f"The rows within elements of {part.name}: if those are batches, add unbatch()."
                )
            if ledger.has(*_FORM_CODES):
                continue  # The next part would only say the same again.
            if expect is not None:
                forms.check_expected(part, unpadded(expect), ledger)
            elif not part.is_train and self.train.scan.rows:
                forms.check_alike(self.train, part, ledger)
            if (
                probe is not None
                and part.scan.first is not None
                and not ledger.has("shape-mismatch")
            ):
                if probe.unusable is None:
                    check_model(part, probe, ledger)
                else:
                    ledger.not_checked.append(f"The model and the loss: {probe.unusable}.")

    def _across_parts(self, probe: Probe | None, unsettled: dict[tuple[str, str], bool]) -> None:
        depth = min(map(_steps_before_augmentation, self.parts))
        contents = {part.name: self._content(part, depth) for part in self.parts if unsettled}
        by_name = {part.name: part for part in self.parts}
        for names, may_share in unsettled.items():
            ours, theirs = (contents[name] for name in names)
            if ours is None or theirs is None:
                self.ledger.not_checked.append(
                    f"duplicate-rows: {' and '.join(names)} have no content to compare."
                )
                continue
            one, other = (by_name[name] for name in names)
            are_windows = one.plan.series.footprints and other.plan.series.footprints
            is_settled = are_windows and one.sources == other.sources and not may_share
            if periodic := 0 if may_share else periodic_share(ours, theirs, bool(are_windows)):
                self.ledger.sampled.append(
                    f"duplicate-rows: the series repeats itself, in {names[0]} as in {names[1]}."
                )
                # Where every stretch recurs, none shows where a window was cut.
                is_settled = is_settled or periodic > _NEARLY_ALL
            elif check_duplicates(names, ours, theirs, may_share, self.ledger):
                continue
            if not is_settled:
                check_overlap(names, ours, theirs, self.ledger)
        for part in self.held_out:
            if not (self.train.scan.rows and part.scan.rows):
                continue
            before = len(self.ledger.findings)
            with suppress(OutOfTime):
                check_meanings(self.train, part, self.ledger)
            if len(self.ledger.findings) == before and not self.ledger.has("label-range"):
                labels.check_classes(
                    self.train, part, None if probe is None else probe.classifies, self.ledger
                )

    def _content(self, part: Part, depth: float) -> Scan | None:
        """The rows before any part's augmentation, which would hide that two are the same."""
        scan = part.scan
        if (plain := _after_row_steps(part, depth)) is not None:
            self.clock.allow(0.5)
            self._scan(part, part.reading(plain), scan := Scan())
            self.clock.allow(1)
        if not scan.rows:
            return None
        # Row numbers alone, from which a function loads the real rows, say nothing.
        first, *others = (spec for _, spec in content_fields(scan.spec))
        return None if not others and first.shape == () and first.dtype.kind in "iub" else scan

    def _amounts_and_randomness(self) -> None:
        train, ledger = self.train, self.ledger
        amounts.check_steps(train, self.epochs, self.steps, ledger)
        if ledger.has("split-leak", "misaligned-zip"):
            ledger.not_checked.append("Shuffling and unused data, until the parts are sound.")
            return
        amounts.check_reached(train, list(self.reaches.values()), self.epochs, self.steps, ledger)
        randomness.check_frozen(train, self.epochs, ledger)
        if train.scan.rows:
            mixing.check_mixing(train, ledger)
        for part in self.held_out:
            amounts.check_dropped(part, ledger)
            randomness.check_evaluation(part, ledger)


def _row_steps(plan: Node) -> list[Node]:
    """The steps that change rows one by one, first to last."""
    return [step for step in walk(plan) if isinstance(step, RowByRow)]


def _steps_before_augmentation(part: Part) -> float:
    random = part.random_functions
    return len(_row_steps(random[0].inputs[0])) if random else inf


def _after_row_steps(part: Part, count: float) -> Node | None:
    """The plan with that many such steps, if it has more and all of those rows reach the part."""
    steps = _row_steps(part.plan)
    if count >= len(steps):
        return None
    node, first_left_out = part.plan, steps[int(count)]
    while node is not first_left_out:
        chooses = node.row_mapping.by_content or node.name in ("split", "kfold", "subset", "shard")
        if len(node.inputs) != 1 or node.row_mapping.counted is not None or chooses:
            return None
        node = node.inputs[0]
    return node.inputs[0]
