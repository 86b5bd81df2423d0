"""Feedline turns arrays and files into shuffled, resumable training batches."""

from feedline._core.ragged import Ragged
from feedline._core.spec import Spec
from feedline._dataset import Dataset
from feedline._formats.arrays import from_arrays
from feedline._formats.generator import from_generator
from feedline._formats.range import range
from feedline._formats.sequence import from_sequence
from feedline._kernels.backend import has_native
from feedline._ops.splitting.splits import Splits
from feedline._ops.zip import zip
from feedline.errors import DataError, FeedlineError, FeedlineWarning, PlanError, StateError

__version__ = "0.1.0"

__all__ = [
    "DataError",
    "Dataset",
    "FeedlineError",
    "FeedlineWarning",
    "PlanError",
    "Ragged",
    "Spec",
    "Splits",
    "StateError",
    "from_arrays",
    "from_generator",
    "from_sequence",
    "has_native",
    "range",
    "zip",
]
