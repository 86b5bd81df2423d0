"""The chunks of each format decide the order of `shuffle_chunks`, so they never change.

stored/chunks-1.zip has a folder of files for each case, and chunks-1.json what they must give.
"""

import json
import zipfile
from pathlib import Path

import pytest

import feedline as fl
from feedline._formats import ranged
from tests.contract.checks import values

STORED = Path(__file__).parent / "stored"
SAMPLES = json.loads((STORED / "chunks-1.json").read_text("utf-8"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with zipfile.ZipFile(STORED / "chunks-1.zip") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("chunks"))
    return folder


@pytest.mark.parametrize("place", ["disk", "server"])
@pytest.mark.parametrize("name", SAMPLES)
def test_the_chunks_and_their_order(folder, name, place, request, monkeypatch):
    sample = SAMPLES[name]
    paths = sorted((folder / sample["folder"]).iterdir())
    if place == "server":
        monkeypatch.setattr(ranged, "SMALLEST_BY_RANGES", 0)
        paths = request.getfixturevalue("web").put_files(paths)
    data = [path for path in paths if not str(path).endswith(".idx")]  # Megatron's is no data.
    rows = getattr(fl, sample["reader"])(data, **sample["options"])
    for size, (offsets, sizes) in sample["chunks"].items():
        chunks = rows._plan.chunks(int(size))
        assert (chunks.offsets.tolist(), chunks.sizes.tolist()) == (offsets, sizes)
    first = rows.shuffle_chunks(80_000, seed=0).take(len(sample["first"]))
    assert [repr(values(row)) for row in first] == sample["first"]


def test_every_reader_of_records_has_a_sample():
    readers = {name for name in fl.__all__ if name.startswith("read_")}
    with_a_file_for_each_row = {"read_coco", "read_files", "read_image_folder"}
    assert {sample["reader"] for sample in SAMPLES.values()} == readers - with_a_file_for_each_row
