"""A format that is written from the contract alone gets all that the built-in ones have."""

from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import pytest

import feedline as fl
from feedline._formats.file_format import FileFormat, Schema, SchemaAccumulator, dataset_of
from feedline._formats.file_stream import Damage, Piece
from feedline._storage.paths import resolve_paths
from tests.contract.checks import check_contract

HOW = pytest.mark.parametrize("how", ["memory", "cache", "stream"])


class Line(NamedTuple):
    number: int
    values: np.ndarray

    @property
    def nbytes(self):
        return self.values.nbytes


class Width(SchemaAccumulator):
    width = 0

    def add(self, part, file):
        self.width = self.width or len(part.values)

    def is_empty(self):
        return not self.width

    def finish(self, *, is_sample):
        if not self.width:
            raise fl.DataError("There are no vectors.")
        return Schema(fl.Spec((self.width,), "int64"), [f"A vector has {self.width} values."])


@dataclass(frozen=True)
class Vectors(FileFormat):
    """Whole numbers, as many on each line. A token is the number of a line."""

    separator: bytes

    name = "read_vectors"
    row_word = "vector"
    cache_kind = "vectors1"

    def scan(self, file, token, advance):
        with file.open() as stream:
            for number, text in islice(enumerate(stream), token, None):
                advance(len(text))
                if text.startswith(b"\0"):
                    raise fl.DataError(f"{file.path} is binary from line {number} on.")
                try:
                    yield Line(number, np.array(text.split(self.separator), np.int64))
                except ValueError:
                    yield Damage(fl.DataError(f"Line {number} of {file.path} has a word."))

    def accumulator(self, files):
        return Width()

    def convert(self, part, file, schema):
        if part.values.shape == schema.spec.shape:
            yield Piece(part.values[None], part.number)
        else:
            yield Damage(fl.DataError(f"Line {part.number} of {file.path} has another width."))


def read_vectors(paths, *, separator=b" ", streaming=None, on_error="raise"):
    return dataset_of(Vectors(separator), resolve_paths(paths, "read_vectors"), streaming, on_error)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path / "cache"))

    def save(*contents):
        paths = [tmp_path / f"{number}.vec" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        return paths

    return save


@HOW
def test_contract(saved, monkeypatch, how):
    if how == "cache":
        monkeypatch.setenv("FEEDLINE_MEMORY_BYTES", "0")
    paths = saved(b"0 1\n2 3\n4 5\n", b"", b"6 7\n8 9\n")
    seen = check_contract(lambda: read_vectors(paths, streaming=how == "stream"))
    assert np.ravel(seen).tolist() == list(range(10))
    assert "A vector has 2 values." in str(read_vectors(paths, streaming=how == "stream").explain())


def test_other_arguments_are_not_served_from_the_cache(saved, monkeypatch):
    monkeypatch.setenv("FEEDLINE_MEMORY_BYTES", "0")
    paths = saved(b"0 1\n")
    assert len(read_vectors(paths)) == 1
    with pytest.raises(fl.DataError, match="has a word"):
        read_vectors(paths, separator=b",")


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("line", "message"), [(b"a b", "has a word"), (b"2", "another width"), (b"\0", "is binary")]
)
def test_damage_is_raised(saved, line, message, streaming):
    with pytest.raises(fl.DataError, match=message):
        list(read_vectors(saved(b"0 1\n" + line), streaming=streaming))


def test_damage_is_skipped_if_asked(saved):
    paths = saved(b"0 1\na b\n2\n2 3\n\0\n9 9\n", b"4 5\n")
    with pytest.warns(fl.FeedlineWarning, match="has a word"):
        rows = list(read_vectors(paths, on_error="skip"))
    assert np.ravel(rows).tolist() == list(range(6))


def test_a_file_that_is_gone_is_not_skipped(saved):
    paths = saved(b"0 1\n", b"2 3\n")
    dataset = read_vectors(paths, on_error="skip")
    paths[1].unlink()
    with pytest.raises(fl.DataError, match="cannot be read"):
        list(dataset)


def test_a_sample_goes_on_until_it_finds_a_record(saved):
    paths = saved(b"", b"0 1 2\n", *[b""] * 8)
    assert read_vectors(paths, streaming=True).element_spec == fl.Spec((3,), "int64")


def test_a_sample_of_damage_alone_names_it(saved):
    with pytest.raises(fl.DataError, match=r"Line 0 of .*0\.vec has a word"):
        read_vectors(saved(b"a\nb\n"), on_error="skip")
