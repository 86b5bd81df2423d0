"""`encode`, and the base that it shares with `as_supervised`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from feedline._core.bases import Locate, RowByRow
from feedline._core.blocks import Batches, Block, Columns, mapped
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.digest import digest
from feedline._core.node import Node, walk
from feedline._core.origin import here
from feedline._core.positions import Positions
from feedline._core.row_mapping import PER_ROW
from feedline._core.spec import Spec
from feedline._core.structure import Path, field_name, fields, like, render
from feedline._core.values import UnfitValue
from feedline._ops.encoding.encoder import Encoder
from feedline._ops.encoding.fitting import column_keys
from feedline._ops.encoding.rules import (
    NO_ROW,
    Categories,
    Dropped,
    Groups,
    Identifier,
    Kept,
    Numbers,
    Rule,
    as_column,
    groups_of,
    unfit_error,
)
from feedline._ops.encoding.stored import to_text
from feedline._ops.select import Select
from feedline.errors import PlanError


def encode(self: D, encoder: Encoder) -> D:
    """Scales, fills and encodes the fields as `encoder` learnt to, before or after `batch`.

    Fields come in the order that the encoder was fitted on, whatever their order here. Those that
    it does not know follow, unchanged. A target may be absent, as when predicting.

    >>> train, test = fl.from_arrays({"x": [1.0, 3.0]}), fl.from_arrays({"x": [5.0, np.nan]})
    >>> test.encode(fl.Encoder.fit(train)).to_numpy()
    {'x': array([3., 0.], dtype=float32)}
    """
    if not isinstance(encoder, Encoder):
        raise PlanError(
            f"{here('encode')} needs an fl.Encoder, but got {type(encoder).__name__}.\n"
            "  Learn one with fl.Encoder.fit(train), or read one with fl.Encoder.load(path)."
        )
    plan = Encode(self._plan, encoder._rules)
    if not plan.spec_is_observed:
        plan.spec  # noqa: B018 (a table that does not fit is refused at this line)
    return self._then(plan)


@dataclass(frozen=True, eq=False, repr=False)
class ColumnWise(RowByRow):
    """A step that computes on whole columns, before or after `batch`."""

    row_mapping = PER_ROW

    def transform(self, data: Any, leading: int) -> Any:
        """The result for fields that have `leading` axes before those of one row."""
        raise NotImplementedError

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        depth = self.batch_depth
        try:
            if isinstance(block, Columns):
                return Columns(self.transform(block.data, depth + 1), len(block))
            if isinstance(block, Batches) and isinstance(block.rows, Columns) and depth:
                rows = Columns(self.transform(block.rows.data, depth), len(block.rows))
                return replace(block, rows=rows, ragged=self.ragged_fields)
        except UnfitValue:
            pass  # Element by element, the error comes in order, whatever the size of the block.

        def result(element: Any, i: int) -> Any:
            try:
                return self.transform(element, depth)
            except UnfitValue as unfit:
                where = locate(i)
                if depth and unfit.row != NO_ROW:
                    where = f"row {unfit.row} of the batch from {where}"
                raise unfit_error(unfit, self.label, where) from None

        return mapped(block, result)


@dataclass(frozen=True, eq=False, repr=False)
class Encode(ColumnWise):
    """Applies an encoder's rules, each to its field."""

    rules: tuple[Rule, ...]

    name = "encode"

    def notes(self) -> list[str]:
        shown = [f"{field_name(rule.path)}: {rule.describe()}." for rule in self.rules[:20]]
        return shown + [f"And {len(self.rules) - 20:,} more fields."] * (len(self.rules) > 20)

    def settings(self) -> dict[str, Any]:
        return {"encoder": self._digest}

    @cached_property
    def _digest(self) -> str:
        # Widths and keys only name columns, and older encoders do not have them.
        rules = (Kept(r.path) if isinstance(r, Kept) else r for r in self.rules)
        bare = [replace(r, keys=()) if isinstance(r, Numbers) else r for r in rules]
        return digest(to_text(bare))

    @cached_property
    def _groups(self) -> Groups | None:
        return groups_of(self.rules)

    @cached_property
    def spec(self) -> Any:
        specs = dict(fields(self.input.spec))
        for rule in self.rules if self._groups is None else (self._groups, *self.rules):
            if rule.path in specs:
                self._check(rule, specs[rule.path])
            elif rule.is_feature:
                raise PlanError(
                    f"{self.label} needs {field_name(rule.path)}, as the encoder was fitted on "
                    f"it, but the elements are {render(self.input.spec)[:300]}.\n"
                    "  Fit and encode at the same point of the pipeline, and select afterwards."
                )
        return self._rebuilt(self.input.spec, (), lambda rule, spec: rule.spec(spec))

    def _check(self, rule: Rule, spec: Spec) -> None:
        needed = rule.needs(spec)
        if rule.path in self.input.ragged_fields and type(rule) not in (Kept, Identifier, Dropped):
            needed = "of fixed size"
        if needed is not None:
            raise PlanError(
                f"{self.label} needs {field_name(rule.path)} to be {needed}, as in training, but "
                f"it is {spec}.\n  Read both files alike, with schema=train.element_spec, and "
                "encode only once."
                + " To predict, leave the target out with select or columns=."
                * rule.is_target
            )
        if isinstance(rule, Numbers) and rule.keys:
            self._check_order(rule.keys, rule.path)

    def _check_order(self, fitted: tuple[Any, ...], path: Path) -> None:
        given = column_keys(self.input, path)
        shared = set(given).intersection(fitted)
        pairs = zip(*(filter(shared.__contains__, keys) for keys in (given, fitted)), strict=False)
        for ours, theirs in (pair for pair in pairs if pair[0] != pair[1]):
            raise PlanError(
                f"{self.label} gets columns in another order than in training: {ours!r} stands "
                f"where the encoder was fitted on {theirs!r}.\n  Give both the same features=, or "
                "fit and encode before the step that makes the matrix."
            )

    @property
    def ragged_fields(self) -> frozenset[Path]:
        dropped = {rule.path for rule in self.rules if isinstance(rule, Dropped)}
        return self.input.ragged_fields - dropped

    @cached_property
    def _by_path(self) -> dict[Path, Rule]:
        return {rule.path: rule for rule in self.rules}

    @cached_property
    def _ranks(self) -> dict[Path, int]:
        starts = (rule.path[:n] for rule in self.rules for n in range(1, len(rule.path) + 1))
        return {path: rank for rank, path in enumerate(dict.fromkeys(starts))}

    def _rebuilt(self, tree: Any, path: Path, change: Any) -> Any:
        if isinstance(tree, tuple):
            return like(tree, [self._rebuilt(v, (*path, i), change) for i, v in enumerate(tree)])
        if not isinstance(tree, dict):
            rule = self._by_path.get(path)
            return (
                tree if rule is None or isinstance(rule, (Kept, Identifier)) else change(rule, tree)
            )
        result = {}
        for key in sorted(tree, key=lambda key: self._ranks.get((*path, key), len(self._ranks))):
            if not isinstance(self._by_path.get((*path, key)), Dropped):
                value = self._rebuilt(tree[key], (*path, key), change)
                if not isinstance(value, dict) or value:
                    result[key] = value
        return result

    def transform(self, data: Any, leading: int) -> Any:
        self.spec  # noqa: B018 (after a user's function, the fields have not been checked yet)
        by, codes = self._groups, None
        if by is not None:
            codes = by.apply(as_column(dict(fields(data))[by.path]))

        def encoded(rule: Rule, values: Any) -> Any:
            if isinstance(rule, Numbers):
                return rule.apply(as_column(values), codes)[()]
            return rule.apply(as_column(values))[()]

        return self._rebuilt(data, (), encoded)

    @property
    def fields_needed(self) -> frozenset[str] | None:
        if self.spec_is_observed or not isinstance(self.spec, dict):
            return None
        keys = frozenset(self.spec).union(self._groups.path[:1] if self._groups else ())
        return keys if len(keys) < len(self.input.spec) else None

    def narrowed(self, keys: frozenset[str]) -> Node | None:
        if self.spec_is_observed or not isinstance(self.spec, dict) or not keys <= set(self.spec):
            return None
        rules = tuple(rule for rule in self.rules if rule.path[0] in keys)
        if (by := groups_of(rules)) is not None and by.path[0] not in keys:
            keys, rules = keys.union(by.path[:1]), (*rules, Dropped(by.path))
        source = self.input.narrowed(keys) or Select(self.input, tuple(sorted(keys, key=str)))
        return replace(self, input=source, rules=rules)


def _rules_in(plan: Node) -> list[Rule]:
    """The rules for named fields, of every encoder in `plan`."""
    steps = (node for node in walk(plan) if isinstance(node, Encode))
    return [rule for step in steps for rule in step.rules if rule.path]


def encoded_fields(plan: Node) -> frozenset[Any]:
    """The fields that the encoders of `plan` were fitted on, and do not drop."""
    return frozenset(rule.path[0] for rule in _rules_in(plan) if not isinstance(rule, Dropped))


def encoded_targets(plan: Node) -> tuple[Any, ...]:
    """The fields that the encoders of `plan` know as targets."""
    return tuple(rule.path[0] for rule in _rules_in(plan) if rule.is_target)


def filled_fields(plan: Node) -> frozenset[Any]:
    """The fields in which the encoders of `plan` replace a missing number."""
    return frozenset(r.path[0] for r in _rules_in(plan) if isinstance(r, Numbers) and r.is_feature)


def changing_rules(plan: Node, name: str) -> list[Rule]:
    """The rules by which the encoders of `plan` change the values of this field."""
    kinds = Numbers, Categories
    return [rule for rule in _rules_in(plan) if rule.path == (name,) and isinstance(rule, kinds)]


def encoded_ids(plan: Node) -> frozenset[Any]:
    """The fields that the encoders of `plan` know as ids."""
    return frozenset(rule.path[0] for rule in _rules_in(plan) if isinstance(rule, Identifier))


def unencoded(plan: Node, field: Any) -> Node:
    """The same rows, in which named fields have the values that they had before `encode`."""
    if isinstance(field, (list, tuple)) and 0 < len(field) != plan.length:
        return reduce(unencoded, field, plan)
    if not isinstance(field, str) or len(plan.inputs) != 1:
        return plan
    if isinstance(plan, Encode):
        return unencoded(plan.input, field)
    (source,), mapping = plan.inputs, plan.row_mapping
    is_skipped = mapping.keeps_first_epoch or field in mapping.selected
    if not source.indexed or not (is_skipped or mapping.keeps_fields):
        return plan
    earlier = unencoded(source, field)
    return plan if earlier is source else earlier if is_skipped else plan.with_inputs([earlier])


@dataclass(frozen=True)
class FittedFields:
    """The fields that came out of an encoder in training."""

    known: frozenset[Any]
    kept: tuple[Any, ...]
    """Those that `encode` does not insist on, and that cannot be the target."""

    @classmethod
    def of(cls, plan: Node) -> FittedFields | None:
        """None without an encoder, and where a later step has chosen or made the fields."""
        rules: list[Rule] = []
        while len(plan.inputs) == 1:
            mapping = plan.row_mapping
            makes_elements = plan.calls_user_code and not mapping.by_content
            if isinstance(plan, Encode):
                rules += plan.rules
            elif makes_elements or (mapping.transforms_rows and not mapping.passes_through):
                break
            plan = plan.inputs[0]
        if not rules or not all(rule.path for rule in rules):
            return None
        dropped = {rule.path for rule in rules if isinstance(rule, Dropped)}
        kept = tuple(r.path[0] for r in rules if isinstance(r, Kept) and r.path not in dropped)
        has_target = any(rule.is_target for rule in rules)
        return cls(frozenset(rule.path[0] for rule in rules), kept if has_target else ())

    def check(self, features: tuple[Any, ...], spec: Any, step: str, *, predicts: bool) -> None:
        if unknown := [key for key in features if key not in self.known]:
            raise PlanError(
                f"{step} would put {unknown[0]!r} into x, but the encoder was not fitted on it, "
                "so x would be unlike that of training.\n  Leave it out with select or columns=, "
                "or list the fields to use in features=."
            )
        if predicts and (absent := [key for key in self.kept if key not in spec]):
            raise PlanError(
                f"{step} finds no field {absent[0]!r}, which the encoder kept, so x would be "
                "unlike that of training.\n  Add it, or list the fields to use in features=."
            )


def sparing_targets(plan: Node, targets: list[Path], step: str, role: str = "target") -> Node:
    """`plan`, in which no `encode` treats these fields as features, which would scale a label."""

    def spared(node: Node, obstacle: Node | None) -> Node:
        mapping = node.row_mapping
        places_rows = len(node.inputs) == 1 and mapping.keeps_fields and not mapping.passes_through
        moves_rows_only = places_rows or bool(mapping.selected)
        inputs = [spared(n, obstacle or (None if moves_rows_only else node)) for n in node.inputs]
        if any(new is not old for new, old in zip(inputs, node.inputs, strict=True)):
            node = node.with_inputs(inputs)
        if not isinstance(node, Encode):
            return node
        wrong = [r for r in node.rules if r.is_feature and r.path[:1] in targets]
        if not wrong:
            return node
        if obstacle is not None or not wrong[0].path:
            cure = "Call as_supervised first, and then fit and encode its result."
            if wrong[0].path:
                argument = "target" if role == "target" else "ids"
                cure = f"Name the {role}: fl.Encoder.fit(train, {argument}={wrong[0].path[0]!r})."
            raise PlanError(
                f"{step} takes its {role} from {field_name(wrong[0].path)}, which {node.label} "
                f"has encoded as a feature: {wrong[0].describe()}.\n  {cure}"
            )
        return replace(node, rules=tuple(r.as_target() if r in wrong else r for r in node.rules))

    return spared(plan, None)
