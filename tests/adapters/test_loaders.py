"""`to_torch`, `to_jax` and `to_tf`."""

import os
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from feedline._core.structure import map_leaves
from tests.contract.checks import values

pytestmark = pytest.mark.slow
ADAPTERS = ["to_torch", "to_jax", "to_tf"]
X = np.arange(300, dtype=np.float32).reshape(100, 3)


def as_values(batch):
    return values(
        map_leaves(lambda leaf: np.asarray(leaf.cpu() if hasattr(leaf, "cpu") else leaf), batch)
    )


def pipeline(streams=False):
    ds = fl.from_arrays({"x": X, "flag": X[:, 0] > 50}, np.arange(100))
    return (ds.filter(lambda _, y: y % 7) if streams else ds).shuffle(30, seed=0).batch(16)


def two_epochs(data):
    return [[as_values(batch) for batch in data] for _ in range(2)]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_two_epochs_give_the_sequence_of_plain_iteration(adapter, streams):
    assert two_epochs(getattr(pipeline(streams), adapter)()) == two_epochs(pipeline(streams))


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_the_state_counts_what_the_loop_received(adapter, streams):
    first, second = two_epochs(pipeline(streams))
    for count in range(1, len(first) + 1):
        saved, ds = pipeline(streams), pipeline(streams)
        batches = iter(getattr(saved, adapter)())
        assert len(list(islice(batches, count))) == count
        if adapter == "to_tf" and count == len(first) and not streams:
            continue  # TensorFlow never asks past a known end, so that epoch is over here.
        ds.load_state_dict(saved.state_dict())
        assert two_epochs(getattr(ds, adapter)()) == [first[count:], second]


@pytest.mark.parametrize("adapter", ["to_torch", "to_jax"])
def test_a_loader_has_the_datasets_length_and_position(adapter):
    ds = pipeline()
    loader = getattr(ds, adapter)()
    loader.set_epoch(1)
    assert (len(loader), loader.epoch) == (7, 1)
    assert list(map(as_values, loader)) == two_epochs(pipeline())[1]
    assert loader.state_dict() == ds.state_dict()
    assert (ds.state_dict()["epoch"], ds.state_dict()["position"]) == (2, 0)


@pytest.mark.parametrize("adapter", ["to_torch", "to_jax"])
def test_an_error_comes_in_order_and_is_not_counted(adapter):
    ds, seen = fl.range(9).map(lambda x: 1 // (int(x) - 5)).batch(2), []
    with pytest.raises(ZeroDivisionError):
        seen.extend(getattr(ds, adapter)())
    assert len(seen) == ds.state_dict()["position"] == 2


@pytest.mark.parametrize("adapter", [*ADAPTERS, "to_keras"])
def test_an_empty_dataset_is_refused_with_its_cause(adapter):
    ds = fl.range(1000).shuffle().repeat(3).batch(50).skip(200).take(800)
    with pytest.raises(fl.PlanError) as caught:
        getattr(ds, adapter)()
    assert "skips batches, and there are only 60.\n  200 is 20% of the 1,000 rows" in str(
        caught.value
    )


@pytest.mark.parametrize("adapter", ["to_torch", "to_jax"])
def test_a_stream_that_turns_out_empty_is_refused(adapter):
    with pytest.raises(fl.PlanError, match="lets nothing through"):
        list(getattr(fl.range(5).filter(lambda _: False), adapter)())


@pytest.mark.parametrize(
    ("adapter", "module"),
    [("to_torch", "torch"), ("to_jax", "jax"), ("to_tf", "tensorflow"), ("to_keras", "keras")],
)
def test_a_missing_framework_is_named(adapter, module):
    code = f"import sys, feedline; sys.modules[{module!r}] = None; feedline.range(3).{adapter}()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f"Run: pip install {module}" in done.stderr


MIXED = {"text": ["a", None], "tokens": fl.Ragged([1, 2, 3], [0, 1, 3]), "gap": [np.nan, 1.0]}


def test_torch_gets_lists_of_text_and_jagged_tensors():
    batch = next(iter(fl.from_arrays(MIXED).batch(2).to_torch()))
    assert batch["text"] == ["a", None]
    assert [row.tolist() for row in batch["tokens"].unbind()] == [[1], [2, 3]]
    assert batch["gap"].isnan().tolist() == [True, False]


def test_tensorflow_gets_strings_and_ragged_tensors():
    import tensorflow as tf

    data = fl.from_arrays({**MIXED, "text": ["a", "é"]}).batch(2).to_tf()
    (batch,) = data
    assert batch["text"].numpy().tolist() == [b"a", "é".encode()]
    assert batch["tokens"].to_list() == [[1], [2, 3]]
    assert data.element_spec["gap"] == tf.TensorSpec([None], tf.float64)
    with pytest.raises(tf.errors.OpError, match="field 'text': TensorFlow has no form for missing"):
        list(fl.from_arrays(MIXED).batch(2).to_tf())


@pytest.mark.parametrize(
    ("adapter", "column", "message"),
    [
        ("to_jax", MIXED["text"], "it is text"),
        ("to_jax", MIXED["tokens"], "use padded_batch"),
        ("to_jax", [1, 2**31], "holds 2147483648, which does not fit JAX's int32"),
        ("to_jax", np.uint64([1, 2**32]), "does not fit JAX's uint32"),
        ("to_jax", [1, 1e300], "does not fit JAX's float32"),
        ("to_jax", [1, 1e300j], "does not fit JAX's complex64"),
        ("to_torch", np.zeros(2, "M8[s]"), "datetime64"),
        ("to_tf", np.zeros(2, "M8[s]"), "datetime64"),
    ],
)
def test_what_a_framework_cannot_hold_is_named(adapter, column, message):
    with pytest.raises(fl.FeedlineError, match=f"field 'odd'.*{message}"):
        list(getattr(fl.from_arrays({"fine": [1, 2], "odd": column}).batch(2), adapter)())


NUMBERS = [*"?bBhHiIlLqQefdFD", ">u2", ">i8", ">f4", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


def extremes(dtype):
    import ml_dtypes

    dtype = np.dtype(dtype)
    limits = np.iinfo if dtype.kind in "iu" else ml_dtypes.finfo
    ends = [] if dtype.kind == "b" else [limits(dtype.type).min, limits(dtype.type).max]
    return np.array([0, 1, *ends], dtype)


def bits(value):
    """The name of a tensor's dtype, and its bytes."""
    if type(value).__module__ == "torch":
        import torch

        content = value.reshape(-1).view(torch.uint8).tolist()
        return str(value.dtype).removeprefix("torch."), bytes(content)
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    return array.dtype.name, array.astype(array.dtype.newbyteorder("=")).tobytes()


@pytest.mark.parametrize("adapter", [*ADAPTERS, "resident"])
def test_every_dtype_arrives_exactly_in_batches_and_as_single_numbers(adapter):
    import jax

    def given(ds):
        return list(ds.to_torch(resident=True) if adapter == "resident" else getattr(ds, adapter)())

    columns = {name: np.resize(extremes(name), 4) for name in NUMBERS}
    if adapter == "to_tf":
        for name in NUMBERS[-2:]:
            with pytest.raises(fl.PlanError, match=f"tf.data has no {name}; use astype"):
                fl.from_arrays(columns.pop(name)).to_tf()
    with jax.enable_x64():
        (batch,), rows = given(fl.from_arrays(columns).batch(4)), given(fl.from_arrays(columns))
    for name, column in columns.items():
        assert bits(batch[name]) == bits(column), name
        assert (bits(rows[3][name]), rows[3][name].shape) == (bits(column[3]), ()), name


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_dtype_that_a_framework_lacks_is_named_with_a_cure(adapter):
    ds = fl.from_arrays({"long": np.longdouble([1.5])}).batch(1)
    if np.dtype("g").itemsize == 8:
        pytest.skip("a long double is a double here")
    with pytest.raises(fl.FeedlineError, match="field 'long'.*has no float.*in a map"):
        list(getattr(ds, adapter)())
    (batch,) = getattr(ds.map(lambda row: row["long"].astype("float32")), adapter)()
    assert as_values(batch) == as_values(np.float32([1.5]))


@pytest.mark.parametrize("resident", [False, True])
def test_doubles_for_an_mps_device_are_named(resident):
    with pytest.raises(fl.DataError, match="field 'price'.*MPS device has no float64.*'float32'"):
        list(fl.from_arrays({"price": [1.5]}).batch(1).to_torch("mps", resident=resident))


def test_resident_rows_are_those_of_a_loaded_seed():
    def train():
        return fl.from_arrays(X).split(test=0.5, seed=None).train.shuffle(seed=0).batch(8)

    saved, loader = train(), train().to_torch(resident=True)
    list(loader)
    loader.load_state_dict(saved.state_dict())
    assert two_epochs(loader) == two_epochs(saved)


def test_a_sharding_takes_fields_with_fewer_axes():
    import jax

    mesh = jax.sharding.Mesh(jax.devices()[:1], ("rows",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows", None))
    ds = fl.from_arrays(X).batch(50).map(lambda x: (x, x[:, 0], x[0, 0]))
    assert two_epochs(ds.to_jax(sharding)) == two_epochs(ds)


@pytest.mark.parametrize("adapter", ["to_tf", "to_keras"])
@pytest.mark.parametrize("step", ["nothing", "distribute", "shard"])
def test_tensorflows_workers_get_every_row_once(adapter, step):
    import keras
    from tensorflow.python.distribute import input_lib, input_ops

    if adapter == "to_keras" and keras.backend.backend() != "tensorflow":
        pytest.skip("needs Keras on TensorFlow")

    def rows_of(worker):
        """What `experimental_distribute_dataset` does on each of two workers."""
        ds = fl.range(24).shuffle(seed=0)
        ds = (ds.shard(2, worker) if step == "shard" else ds).batch(4)
        ds = ds.distribute(rank=worker, world_size=2) if step == "distribute" else ds
        data = getattr(ds, adapter)()
        data = input_lib.DistributedDataset._make_rebatch_fn(None, data, 2, 2)(data, worker)
        return [int(row) for b in input_ops.auto_shard_dataset(data, 2, worker, 2) for row in b]

    assert sorted(rows_of(0) + rows_of(1)) == list(range(24))


def test_jax_keeps_64_bits_when_it_may():
    import jax

    with jax.enable_x64():
        assert next(iter(fl.from_arrays([2**40]).batch(1).to_jax())).tolist() == [2**40]


def test_jax_devices_and_shardings():
    code = """
import jax, numpy as np, feedline as fl
from jax.sharding import Mesh, NamedSharding, PartitionSpec
ds = fl.range(10).batch(4)
print(next(iter(ds.to_jax(jax.devices()[1]))).device.id)
for batch in ds.to_jax(NamedSharding(Mesh(np.array(jax.devices()), "d"), PartitionSpec("d"))):
    print([shard.data.tolist() for shard in batch.addressable_shards])
"""
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["1", "[[0], [1], [2], [3]]", "[[4], [5], [6], [7]]"]
    assert "drop_remainder=True" in done.stderr


def test_tensorflow_knows_the_cardinality():
    datasets = (pipeline(), pipeline().repeat(), pipeline(streams=True))
    assert [int(ds.to_tf().cardinality()) for ds in datasets] == [7, -1, -2]


def test_a_size_that_was_only_observed_gets_an_error_that_names_spec():
    import tensorflow as tf

    with pytest.raises(tf.errors.OpError, match="spec="):
        list(fl.range(40).map(lambda n: np.zeros(1 + (n == 20))).to_tf())


def test_torch_makes_no_copy_on_a_cpu():
    batches = iter(fl.from_arrays(X).batch(10).to_torch())
    _, second, third = islice(batches, 3)
    assert third.data_ptr() - second.data_ptr() == second.nbytes
    assert not second.untyped_storage().resizable()


def test_a_dataloader_with_workers_does_not_duplicate_rows_in_silence():
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    ds = fl.range(10)

    class Wrapped(IterableDataset):
        def __init__(self, shards):
            self.shards = shards

        def __iter__(self):
            return iter(ds.shard(2, get_worker_info().id) if self.shards else ds.batch(1))

    def rows(data, workers):
        return sorted(map(int, DataLoader(data, batch_size=None, num_workers=workers)))

    assert rows(ds.to_torch(), 0) == rows(Wrapped(shards=True), 2) == list(range(10))
    for data in (ds.to_torch(), Wrapped(shards=False)):
        with pytest.raises(fl.PlanError, match="would give every row"):
            rows(data, 2)


def test_a_dataloader_does_not_batch_batches_in_silence():
    from torch.utils.data import DataLoader

    rows = fl.from_arrays(X)
    with pytest.warns(fl.FeedlineWarning, match="batching the batches of to_torch at test_loaders"):
        assert next(iter(DataLoader(rows.batch(10).to_torch()))).shape == (1, 10, 3)
    for right in (
        DataLoader(rows.batch(10).to_torch(), batch_size=None),
        DataLoader(rows.batch(10).to_torch(), collate_fn=lambda batches: batches[0]),
        DataLoader(rows.to_torch(), batch_size=10),
    ):
        assert next(iter(right)).shape == (10, 3)


@pytest.mark.parametrize(
    ("ds", "message"),
    [
        (fl.range(9).shuffle().map(abs).batch(2), r"unlike map\(abs\)"),
        (fl.range(9).map(abs).shuffle().batch(2), r"unlike map\(abs\)"),
        (fl.range(9).filter(bool).batch(2), r"unlike filter\(bool\)"),
        (fl.from_arrays(["a"]).batch(1), "only numbers of one shape"),
    ],
)
def test_what_cannot_be_resident_says_why(ds, message):
    with pytest.raises(fl.PlanError, match=message):
        ds.to_torch(resident=True)


def test_a_loader_has_what_training_scripts_read():
    def read(ds):
        loader = ds.to_torch()
        return len(loader.dataset), len(loader.sampler), loader.batch_size, loader.drop_last

    rows = fl.range(250).shuffle(seed=0)
    assert read(rows.batch(64)) == read(rows.padded_batch(64)) == (250, 250, 64, False)
    assert read(rows.take(99).batch(8, True).map(abs).prefetch()) == (99, 99, 8, True)
    assert read(rows.batch(10).distribute(rank=1, world_size=2)) == (250, 125, 5, False)
    assert read(rows) == (250, 250, None, False)
    loader = rows.batch(64).to_torch()
    state = loader.state_dict()
    assert sorted(loader.dataset) == list(range(250))
    assert loader.state_dict() == state


def test_a_loader_gives_no_rows_that_its_loop_would_not_see():
    from accelerate import skip_first_batches

    loader = fl.range(250).batch(64).take(2).to_torch()
    assert loader.batch_size == 64
    with pytest.raises(AttributeError, match=r"take\(2\).*\n.*before batch"):
        len(loader.dataset)
    with pytest.raises(AttributeError, match="register_for_checkpointing"):
        skip_first_batches(fl.range(9).batch(2).to_torch(), 1)


def test_a_loader_goes_on_with_another_batch_size_if_asked():
    saved, loader = fl.range(12).batch(4).to_torch(), fl.range(12).batch(2).to_torch()
    next(iter(saved))
    with pytest.raises(fl.StateError):
        loader.load_state_dict(saved.state_dict())
    loader.load_state_dict(saved.state_dict(), strict=False)
    assert next(iter(loader)).tolist() == [4, 5]
