"""Files that other people's programs wrote."""

from collections import Counter

import numpy as np
import pytest

import feedline as fl
from tests.contract.checks import plain

DTYPES = {"bytes": object, "float": np.float32, "int64": np.int64, None: np.float32}


def files_in(path):
    """The taxi trips are only 3 of 12 shards, which must therefore be listed."""
    return sorted(path.iterdir()) if path.is_dir() else path


def flat(value):
    if isinstance(value, fl.Ragged):
        return flat(value.values)
    return np.array([value], object) if isinstance(value, bytes) else np.ravel(value)


def check_feature(rows, column, name, answer):
    values = flat(column)
    assert values.dtype == DTYPES[answer["type"]], name
    assert len(values) == answer["values"], name
    total = sum(map(len, values)) if values.dtype == object else sum(values.tolist())
    assert total == (pytest.approx(answer["sum"]) if answer["type"] == "float" else answer["sum"])
    sizes = [len(flat(row[name])) for row in rows]
    assert max(sizes) == answer["max_len"], name
    assert sizes.count(0) == len(rows) - answer["present"] + answer["empty"], name
    if "steps" in answer:
        assert sum(len(row[name]) for row in rows) == answer["steps"]
    else:
        varies = min(sizes) != max(sizes) or min(sizes) == 0
        assert isinstance(column, fl.Ragged) == varies, name


@pytest.mark.parametrize("streaming", [False, True])
def test_every_file_gives_its_answer(real_data, expected, kernels, streaming):
    kinds = Counter()
    for name, answer in expected.items():
        if not name.startswith("tfrecord/"):
            continue
        kinds[answer["kind"]] += 1
        path = real_data / name
        payloads = list(fl.read_tfrecord(path, parse=False, streaming=streaming))
        assert len(payloads) == answer["records"]
        assert sum(map(len, payloads)) == answer["payload_bytes"]
        if not payloads:
            assert list(fl.read_tfrecord(path, streaming=streaming).batch(2)) == []
        elif answer["kind"] == "raw":
            with pytest.raises(fl.DataError, match=f"(?s){path.name}.*parse=False"):
                fl.read_tfrecord(path, streaming=streaming)
        else:
            dataset = fl.read_tfrecord(path, streaming=streaming)
            rows, columns = list(dataset), dataset.to_numpy()
            features = answer["features"] | answer.get("feature_lists", {})
            assert columns.keys() == features.keys()
            for key, feature in features.items():
                check_feature(rows, columns[key], key, feature)
    assert kinds.keys() == {"example", "sequence_example", "raw"}


def test_raw_tensors_take_their_dtype_and_shape(real_data):
    path = real_data / "tfrecord" / "deepconsensus_eval.tfrecord.gz"
    stored = fl.read_tfrecord(path).to_numpy()
    shape = stored["subreads/shape"][0]
    schema = {"x": fl.Feature(shape, "float32", raw=True, name="subreads/encoded")}
    tensors = fl.read_tfrecord(path, schema=schema).to_numpy()["x"]
    assert tensors.shape == (65, *shape)
    assert tensors.tobytes() == b"".join(stored["subreads/encoded"])


def test_a_default_fills_features_that_have_no_kind(real_data):
    shards = files_in(real_data / "tfrecord" / "tfx_taxi")
    ragged = fl.read_tfrecord(shards).to_numpy()["company"]
    filled = fl.read_tfrecord(shards, schema={"company": fl.Feature((), str, default="?")})
    assert filled.to_numpy()["company"].tolist() == [
        row[0].decode() if len(row) else "?" for row in ragged
    ]


@pytest.mark.parametrize("name", ["tfx_taxi", "torchdata_sequence_example.tfrecord"])
def test_what_was_read_can_be_written_and_read_again(real_data, tmp_path, name):
    original = fl.read_tfrecord(files_in(real_data / "tfrecord" / name))
    paths = fl.write_tfrecord(original, tmp_path / "copy.tfrecord.gz", num_shards=3)
    copy = fl.read_tfrecord(paths, schema=original.element_spec)
    assert plain(copy.to_numpy()) == plain(original.to_numpy())


def test_taxi_trips_become_float_batches(real_data):
    shards = files_in(real_data / "tfrecord" / "tfx_taxi")
    inferred = fl.read_tfrecord(shards)
    with pytest.raises(fl.PlanError, match=r"(?s)'company' is bytes.*fl.Feature\(\(\), str"):
        inferred.as_supervised("tips")
    number, text = fl.Feature((), "float64", default=np.nan), fl.Feature((), str, default="")
    schema = {k: text if v.dtype == object else number for k, v in inferred.element_spec.items()}
    train, validation = fl.read_tfrecord(shards, schema=schema).split(validation=0.2)
    encoder = fl.Encoder.fit(train, target="tips", drop=["pickup_census_tract"])
    x, y = validation.encode(encoder).as_supervised("tips").to_numpy()
    assert x.dtype == y.dtype == np.float32
    assert len(x) == 255
    assert np.isfinite(x).all()
