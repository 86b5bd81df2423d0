"""Feedline turns arrays and files into shuffled, resumable training batches."""

from feedline import image
from feedline._adapters.predicting import predict
from feedline._checks.check import check
from feedline._checks.findings import Finding, Report
from feedline._core.padded import Padded
from feedline._core.parallelism import AUTOTUNE
from feedline._core.ragged import Ragged
from feedline._core.spec import Spec
from feedline._dataset import Dataset
from feedline._formats.array_files import read_idx, read_numpy
from feedline._formats.arrays import from_arrays
from feedline._formats.coco import read_coco
from feedline._formats.files import read_files
from feedline._formats.image_folder import read_image_folder
from feedline._formats.range import range
from feedline._formats.tables import from_table, read_jsonl, read_parquet
from feedline._formats.text import read_text
from feedline._formats.text_tables.csv import read_csv, read_matrix
from feedline._formats.tfrecord.feature import Feature
from feedline._formats.tfrecord.read import read_tfrecord
from feedline._formats.tfrecord.write import write_tfrecord
from feedline._formats.tokens import read_tokens
from feedline._formats.user_sources import from_generator, from_sequence
from feedline._formats.webdataset import read_webdataset
from feedline._kernels.backend import has_native
from feedline._ops.combining.mix import mix
from feedline._ops.combining.zip import zip
from feedline._ops.encoding.encoder import Encoder
from feedline._ops.splitting.split import Splits
from feedline.errors import (
    CheckError,
    DataError,
    FeedlineError,
    FeedlineWarning,
    PlanError,
    StateError,
)

__version__ = "0.1.0"

__all__ = [
    "AUTOTUNE",
    "CheckError",
    "DataError",
    "Dataset",
    "Encoder",
    "Feature",
    "FeedlineError",
    "FeedlineWarning",
    "Finding",
    "Padded",
    "PlanError",
    "Ragged",
    "Report",
    "Spec",
    "Splits",
    "StateError",
    "check",
    "from_arrays",
    "from_generator",
    "from_sequence",
    "from_table",
    "has_native",
    "image",
    "mix",
    "predict",
    "range",
    "read_coco",
    "read_csv",
    "read_files",
    "read_idx",
    "read_image_folder",
    "read_jsonl",
    "read_matrix",
    "read_numpy",
    "read_parquet",
    "read_text",
    "read_tfrecord",
    "read_tokens",
    "read_webdataset",
    "write_tfrecord",
    "zip",
]
