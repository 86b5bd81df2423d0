import io

import numpy as np
import pytest

import feedline as fl
from tests.contract.checks import check_contract
from tests.ops.decoding.recordings import in_folder, rows

VOLUME = np.arange(24, dtype=np.int16).reshape(2, 3, 4)


def saved(array, save=np.save):
    save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    "array", [VOLUME, np.asfortranarray(VOLUME), VOLUME.astype(">f8"), np.float32(3), VOLUME[:0]]
)
def test_values_and_types_stay(array):
    (batch,) = check_contract(lambda: rows(*[saved(array)] * 3).decode_numpy("data").batch(3))
    assert np.array_equal(batch["data"], [array] * 3)
    assert batch["data"].dtype == array.dtype.newbyteorder("=")


def test_volumes_of_different_depths_can_be_padded():
    volumes = rows(saved(VOLUME), saved(VOLUME[:1])).decode_numpy("data")
    assert volumes.element_spec["data"] == fl.Spec((None, 3, 4), "int16")
    assert volumes.padded_batch(2).peek()["data"].shape == (2, 2, 3, 4)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (saved(VOLUME)[:-1], "is cut short"),
        (saved(VOLUME)[:30], "is cut short"),
        (saved(VOLUME).replace(b"(2, 3, 4), }" + b" " * 12, b"(9999999999999, 3, 4), }"), "is cut"),
        (saved(np.array([{}])), "holds pickled objects"),
        (saved(VOLUME, np.savez), "is no .npy file(.|\n)*For an .npz"),
        (saved(VOLUME) * 2, "holds several arrays"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_named_or_counted(tmp_path, content, words):
    files = in_folder(tmp_path, bad=content, good=saved(VOLUME))
    with pytest.raises(fl.DataError, match=f"/bad {words}"):
        list(files.decode_numpy("data"))
    kept = files.decode_numpy("data", on_error="skip")
    assert kept.element_spec["data"] == fl.Spec((2, 3, 4), "int16")
    with pytest.warns(fl.FeedlineWarning):
        assert (len(list(kept)), kept.skipped) == (1, 1)
