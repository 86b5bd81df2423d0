"""Large records and images after small ones are not all held at once."""

import tracemalloc

import numpy as np
import pytest

import feedline as fl
from tests.ops.images.pictures import encoded
from tests.storage.samples import tar_bytes


def as_records(folder, contents):
    rows = ({"image": content} for content in contents)
    return fl.read_tfrecord(fl.write_tfrecord(rows, folder / "a.tfrecord"))


def as_tar(folder, contents):
    (folder / "a.tar").write_bytes(tar_bytes([(f"{n}.image", c) for n, c in enumerate(contents)]))
    return fl.read_webdataset(folder / "a.tar")


def as_files(folder, contents):
    for number, content in enumerate(contents):
        (folder / f"{number:04}.png").write_bytes(content)
    return fl.read_image_folder(folder, labels=False)


def sizes_and_peak(dataset):
    tracemalloc.start()
    try:
        return [len(row["image"]) for row in dataset], tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("stored", [as_records, as_tar, as_files])
def test_large_files(tmp_path, stored):
    sizes = [5] * 100 + [1 << 20] * 100
    found, peak = sizes_and_peak(stored(tmp_path, map(bytes, sizes)))
    assert found == sizes
    assert peak < 70 << 20


def test_small_files_that_decode_to_large_images():
    small, large = (encoded(np.zeros((side, side), np.uint8)) for side in (2, 1200))
    found, peak = sizes_and_peak(
        fl.from_arrays({"image": [small] * 70 + [large] * 40}).decode_image("image")
    )
    assert found == [2] * 70 + [1200] * 40
    assert peak < 70 << 20
