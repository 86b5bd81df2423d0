"""Tells when a step that gives nothing of an endless input would go on so for ever."""

from feedline._core.cached import cached_property
from feedline._core.node import Node, walk
from feedline._core.positions import Endless, Unknown
from feedline._core.stage import Chunk, Run
from feedline._core.structure import Index
from feedline._runtime.run import iteration_of
from feedline.errors import PlanError

# So many elements in a row, over several passes, mean that nothing will come.
HOPELESS_ELEMENTS = 100_000
_HOPELESS_PASSES = 3
_COST_OF_COSTLY = 100
_AS_GOOD_AS_ENDLESS = 1_000_000
"""A count of passes."""


class NoProgressGuard:
    """Counts the consecutive elements of `source` that gave nothing, to tell when to give up.

    A `costly` one, such as a failure or a whole dataset, is far slower and rarer than a rejected
    row. A hundredth as many are hopeless then, and the full number even within one pass.
    """

    def __init__(self, source: Node, run: Run | None = None, *, costly: bool = False) -> None:
        self.source, self.run, self.costly = source, run, costly
        self._next_look = 0
        self._activity: dict[Node, tuple[int, int]] | None = None
        self.count = 0
        self._passes: set[int] = set()
        self._epochs: set[int] = set()

    def add(self, chunk: Chunk) -> None:
        self.note(len(chunk), chunk.pass_id, chunk.origins[0])

    def note(self, count: int, pass_id: int, origin: Index | None = None) -> None:
        self.count += count
        if len(self._passes) <= _HOPELESS_PASSES:
            self._passes.add(pass_id)
        # `batch` and `unbatch` blur passes, but each pass still reads another epoch of its source.
        if origin is not None and len(self._epochs) <= _HOPELESS_PASSES:
            reader, epoch, _ = origin.tolist()
            if self._is_only_source(reader):
                self._epochs.add(epoch)

    @property
    def is_hopeless(self) -> bool:
        weight = self.count * (_COST_OF_COSTLY if self.costly else 1)
        if weight < HOPELESS_ELEMENTS or not self._has_no_end_in_sight:
            return False
        if self.costly and self.count >= HOPELESS_ELEMENTS:
            return True
        passes = max(len(self._passes), len(self._epochs))
        if passes > _HOPELESS_PASSES or self.count > _HOPELESS_PASSES * self._longest_cycle:
            return True
        return self.count >= self._next_look and self._sources_went_round()

    def _sources_went_round(self) -> bool:
        """Whether each source that was read since the last look has made several passes.

        This holds through `mix` and `zip`, which blur passes. The looks come at doubling distances,
        so a source that has ended stops counting.
        """
        if self.run is None:
            return False
        before, self._activity = self._activity, iteration_of(self.run).activity()
        self._next_look = 2 * self.count
        if before is None:
            return False
        passes = []
        for node, (elements, openings) in self._activity.items():
            elements_before, openings_before = before.get(node, (0, 0))
            if elements > elements_before:
                whole = (elements - elements_before) / _cycle(node) if node.indexed else 0
                passes.append(max(whole, openings - openings_before))
        return min(passes, default=0) > _HOPELESS_PASSES

    def check(self, step: Node, deed: str, fix: str) -> None:
        if self.is_hopeless:
            raise PlanError(self.message(step, deed, fix))

    def message(self, step: Node, deed: str, fix: str) -> str:
        """`deed` is what the step has done, with `{}` for the count."""
        kind = "an endless" if isinstance(self.source.length, Endless) else "an all but endless"
        return (
            f"{step.label} has {deed.format(f'{self.count:,}')} in a row of {kind} input, and "
            f"would look for ever.\n  {fix}"
        )

    def _is_only_source(self, reader: int) -> bool:
        node = self.source
        while len(node.inputs) == 1 and id(node) != reader:
            node = node.inputs[0]
        # A chain that ends without it was run as a copy, in other processes.
        return id(node) == reader or not node.inputs

    @cached_property
    def _has_no_end_in_sight(self) -> bool:
        is_endless = isinstance(self.source.length, Endless)
        return is_endless or _passes_at_least(self.source) >= _AS_GOOD_AS_ENDLESS

    @cached_property
    def _longest_cycle(self) -> float:
        return _cycle(self.source)


def _cycle(plan: Node) -> float:
    """The longest finite stretch of a plan, after which it may repeat itself."""
    lengths = [node.length for node in walk(plan)]
    if any(isinstance(length, Unknown) for length in lengths):
        return float("inf")
    return max(1, *(length for length in lengths if isinstance(length, int)))


def _passes_at_least(node: Node) -> int:
    """How often the finite repeats of a plan go through its data."""
    if node.row_mapping.keeps == "first" or not node.inputs:
        return 1
    own = node.settings()["count"] if node.row_mapping.repeats_passes else None
    return (own or 1) * min(map(_passes_at_least, node.inputs))
