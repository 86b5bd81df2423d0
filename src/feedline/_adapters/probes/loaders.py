"""What can be learnt of other libraries' pipelines."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from feedline._core.structure import leaves


@dataclass(frozen=True)
class TfPipeline:
    cardinality: int
    is_batched: bool
    emptied: Callable[[Callable[[int], Any]], Any] | None
    """Given a maker of a source of `n` rows, builds the same steps in Feedline."""


def describe_tf(data: Any) -> TfPipeline:
    """tf.data has no public way to list its steps, so all of this may come back empty."""
    chain = [data]
    while (inner := getattr(chain[-1], "_input_dataset", None)) is not None:
        chain.append(inner)
    is_batched = False
    for step in reversed(chain):
        name = type(step).__name__
        is_batched = ("Batch" in name or is_batched) and "Unbatch" not in name
    shapes = [getattr(spec, "shape", None) for spec in leaves(data.element_spec)]
    is_batched |= all(
        shape is not None and bool(shape.rank) and shape[0] is None for shape in shapes
    )
    rows = int(chain[-1].cardinality())

    def rebuilt(source: Callable[[int], Any]) -> Any:
        dataset = source(rows)
        for step in reversed(chain[:-1]):
            name = type(step).__name__.strip("_").removesuffix("Dataset").lower()
            if name in ("take", "skip", "repeat"):
                dataset = getattr(dataset, name)(int(step._count))
            elif name in ("batch", "parallelbatch", "paddedbatch"):
                dataset = dataset.batch(int(step._batch_size), bool(step._drop_remainder))
        return dataset if dataset._plan.length == 0 else source(0)

    return TfPipeline(int(data.cardinality()), is_batched, rebuilt if rows > 0 else None)


def batches_of_loader(loader: Any) -> Iterator[Any]:
    """A `DataLoader`'s batches, with its own generators left as they were."""
    owners = (loader, loader.sampler)
    generators = [g for owner in owners if (g := getattr(owner, "generator", None)) is not None]
    states = [generator.get_state() for generator in generators]
    try:
        yield from map(_with_tuples, loader)
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def _with_tuples(batch: Any) -> Any:
    """PyTorch collates a tuple into a list, which to us would be one array."""
    if isinstance(batch, dict):
        return {key: _with_tuples(value) for key, value in batch.items()}
    if isinstance(batch, (list, tuple)) and batch and not isinstance(batch[0], (str, bytes)):
        return tuple(map(_with_tuples, batch))
    return list(batch) if isinstance(batch, tuple) else batch
