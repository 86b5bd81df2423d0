"""Writes the same rows in every format, and runs code in a process of its own."""

import bz2
import gzip
import io
import lzma
import struct
import subprocess
import sys
import tarfile
import textwrap
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa

import feedline as fl


def zipped(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data", content)
        archive.writestr("__MACOSX/._data", b"litter")
    return buffer.getvalue()


PACKERS = {
    "gzip": gzip.compress,
    "zlib": zlib.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda content: pa.compress(content, "zstd", asbytes=True),
    "zip": zipped,
}


def tar_bytes(members, form=tarfile.GNU_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=form) as archive:
        for name, content in members:
            info = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def idx_bytes(array, code):
    big = array.astype(array.dtype.newbyteorder(">"))
    return struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *array.shape) + big.tobytes()


def _parquet(path, ids):
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"cls": ids}), path)


def _npz(path, ids):
    with open(path, "wb") as stream:
        np.savez(stream, cls=ids)


def _tfrecord(path, ids):
    fl.write_tfrecord(fl.from_arrays({"cls": ids}), path)


def _lines(header, line):
    return lambda path, ids: path.write_text(header + "".join(line % i for i in ids.tolist()))


def _tar(path, ids):
    path.write_bytes(tar_bytes((f"{i}.cls", b"%d" % i) for i in ids.tolist()))


FORMATS = {
    "npy": (fl.read_numpy, np.save),
    "npz": (fl.read_numpy, _npz),
    "idx": (fl.read_idx, lambda path, ids: path.write_bytes(idx_bytes(ids.astype("i4"), 0x0C))),
    "tar": (fl.read_webdataset, _tar),
    "csv": (fl.read_csv, _lines("cls,word\n", "%d,some\n")),
    "txt": (fl.read_matrix, _lines("", "%d 0.5\n")),
    "jsonl": (fl.read_jsonl, _lines("", '{"cls": %d}\n')),
    "parquet": (fl.read_parquet, _parquet),
    "tfrecord": (fl.read_tfrecord, _tfrecord),
}
"""For each suffix: its reader, and a function that writes a file of numbered rows."""


def ids_in(data):
    column = data["cls"] if isinstance(data, dict) else data
    return column.reshape(len(column), -1)[:, 0].astype(int).tolist()


def python(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def output_of(code, *arguments):
    done = subprocess.run(
        python(code, *arguments),
        capture_output=True,
        text=True,
        timeout=300,
        cwd=Path(__file__).parents[2],
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
