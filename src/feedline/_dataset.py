"""`Dataset`: a plan, a cursor, and one line for each operator."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any, Self

import numpy as np

from feedline._adapters import callers, entry
from feedline._adapters.entry import refuse_copies_in_workers
from feedline._core.arguments import whole_number
from feedline._core.chainable import Chainable
from feedline._core.node import Node, sources_of
from feedline._core.positions import no_length_reason
from feedline._core.structure import Index
from feedline._cursor import Cursor, Positioned
from feedline._inspect import preview, profile, rows
from feedline._inspect.explain import explain, summary
from feedline._ops import (
    batch,
    enumerate,
    filter,
    map,
    mixup,
    next_batch,
    on_ray,
    prefetch,
    repeat,
    resample,
    select,
    shuffle,
    slicing,
    subset,
    unbatch,
)
from feedline._ops.caching import cache
from feedline._ops.chunking import shuffle_chunks
from feedline._ops.combining import concatenate, interleave, join
from feedline._ops.decoding import arrays, audio, load_files, video
from feedline._ops.distribution import distribute
from feedline._ops.encoding import encode, supervised
from feedline._ops.images import augment, decode
from feedline._ops.sequences import bucket, causal_lm, pack, padded_batch
from feedline._ops.splitting import split
from feedline._ops.splitting.cuts import refuse_traded_rows
from feedline._ops.windowing import windows
from feedline._runtime.looking import whole_epoch
from feedline._runtime.run import Iteration, blocks_left
from feedline.errors import PlanError

# They would take a dataset for a list of rows, which is the same in every epoch.
_LOADERS_BY_INDEX = ("torch.", "grain.", "transformers.", "accelerate.", "keras.")


class Dataset(Positioned):
    """A pipeline. Each iteration over it is its next epoch.

    Start from a source such as `fl.from_arrays`. Every operator returns a new dataset, and leaves
    this one as it is. The new one counts its own epochs, and follows this one's `set_epoch` and
    `load_state_dict`.

    >>> batches = fl.range(5).shuffle(seed=0).batch(2)
    >>> len(batches), batches.element_spec
    (3, Spec((None,), 'int64'))
    """

    def __init__(self, plan: Node) -> None:
        if not isinstance(plan, Node):
            raise PlanError("A Dataset comes from a source, such as fl.from_arrays(x, y).")
        super().__init__(plan)
        self._cursor = Cursor(plan)

    def _then(self, plan: Node, *others: Chainable) -> Self:
        derived = super()._then(plan)
        parents = [data._cursor for data in (self, *others) if isinstance(data, Positioned)]
        derived._cursor.parents = parents
        return derived

    __array__ = entry.refuse_keras
    as_causal_lm = causal_lm.as_causal_lm
    as_supervised = supervised.as_supervised
    augment = augment.augment
    batch = batch.batch
    bucket_by_sequence_length = bucket.bucket_by_sequence_length
    materialize = cache.materialize
    cache = cache.cache
    concatenate = concatenate.concatenate
    decode_audio = audio.decode_audio
    decode_image = decode.decode_image
    decode_numpy = arrays.decode_numpy
    decode_video = video.decode_video
    distribute = distribute.distribute
    encode = encode.encode
    enumerate = enumerate.enumerate
    filter = filter.filter
    flat_map = interleave.flat_map
    interleave = interleave.interleave
    join = join.join
    kfold = split.kfold
    load_files = load_files.load_files
    random_map = map.random_map
    map = map.map
    mixup = mixup.mixup
    on_ray = on_ray.on_ray
    pack = pack.pack
    padded_batch = padded_batch.padded_batch
    prefetch = prefetch.prefetch
    preview = preview.preview
    profile = profile.profile
    repeat = repeat.repeat
    resample = resample.resample
    select = select.select
    shard = slicing.shard
    shuffle = shuffle.shuffle
    shuffle_chunks = shuffle_chunks.shuffle_chunks
    skip = slicing.skip
    split_at = split.split_at
    split = split.split
    subset = subset.subset
    take = slicing.take
    to_jax = entry.to_jax
    to_keras = entry.to_keras
    to_tf = entry.to_tf
    to_torch = entry.to_torch
    unbatch = unbatch.unbatch
    windows = windows.windows

    def __iter__(self) -> Iterator[Any]:
        refuse_copies_in_workers(self._plan)
        return self._cursor.iterate()

    def __len__(self) -> int:
        length = self._plan.length
        if not isinstance(length, int):
            raise TypeError(f"This dataset has no length: {no_length_reason(length)}.")
        return length

    def __getitem__(self, index: int) -> Any:
        """Element `index` of the next epoch of an indexed dataset. It moves nothing."""
        if callers.called_from(_LOADERS_BY_INDEX):
            raise PlanError(
                f"Another library's loader is indexing {self!r}, and would get the same epoch "
                "every time.\n  Use ds.batch(32).to_torch() in place of a DataLoader, to_jax() in "
                "place of Grain, and feedline.huggingface.Trainer in place of Trainer."
            )
        return rows.element_at(self._cursor.prepared()[1], self._cursor.next_epoch, index)

    @property
    def __array_struct__(self) -> object:
        """To NumPy a dataset is one object. As a sequence, NumPy would use up its next epoch."""
        holder = np.empty((), object)
        holder[()] = self
        return holder.__array_struct__

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return summary(self._plan)

    @property
    def element_spec(self) -> Any:
        """An element's structure, with an `fl.Spec` for each field.

        After a function without `spec=`, it is observed on a few elements.
        """
        return self._plan.spec

    @property
    def class_names(self) -> list[str]:
        """The name of each label, in order, from class folders, COCO or a `ClassLabel` column."""
        found = {node.class_names for node in sources_of(self._plan)} - {None}
        if len(found) != 1:
            cause = "its sources have different ones" if found else "no source of it has any"
            raise AttributeError(f"This dataset has no class_names: {cause}.")
        return list(found.pop() or ())

    def explain(self) -> str:
        """A table of the steps: where each was written, what leaves it, and how it will run."""
        return explain(self._plan)

    def peek(self) -> Any:
        """The element that the next iteration would give first. It moves nothing."""
        plan, progress = self._cursor.upcoming()
        with closing(blocks_left(plan, progress, Iteration(only_looks=True))) as blocks:
            for block in blocks:
                return next(iter(block))
        raise PlanError(f"peek() found no element to show in {self!r}.\n  See ds.explain().")

    def head(self, n: int = 5) -> dict[str, list[Any]]:
        """The first `n` rows of the next epoch, as a dict of columns that prints as a table.

        It takes batches apart, and moves nothing.

        >>> fl.from_arrays({"town": ["Ely", "Hove", "Rye"], "age": [30, 41, 19]}).head(2)
        town  age
        Ely   30
        Hove  41
        2 of 3 rows
        """
        count = whole_number(n, "n", "head", least=0)
        return rows.head(self._cursor.prepared()[1], self._cursor.next_epoch, count)

    def describe(self) -> dict[str, list[Any]]:
        """Each field's type, missing values, range and commonest values, as a table like `head`'s.

        It reads the next epoch once, in constant memory, and moves nothing. Beyond 1,000 distinct
        values, the counts are lower bounds.

        >>> fl.from_arrays({"town": ["Ely", None, "Ely"], "age": [30, 41, 19]}).describe()
        field  type   missing  min  max  distinct  commonest
        town   str    1                  1         Ely (2)
        age    int64  0        19   41   3
        3 rows
        """
        return rows.describe(self._cursor.prepared()[1], self._cursor.next_epoch)

    def row_numbers(self) -> Index:
        """For each row of the next epoch, its row in the source. It reads no data.

        A window has the number of its first row. Sources that were concatenated are numbered on.

        >>> fl.range(10, 20).skip(7).batch(2).row_numbers()
        array([7, 8, 9])
        """
        return rows.source_rows(self._cursor.prepared()[0], self._cursor.next_epoch)

    def to_numpy(self) -> Any:
        """The whole of the next epoch, as one batch. It joins batches, and moves nothing.

        >>> fl.range(5).batch(2).to_numpy()
        array([0, 1, 2, 3, 4])
        """
        refuse_traded_rows(self._plan)
        return whole_epoch(self._cursor.prepared()[1], self._cursor.next_epoch)

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration will give, or finish after `load_state_dict`."""
        return self._cursor.next_epoch

    def set_epoch(self, epoch: int) -> None:
        """Picks the next iteration's epoch. A position loaded for that epoch is kept."""
        self._cursor.set_epoch(whole_number(epoch, "epoch", "set_epoch", least=0))

    @property
    def skipped(self) -> int:
        """How many elements `on_error="skip"` has left out in the latest iteration."""
        return self._cursor.skips.total

    def state_dict(self) -> dict[str, Any]:
        """What the caller has received so far, as a small dict that `json` can write.

        In a loop over a derived dataset, such as `ds.prefetch()`, it is that loop's position.
        """
        return self._cursor.save()

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Makes the next iteration give exactly what would have followed `state_dict()`.

        Raises `StateError`, and changes nothing, if the state is from other data or steps. With
        `strict=False`, the batch size and the weights of a `mix` may differ from the saved ones.
        The run goes on with the new ones, and no row is lost or repeated.

        >>> first, second = fl.range(5).shuffle(seed=0), fl.range(5).shuffle(seed=0)
        >>> rows = iter(first)
        >>> _ = next(rows), next(rows)
        >>> second.load_state_dict(first.state_dict())
        >>> list(second) == list(rows)
        True
        """
        self._cursor.load(state, strict)

    def next_batch(self, batch_size: int) -> Any:
        """The next rows of `shuffle(seed=0).repeat()`, as in the old TensorFlow tutorials.

        Every row comes once before any comes again. Iterating the dataset does not disturb it.

        >>> data = fl.range(5)
        >>> data.next_batch(7).shape, data.epochs_completed, data.num_examples
        ((7,), 1, 5)
        """
        if not self._cursor.next_batch:
            refuse_traded_rows(self._plan)
        batch = next_batch.read(self._cursor.prepared()[1], self._cursor.next_batch, batch_size)
        self._cursor.next_batch += int(batch_size)
        return batch

    @property
    def num_examples(self) -> int:
        """How many rows `next_batch` draws from."""
        return next_batch.row_count(self._plan)

    @property
    def epochs_completed(self) -> int:
        """How many times `next_batch` has given every row."""
        return self._cursor.next_batch // max(1, self.num_examples)
