"""The names that old TensorFlow tutorials use, over Feedline's own."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from feedline import _dataset
from feedline._core.arguments import whole_number
from feedline._core.cached import cached_property
from feedline._core.origin import here
from feedline._core.parallelism import AUTOTUNE
from feedline._core.positions import Endless
from feedline._core.spec import Spec
from feedline._core.structure import Array, map_leaves
from feedline._formats.array_files import read_idx
from feedline._formats.arrays import from_arrays
from feedline._formats.range import range as _range
from feedline._formats.tfrecord.read import read_tfrecord
from feedline._formats.user_sources import from_generator
from feedline._ops.combining.zip import zip as _zip
from feedline.errors import PlanError

__all__ = ["AUTOTUNE", "Dataset", "TFRecordDataset", "read_data_sets"]


class Dataset(_dataset.Dataset):
    """`fl.Dataset`, with the spellings of `tf.data.Dataset`.

    >>> from feedline.compat import Dataset
    >>> list(Dataset.from_tensor_slices([1, 2, 3]).batch(2).as_numpy_iterator())
    [array([1, 2]), array([3])]
    """

    @staticmethod
    def from_tensor_slices(tensors: Any) -> "Dataset":
        """`fl.from_arrays`."""
        return Dataset(from_arrays(tensors)._plan)

    @staticmethod
    def from_generator(
        generator: Callable[..., Iterable[Any]],
        *,
        args: Any = None,
        output_signature: Any = None,
        check_replay: bool = True,
    ) -> "Dataset":
        """`fl.from_generator`. The signature may hold `tf.TensorSpec`s."""
        spec = None if output_signature is None else map_leaves(_as_spec, output_signature)
        fn = generator if args is None else lambda: generator(*args)
        return Dataset(from_generator(fn, spec=spec, check_replay=check_replay)._plan)

    @staticmethod
    def range(start: int, stop: int | None = None, step: int = 1, /) -> "Dataset":
        """`fl.range`."""
        return Dataset(_range(start, stop, step)._plan)

    @staticmethod
    def zip(*datasets: Any) -> "Dataset":
        """`fl.zip`. Unequal lengths are an error here, where tf.data stops at the shortest."""
        return Dataset(_zip(*datasets)._plan)

    def as_numpy_iterator(self) -> Iterator[Any]:
        """`iter(dataset)`, whose elements are NumPy arrays already."""
        return iter(self)

    def cardinality(self) -> int:
        """The length; as in tf.data, -1 if it is endless and -2 if it is unknown."""
        length = self._plan.length
        return length if isinstance(length, int) else -1 if isinstance(length, Endless) else -2


def _as_spec(spec: Any) -> Any:
    if not hasattr(getattr(spec, "dtype", None), "as_numpy_dtype"):
        return spec
    return Spec(spec.shape.as_list(), spec.dtype.as_numpy_dtype)


def TFRecordDataset(
    filenames: Any,
    compression_type: str | None = None,
    buffer_size: int | None = None,
    num_parallel_reads: int | None = None,
) -> Dataset:
    """Each record's bytes: `fl.read_tfrecord(filenames, parse=False)`.

    The other arguments are accepted and not needed: compression is told by content, and reading
    tunes itself. To parse the records as well, use `fl.read_tfrecord`.
    """
    return Dataset(read_tfrecord(filenames, parse=False)._plan)


class MnistPart(Dataset):
    """A dataset of `(image, label)` that also has them whole."""

    @cached_property
    def _arrays(self) -> Any:
        return self.to_numpy()

    @property
    def images(self) -> Array:
        return np.asarray(self._arrays[0])

    @property
    def labels(self) -> Array:
        return np.asarray(self._arrays[1])


class MnistParts(NamedTuple):
    """The train, validation and test parts of MNIST, as the old tutorials name them."""

    train: MnistPart
    validation: MnistPart
    test: MnistPart


def read_data_sets(
    folder: str | os.PathLike[str],
    *,
    one_hot: bool = False,
    dtype: DTypeLike = np.float32,
    reshape: bool = True,
    validation_size: int = 5000,
) -> MnistParts:
    """MNIST or Fashion-MNIST from the four files in `folder`, as `input_data.read_data_sets`.

    Each part has `next_batch`, `images`, `labels` and `num_examples`. Float images are scaled to
    [0, 1], and validation is the first rows of the training file. Nothing is downloaded.
    """
    step = here("read_data_sets")
    held_out = whole_number(validation_size, "validation_size", "read_data_sets", least=0)
    pixel = np.dtype(getattr(dtype, "as_numpy_dtype", dtype))
    if pixel.kind != "f" and pixel != np.uint8:
        raise PlanError(f"{step} needs dtype to be uint8 or a float, not {pixel}.")
    raw = {
        part: [_read(Path(folder), f"{part}-{kind}", step) for kind in ("images", "labels")]
        for part in ("train", "t10k")
    }
    classes = max(10, *(int(labels.max(initial=0)) + 1 for _, labels in raw.values()))

    def dataset(images: Array, labels: Array) -> MnistPart:
        images = images.reshape(len(images), -1) if reshape else images[..., None]
        images = images.astype(pixel) / 255 if pixel.kind == "f" else images
        return MnistPart(from_arrays(images, np.eye(classes)[labels] if one_hot else labels)._plan)

    train = dataset(*raw["train"])
    if held_out >= len(train):
        raise PlanError(
            f"{step} would leave train empty: validation_size is {held_out:,}, and the training "
            f"file has {len(train):,} rows."
        )
    return MnistParts(train.skip(held_out), train.take(held_out), dataset(*raw["t10k"]))


def _read(folder: Path, stem: str, step: str) -> Array:
    rank = 3 if stem.endswith("images") else 1
    names = [f"{stem}{joint}idx{rank}-ubyte{end}" for joint in "-." for end in (".gz", "")]
    for path in (folder / name for name in names):
        if path.is_file():
            return np.asarray(read_idx(path).to_numpy())
    raise PlanError(
        f"{step} finds no {names[0]} in {folder}.\n"
        "  Feedline downloads nothing: put the four MNIST files there, packed or not."
    )
