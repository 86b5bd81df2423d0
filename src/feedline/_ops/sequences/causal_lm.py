"""`as_causal_lm`."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from feedline._core.arguments import flag
from feedline._core.bases import Locate, RowByRow
from feedline._core.blocks import Batches, Block, Columns, Lazy, mapped
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.node import Node, unit_of, walk
from feedline._core.origin import here, warn
from feedline._core.padded import Padded
from feedline._core.positions import Positions
from feedline._core.row_mapping import PER_ROW
from feedline._core.spec import Spec, describe
from feedline._core.stage import Run, Stage, State
from feedline._core.structure import Array, Path, fields, render
from feedline._core.values import UnfitValue
from feedline._kernels.tokens import shifted
from feedline._ops.field_choice import Field, resolve
from feedline._ops.sequences.bucket import Bucketed
from feedline._ops.sequences.pack import ADDED, Pack
from feedline._ops.sequences.padded_batch import PaddedBatch
from feedline.errors import DataError, PlanError

IGNORED = -100
"""The label that the losses of PyTorch and transformers leave out."""


def as_causal_lm(
    self: D, field: Field | None = None, *, learn: Field | None = None, shift: bool = False
) -> D:
    """Turns each batch of tokens into a dict for a causal language model's `model(**batch)`.

    It follows `batch`, `padded_batch`, `bucket_by_sequence_length`, or `pack` and `batch`. The
    dict has "input_ids" and "labels", and what keeps the model from attending to padding or to
    the other examples of a pack. The label is -100 at padding and at each example's first token.

    `field` names the tokens: by default "input_ids", "tokens", or the only sequence of integers.
    `learn` names a boolean field that is True at the tokens to train on, such as an answer's.

    `shift=True` gives `(inputs, targets)` instead: each row without its last token, and its labels
    without the first. All tokens and labels are int64.

    >>> batches = fl.from_sequence([[5, 0, 7], [8, 9]]).padded_batch(2)
    >>> batches.as_causal_lm().peek()["labels"].tolist()
    [[-100, 0, 7], [-100, 9, -100]]
    >>> [part.tolist() for part in batches.as_causal_lm(shift=True).peek()]
    [[[5, 0], [8, 9]], [[0, 7], [9, -100]]]
    """
    plan = self._plan
    if plan.batch_depth != 1:
        given = "batches of batches" if plan.batch_depth else unit_of(plan)
        raise PlanError(
            f"{here('as_causal_lm')} needs batches of rows, but its input gives {given}.\n"
            "  Put it after batch, padded_batch, or pack and batch."
        )
    node = CausalLM(plan, field, learn, flag(shift, "shift", "as_causal_lm"))
    if node.pads_left and node.shift:
        raise PlanError(
            f"{node.label} gives no attention mask, so a model would attend to padding on the "
            "left.\n  Pad on the right, or leave out shift=True."
        )
    _ = node.measured  # It refuses steps that hide the padding.
    if not plan.spec_is_observed:
        _ = node.spec
    return self._then(node)


class _Fields(NamedTuple):
    """Where the fields that matter are in a batch. None for one that it lacks."""

    tokens: Path
    learn: Path | None
    attention_mask: Path | None
    """As a tokeniser gives it, or an earlier `padded_batch(mask=True)`."""
    labels: Path | None
    """The user's own: the tokens, with -100 at those that are not to be learnt."""
    segment_ids: Path | None
    position_ids: Path | None
    """Those of rows that were packed elsewhere: an example ends where they stop counting on."""

    @property
    def is_packed(self) -> bool:
        return bool(self.segment_ids or self.position_ids)


@dataclass(frozen=True, eq=False, repr=False)
class CausalLM(RowByRow):
    """Makes a model's arguments of each batch."""

    field: Field | None
    learn: Field | None
    shift: bool

    name = "as_causal_lm"
    row_mapping = PER_ROW
    ragged_fields = frozenset[Path]()

    def arguments(self) -> str:
        given = {"field": self.field, "learn": self.learn, "shift": self.shift or None}
        return ", ".join(f"{key}={value!r}" for key, value in given.items() if value is not None)

    @cached_property
    def _padding(self) -> list[PaddedBatch | Bucketed]:
        return list(filter(_pads, walk(self.input)))

    @cached_property
    def pads_left(self) -> bool:
        sides = {step.options.left for step in self._padding}
        if len(sides) > 1:
            raise PlanError(
                f"{self.label} gets batches that are padded on different sides.\n"
                "  Give every padding step the same side=."
            )
        return any(sides)

    @cached_property
    def _pack(self) -> Node | None:
        """A step whose packs may hold padding, if there is one."""
        packs = (s for s in walk(self.input) if isinstance(s, Pack) and not s.drop_remainder)
        return next(packs, None)

    @cached_property
    def measured(self) -> "CausalLM":
        """What is read in its place: the same step, with each padded batch `(batch, lengths)`."""
        return replace(self, input=self._with_lengths(self.input) if self._padding else self.input)

    def _with_lengths(self, node: Node) -> Node:
        padding, mapping = self._padding[0], node.row_mapping
        if _pads(node):
            options = replace(node.options, mask=False, lengths=False, pairs_with_lengths=True)
            return replace(node, options=options)
        if mapping.batch_size or not (mapping.keeps_fields or mapping.splits_among_ranks):
            raise PlanError(
                f"{self.label} cannot follow the padding of {padding.label} through "
                f"{node.label}.\n  Put as_causal_lm straight after {padding.name}."
            )
        return node.with_inputs([self._with_lengths(part) for part in node.inputs])

    def read(self, at: Positions, run: Run) -> Block:
        return RowByRow.read(self.measured, at, run)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return RowByRow.open(self.measured, run, epoch, state)

    @cached_property
    def spec(self) -> Any:
        given = self.measured.input.spec
        specs, rows = given if isinstance(given, Padded) else (given, None)
        specs = specs[0] if self._padding else specs
        found = self._fields(specs, render)
        count, width = dict(fields(specs))[found.tokens].shape
        if self.input.ragged_fields:
            self._refuse_ragged()
        if self.shift:
            result: Any = (Spec((count, width and width - 1), np.int64),) * 2
        else:
            result = dict.fromkeys(self._keys(found), Spec((count, width), np.int64))
            result |= {"use_cache": Spec((), bool)} if found.is_packed else {}
        return result if rows is None else Padded(result, rows)

    def _keys(self, found: _Fields) -> list[str]:
        """transformers keeps packed examples apart only if it gets no mask and keeps no cache."""
        if found.is_packed:
            return ["input_ids", "labels", "position_ids"]
        may_start_late = self.pads_left or found.attention_mask is not None
        masks = ["attention_mask"] * bool(self._padding or may_start_late)
        return ["input_ids", "labels", *masks, *["position_ids"] * may_start_late]

    def _fields(self, batch: Any, show: Any = describe) -> _Fields:
        """`batch` may also be its spec."""
        columns = dict(fields(batch))
        shapes = {path: getattr(column, "shape", ()) for path, column in columns.items()}
        learn = None if self.learn is None else (resolve(self.learn, batch, self.label),)
        is_packed = all((key,) in columns for key in ADDED)
        if self._pack is not None and not is_packed:
            raise PlanError(
                f"{self.label} needs the fields {' and '.join(ADDED)} of {self._pack.label}, but "
                f"the batches are {show(batch)}.\n  Keep them: they tell examples and padding "
                "apart."
            )
        others = {learn, *((key,) for key in ("attention_mask", "labels", "position_ids", *ADDED))}
        integers = [p for p, c in columns.items() if len(shapes[p]) == 2 and c.dtype.kind in "iu"]
        if self.field is not None:
            wanted = [(resolve(self.field, batch, self.label),)]
        else:
            usual = [path for path in (("input_ids",), ("tokens",)) if path in columns]
            wanted = usual[:1] or [path for path in integers if path not in others]
        if len(wanted) != 1 or wanted[0] not in integers:
            raise PlanError(
                f"{self.label} needs one field with a sequence of integers in each row, but the "
                f"batches are {show(batch)}.\n  Tokenise in a map, and name the field of tokens."
            )

        def per_token(key: str) -> Path | None:
            return (key,) if len(shapes.get((key,), ())) == 2 and [(key,)] != wanted else None

        (tokens,) = wanted
        own_mask = per_token(f"{tokens[0]}_mask") if tokens else None
        mask = per_token("attention_mask") or (None if own_mask == learn else own_mask)
        bounds = ("segment_ids",) if is_packed else None, per_token("position_ids")
        return _Fields(tokens, learn, mask, per_token("labels"), *bounds)

    def _refuse_ragged(self) -> None:
        raise PlanError(
            f"{self.label} needs rows of one length in each batch, and these vary.\n"
            "  Use padded_batch in place of batch, or pack before it."
        )

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        is_plain = self._pack is None and self.field is None and self.learn is None
        if self.shift and is_plain and _holds_bare_tokens(block):
            return Lazy(block, range(len(block)), lambda batches, _: map(shifted, batches))

        def labelled(element: Any, i: int) -> Any:
            try:
                if isinstance(element, Padded):
                    return Padded(self._arguments(element.data, element.mask), element.mask)
                return self._arguments(element, None)
            except UnfitValue as error:
                raise DataError(
                    f"{self.label} cannot use row {error.row} of the batch from {locate(i)}: "
                    f"{error.reason}.\n  {error.cure}"
                ) from None

        return mapped(block, labelled)

    def _arguments(self, element: Any, real_rows: Array | None) -> Any:
        batch, lengths = element if self._padding else (element, None)
        found, columns = self._fields(batch), dict(fields(batch))
        tokens = columns[found.tokens]
        if not isinstance(tokens, np.ndarray):
            self._refuse_ragged()
        sizes = {} if lengths is None else dict(fields(lengths))
        for path in filter(None, found[1:]):
            _check_aligned(path, found.tokens, columns, sizes)

        # Each token's example, counted from 1, with 0 for padding.
        examples = columns[found.segment_ids] if found.segment_ids else np.ones(tokens.shape, bool)
        if found.position_ids:
            starts = np.ones(tokens.shape, bool)
            starts[:, 1:] = (np.diff(columns[found.position_ids]) != 1) | (np.diff(examples) != 0)
            examples = starts.cumsum(axis=1) * (examples != 0)
        steps = np.arange(tokens.shape[1])
        if sizes:
            from_side = steps[::-1] if self.pads_left else steps
            examples = examples * (from_side < sizes[found.tokens][:, None])
        if found.attention_mask:
            examples = examples * (columns[found.attention_mask] != 0)
        real = examples != 0
        follows = np.zeros_like(real)
        follows[:, 1:] = real[:, 1:] & (examples[:, 1:] == examples[:, :-1])

        ids = tokens.astype(np.int64)
        ids[~real & (ids < 0)] = 0  # An embedding would refuse a padding value such as -1.
        learnt = follows & _to_learn(found, columns, real)
        if (found.learn or found.labels) and not learnt.any():
            _ = self._warned_of_no_labels
        if real_rows is not None:
            learnt &= real_rows[:, None]
        labels = np.where(learnt, ids, IGNORED)
        if self.shift:
            return ids[:, :-1].copy(), labels[:, 1:].copy()
        made = {
            "input_ids": ids,
            "labels": labels,
            "attention_mask": real.astype(np.int64),
            "position_ids": steps - np.maximum.accumulate(np.where(follows, 0, steps), axis=1),
        }
        arguments: dict[str, Any] = {key: made[key] for key in self._keys(found)}
        return arguments | {"use_cache": np.False_} if found.is_packed else arguments

    @cached_property
    def _warned_of_no_labels(self) -> None:
        warn(
            f"{self.label} gives a batch without a token to learn, whose mean loss is NaN.\n"
            "  If truncate= cuts the answers off, allow longer rows or pass truncate='left'. "
            "Otherwise filter out the examples that have nothing to learn."
        )

    def without_filler(self, batch: Any, real_rows: Array) -> Any:
        """For a later `distribute`, whose part of the batch is its own: it is changed in place."""
        is_pair = self.shift and isinstance(batch, tuple) and len(batch) == 2
        labels = batch[1] if is_pair else batch.get("labels") if isinstance(batch, dict) else None
        if isinstance(labels, np.ndarray) and labels.ndim == 2 and labels.dtype.kind == "i":
            labels[~real_rows] = IGNORED
        return batch


def _pads(node: Node) -> TypeGuard[PaddedBatch | Bucketed]:
    return isinstance(node, PaddedBatch) or (isinstance(node, Bucketed) and node.pads)


def _holds_bare_tokens(block: Block) -> bool:
    """Whether its batches have one field and no padding, so that nothing needs looking at."""
    if not (isinstance(block, Batches) and isinstance(block.rows, Columns)) or block.ragged:
        return False
    tokens = block.rows.data
    return isinstance(tokens, np.ndarray) and tokens.ndim == 2 and tokens.dtype.kind in "iu"


def _check_aligned(
    path: Path, tokens: Path, columns: dict[Path, Any], sizes: dict[Path, Array]
) -> None:
    """A field has one value for each token, or for each row. Padding would hide a difference."""
    column, shape = columns.get(path), columns[tokens].shape
    if isinstance(column, np.ndarray) and column.shape == shape[:1]:
        return
    if isinstance(column, np.ndarray) and column.shape == shape:
        if not sizes or (sizes[path] == sizes[tokens]).all():
            return
        row = int((sizes[path] != sizes[tokens]).argmax())
        reason = f"has {sizes[path][row]:,} values for {sizes[tokens][row]:,} tokens"
    else:
        row, reason = 0, f"is {describe(column)}, and the tokens are {describe(columns[tokens])}"
    raise UnfitValue(f"field {path[0]!r} {reason}", row=row, cure="Give it one for each token.")


def _to_learn(found: _Fields, columns: dict[Path, Any], real: Array) -> Array:
    """The tokens that `learn` and the user's own labels allow."""
    chosen = real
    if found.learn:
        flags = columns[found.learn].reshape(len(real), -1)
        cure = "Make it True or 1 at the tokens to train on, and False or 0 elsewhere."
        _refuse(real & (flags != 0) & (flags != 1), f"{found.learn[0]!r} is not boolean", cure)
        chosen = chosen & (flags == 1)
    if found.labels:
        labels = columns[found.labels]
        chosen = chosen & (labels != IGNORED)
        cure = "Leave that field out with select. The labels are made here, and are not shifted."
        reason = f"'labels' holds values other than the tokens and {IGNORED}"
        _refuse(chosen & (labels != columns[found.tokens]), reason, cure)
    return chosen


def _refuse(wrong: Array, reason: str, cure: str) -> None:
    if wrong.any():
        raise UnfitValue(f"field {reason}", row=int(wrong.any(axis=1).argmax()), cure=cure)
