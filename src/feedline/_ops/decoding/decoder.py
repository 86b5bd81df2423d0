"""What the steps share that turn one field's bytes into an array."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from feedline._core.arguments import one_of
from feedline._core.node import LoadsFiles, Node
from feedline._core.origin import here
from feedline._core.seeds import Seed
from feedline._core.spec import Spec
from feedline._core.structure import Path
from feedline._core.values import UnfitValue
from feedline._ops.field_step import FieldStep
from feedline._ops.named_fields import NamedFields, checked_place, values_at
from feedline._runtime.looking import sample
from feedline._storage.random_access import Read, read_all
from feedline.errors import PlanError

_Step = TypeVar("_Step")


@dataclass(frozen=True, slots=True)
class UnreadFile:
    """Stands for a local file's bytes, between the step that names it and the decoder.

    A block then never holds its files, which may be far larger than their clips.
    """

    read: Callable[[Read[Any]], Any]
    """Opens the file, and gives what its argument makes of it."""


def _with_unread(plan: Node, key: Any) -> Node | None:
    """The plan with an `UnreadFile` in that field, if no step in it would see the difference."""
    if isinstance(plan, LoadsFiles):
        return plan.leaving_unread(key)
    mapping = plan.row_mapping
    selects = isinstance(key, str) and key in mapping.selected
    if not (selects or mapping.keeps_fields) or mapping.passes_through:
        return None
    inputs = [unread for node in plan.inputs if (unread := _with_unread(node, key)) is not None]
    return plan.with_inputs(inputs) if inputs and len(inputs) == len(plan.inputs) else None


def one_field(place: Any, step: str, content: str) -> NamedFields:
    return NamedFields((checked_place(place, step, content),))


def raising_or_skipping(
    plan: Node, on_error: Any, step: str, raising: type[_Step], skipping: type[_Step]
) -> type[_Step]:
    """The class that `on_error` asks for."""
    if one_of(on_error, "on_error", step, "raise", "skip") == "raise":
        return raising
    if plan.batch_depth:
        raise PlanError(
            f"{here(step)} follows batch, where on_error='skip' would lose a whole batch for one "
            f"file.\n  Use {step} before batch, which is as fast."
        )
    return skipping


def encoded(value: Any, field: Path = ()) -> bytes:
    """The value, if it is a file's content."""
    if isinstance(value, UnreadFile):
        value = value.read(read_all)
    if value is None:
        raise UnfitValue("is missing.", field=field)
    if not isinstance(value, bytes):
        shape = getattr(value, "shape", None)
        raise _not_bytes(str(Spec(shape, value.dtype)) if shape else type(value).__name__, field)
    return value


def require_encoded(spec: Spec, field: Path = ()) -> None:
    if spec.shape or spec.dtype != object or spec.holds is str:
        raise _not_bytes(str(spec), field)


def _not_bytes(kind: str, field: Path) -> UnfitValue:
    advice = "If it is decoded already, leave out this step. augment can resize an image."
    if kind in ("str", "PosixPath", "WindowsPath"):
        advice = "If it is a file's name, read the file first, with load_files."
    elif kind.startswith("bytes"):
        advice = "Give each row one file: pick it in a map, or use flat_map."
    return UnfitValue(f"is {kind}, where a file's bytes are needed.\n  {advice}", field=field)


def crop_seed(crop: Any, seed: Any, step: str) -> Seed | None:
    """Checks `crop`, and gives the seed that it needs."""
    drawn = Seed.of(seed, step)
    return drawn if one_of(crop, "crop", step, "start", "center", "random") == "random" else None


def clip_start(spare: int, crop: str, rng: Any) -> int:
    """Where a clip starts in a recording that is longer by `spare`."""
    if spare <= 0 or crop == "start":
        return 0
    return spare // 2 if crop == "center" else int(rng.integers(spare + 1))


@dataclass(frozen=True, eq=False, repr=False)
class Decoder(FieldStep):
    """Replaces one field's bytes with what `decode` makes of them. With a seed, it may draw."""

    def decode(self, content: bytes, rng: Any) -> Any:
        """Raises `UnfitValue` for a file that it cannot use. The content is never empty."""
        raise NotImplementedError

    def decoded_spec(self) -> Spec:
        raise NotImplementedError

    def pushed_down(self) -> Node:
        place = self.fields.places[0]
        unread = _with_unread(self.input, place[0]) if len(place) == 1 else None
        return self if unread is None else self.with_inputs([unread])

    def row_specs(self, specs: list[Spec]) -> list[Spec]:
        require_encoded(specs[0])
        return [self.decoded_spec()]

    def compute(self, values: list[Any], rng: Any) -> list[Any]:
        if not (content := encoded(values[0])):
            raise UnfitValue("is empty.")
        return [self.decode(content, rng)]

    def sampled_contents(self) -> Iterator[bytes]:
        """The field in a few rows of the input, the same ones on every call."""
        for element in sample(self.input):
            (value,) = values_at(element, self.fields.paths(element, self.label))
            for content in value.flat if self.batch_depth else [value]:
                with suppress(UnfitValue):
                    yield encoded(content)
