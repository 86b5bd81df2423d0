"""Keras's tests. A process has one backend, so test_keras.py runs this file once for each."""

import json
import os
import subprocess
import sys
from itertools import islice, pairwise

import fsspec
import keras
import numpy as np
import pytest

import feedline as fl
from feedline._adapters.keras import feed
from tests.adapters import training

BACKEND = keras.backend.backend()


class Recorder(keras.Model):
    """Writes the first column of what it trains on into its own weights, on the device."""

    def __init__(self, execution=1):
        super().__init__()
        self.scale = self.add_weight(shape=(), initializer="ones")
        self.log = self.add_weight(shape=(400,), initializer="zeros", trainable=False)
        self.count = self.add_weight(shape=(), dtype="int32", initializer="zeros", trainable=False)
        self.compile(
            "sgd", "mse", metrics=["mae"], steps_per_execution=execution, jit_compile=False
        )

    def call(self, x, training=False):
        ops = keras.ops
        first = ops.cast((x["a"] if isinstance(x, dict) else x)[:, 0], "float32")
        if training:
            places = self.count + ops.cumsum(ops.ones_like(first, "int32")) - 1
            self.log.assign(ops.scatter_update(self.log, places[:, None], first))
            self.count.assign(self.count + ops.sum(ops.ones_like(first, "int32")))
        return first[:, None] + 0 * self.scale

    def seen(self):
        log, count = map(keras.ops.convert_to_numpy, (self.log, self.count))
        return log[:count].astype(int).tolist()


def fit(data, *, model=None, callbacks=(), **options):
    """The rows of each Keras epoch."""
    model = model or Recorder()
    ends = [len(model.seen())]
    mark = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(len(model.seen())))
    model.fit(data, verbose=0, callbacks=[mark, *callbacks], **options)
    return [model.seen()[start:stop] for start, stop in pairwise(ends)]


def rows(count=10):
    x = np.arange(count, dtype="f4")[:, None]
    return fl.from_arrays(x, x)


def shuffled(size=3):
    return rows().shuffle(seed=0).batch(size)


def epochs(ds, numbers):
    return [ds.set_epoch(n) or ds.to_numpy()[0][:, 0].astype(int).tolist() for n in numbers]


def flat(lists):
    return [row for rows in lists for row in rows]


@pytest.mark.parametrize("size", [3, 5, 10])
def test_each_epoch_is_feedlines_also_with_validation_and_in_a_second_fit(size):
    train, model = shuffled(size), Recorder()
    data, validation = train.to_keras(), rows(4).batch(size).to_keras()
    assert len(data) == len(train)
    first = fit(data, model=model, epochs=3, validation_data=validation)
    assert model.history.params["steps"] == len(train)
    assert model.history.history["val_loss"] == [0, 0, 0]
    assert first + fit(data, model=model, epochs=2) == epochs(shuffled(size), range(5))
    assert train.epoch == 5


@pytest.mark.parametrize("size", [3, 5])
def test_several_steps_in_one_execution(size):
    found = fit(shuffled(size).to_keras(), model=Recorder(execution=2), epochs=2)
    assert found == epochs(shuffled(size), range(2))


def test_predict_keeps_the_order_and_evaluate_weighs_a_short_batch():
    model, x = Recorder(), np.arange(10, dtype="f4")[:, None]
    for ds in (fl.from_arrays(x), fl.from_arrays({"a": x, "b": x}), rows().filter(lambda *_: True)):
        data = ds.batch(4).to_keras()
        for _ in range(2):
            np.testing.assert_array_equal(model.predict(data, verbose=0), x)
    loss, _ = model.evaluate(fl.from_arrays(x, 0 * x).batch(4).to_keras(), verbose=0)
    assert loss == pytest.approx(np.mean(x**2))


def test_dict_inputs_and_sample_weights():
    x, weights = np.arange(10, dtype="f4")[:, None], np.arange(10, dtype="f4") % 2
    data = fl.from_arrays({"a": x, "b": x}, 0 * x, weights).batch(5).to_keras()
    model = Recorder()
    assert fit(data, model=model) == [list(range(10))]
    assert model.history.history["loss"][0] == pytest.approx(np.mean(x[:, 0] ** 2 * weights))


def test_class_weights_reach_the_loss():
    x, labels = np.ones((10, 1), "f4"), np.arange(10) % 2
    model = Recorder()
    fit(fl.from_arrays(x, labels).batch(5).to_keras(), model=model, class_weight={0: 3.0})
    assert model.history.history["loss"] == [pytest.approx(1.5)]


@pytest.mark.skipif(BACKEND != "jax", reason="only JAX narrows numbers")
def test_a_number_too_large_for_jax_fails_at_its_own_batch():
    x = np.arange(400)[:, None]
    x[301], model = 2**40, Recorder()
    with pytest.raises(fl.DataError, match="does not fit JAX's int32"):
        fit(fl.from_arrays(x, x).batch(10).to_keras(), model=model)
    assert model.seen() == list(range(300))


def test_an_endless_dataset_with_steps_per_epoch():
    found = fit(rows().shuffle(seed=0).repeat().batch(4).to_keras(), steps_per_epoch=3, epochs=3)
    assert list(map(len, found)) == [12] * 3
    assert flat(found) == flat(epochs(shuffled(), range(4)))[:36]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("steps", [1, 3, 7])
def test_steps_per_epoch_run_on_across_epochs_and_fits(streams, steps):
    ds = shuffled(2).filter(lambda *_: True) if streams else shuffled(2)
    data, model = ds.to_keras(steps_per_epoch=steps), Recorder()
    found = fit(data, model=model, epochs=2) + fit(data, model=model, epochs=2)
    assert list(map(len, found)) == [2 * steps] * 4
    assert flat(found) == flat(epochs(shuffled(), range(6)))[: 8 * steps]


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_kerass_own_steps_per_epoch_loses_no_row_of_a_finite_dataset():
    found = fit(shuffled().to_keras(), steps_per_epoch=3, epochs=4)
    assert flat(found) == flat(epochs(shuffled(), range(2)))


def test_a_stream_of_unknown_length():
    def stream():
        return rows().filter(lambda x, _: x[0] % 3 > 0).shuffle(4, seed=0).batch(4)

    model = Recorder()
    assert fit(stream().to_keras(), model=model, epochs=3) == epochs(stream(), range(3))
    assert model.history.params["steps"] == 2


def test_a_stream_whose_length_varies_loses_nothing_and_says_so():
    def stream():
        ds = rows().random_map(lambda x, _, rng: (x, rng.random(1, "f4")), seed=0)
        return ds.filter(lambda _, draw: draw[0] < 0.5).batch(1)

    with pytest.warns(fl.FeedlineWarning, match="no batch is lost or repeated"):
        found = flat(fit(stream().to_keras(), epochs=5))
    assert found == flat(epochs(stream(), range(12)))[: len(found)]


def test_an_endless_generator_is_not_counted_for_ever(monkeypatch):
    def pairs():
        for number in range(10**9):
            yield np.float32([number]), np.float32([0])

    monkeypatch.setattr(feed, "GENERATOR_SECONDS", 0.1)
    with pytest.warns(fl.FeedlineWarning, match="takes the generator to be endless"):
        data = fl.from_generator(pairs).batch(2).to_keras()
    assert flat(fit(data, steps_per_epoch=2, epochs=2)) == list(range(8))


def test_padded_widths_may_vary():
    tokens = [np.full(width, row, "f4") for row, width in enumerate([5, 5, 5, 5, 7, 2])]
    ds = fl.zip(fl.from_sequence(tokens), fl.from_arrays(np.zeros((6, 1), "f4"))).padded_batch(2)
    assert fit(ds.to_keras(), epochs=2) == [list(range(6))] * 2


def test_a_loaded_state_gives_the_rest_of_its_epoch():
    saved, ds = shuffled(), shuffled()
    saved.set_epoch(2)
    list(islice(saved, 3))
    ds.load_state_dict(saved.state_dict())
    second, third = epochs(shuffled(), [2, 3])
    assert fit(ds.to_keras(), epochs=2) == [second[9:], third]


def test_looking_at_a_batch_moves_nothing():
    ds = shuffled()
    data = ds.to_keras()
    x, _ = next(iter(data)) if BACKEND == "tensorflow" else data[0]
    np.testing.assert_array_equal(x, shuffled().peek()[0])
    if BACKEND != "tensorflow":
        assert fit(data) == epochs(shuffled(), [0])


def test_the_callback_follows_initial_epoch():
    data = shuffled().to_keras()
    found = fit(data, callbacks=[data.callback()], initial_epoch=4, epochs=6)
    assert found == epochs(shuffled(), [4, 5])


@pytest.mark.parametrize("kind", ["endless", "steps", "stream"])
def test_the_callback_follows_initial_epoch_in_steps(kind):
    ds = shuffled(2).filter(lambda *_: True) if kind == "stream" else shuffled(2)
    data = ds.repeat().to_keras() if kind == "endless" else ds.to_keras(steps_per_epoch=3)
    options = {"steps_per_epoch": 3} if kind == "endless" else {}
    found = fit(data, callbacks=[data.callback()], initial_epoch=2, epochs=4, **options)
    assert flat(found) == flat(epochs(shuffled(), range(3)))[12:24]


def test_a_killed_fit_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    def run(kill_at):
        command = [sys.executable, "-m", training.__name__, "keras", tmp_path, str(kill_at)]
        return subprocess.run(command, capture_output=True, text=True, timeout=200)

    assert run(kill_at=11).returncode == -9
    resumed = run(kill_at=0)
    assert json.loads(resumed.stdout) == [training.keras_loop(tmp_path / "whole", 0)[0], 21 - 10]
    assert list(tmp_path.glob("**/feedline-*")) == []


class Interrupt(keras.callbacks.Callback):
    def __init__(self, after):
        super().__init__()
        self.left = after

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        if not self.left:
            raise KeyboardInterrupt


@pytest.mark.parametrize("after", [4, 5])
@pytest.mark.parametrize("kind", ["epochs", "stream", "steps", "endless"])
def test_an_interrupted_fit_resumes_at_its_step(tmp_path, kind, after):
    def run(folder, *callbacks):
        ds = rows(8).filter(lambda *_: True) if kind == "stream" else rows(8)
        ds = ds.shuffle(4, seed=0).batch(2)
        data = (ds.repeat() if kind == "endless" else ds).to_keras(
            steps_per_epoch=3 if kind == "steps" else None
        )
        model, steps = Recorder(), 3 if kind == "endless" else None
        saver = data.callback(tmp_path / folder, save_freq=1)
        model.fit(data, epochs=3, steps_per_epoch=steps, verbose=0, callbacks=[saver, *callbacks])
        return model.seen()

    with pytest.raises(KeyboardInterrupt):
        run("broken", Interrupt(after))
    assert (tmp_path / "broken/feedline-position.json").exists()
    assert run("broken") == run("whole")


def test_a_checkpoint_of_other_data_is_refused(tmp_path):
    data, other = shuffled().to_keras(), shuffled(5).to_keras()
    (tmp_path / "notes.txt").write_text("not ours")
    fit(data, callbacks=[data.callback(tmp_path, delete_checkpoint=False)])
    with pytest.raises(fl.StateError, match="batch_size was 3"):
        fit(other, callbacks=[other.callback(tmp_path)])
    fit(data, callbacks=[data.callback(tmp_path)], epochs=2)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("ds", "message"),
    [
        (fl.range(5), "needs batches"),
        (rows().batch(20, drop_remainder=True), "is empty: batch"),
        (rows().filter(lambda *_: False).batch(2), "is empty: filter.* lets nothing through"),
        (fl.from_arrays([1], [1], [1], [1]).batch(1), "not 4 fields"),
        (fl.from_arrays({"day": np.zeros(2, "M8[D]")}).batch(1), "field 'day'.*datetime64"),
    ],
)
def test_what_keras_cannot_take_is_named_at_once(ds, message):
    with pytest.raises(fl.FeedlineError, match=message):
        ds.to_keras()


def test_ids_in_third_place_are_not_taken_for_weights_in_silence():
    with pytest.warns(fl.FeedlineWarning, match="third field as sample weights"):
        fl.from_arrays([1.0], [1.0], [7]).batch(1).to_keras()


def batches_left(state):
    ds = shuffled(2)
    ds.load_state_dict(state)
    return ds.epoch, len(list(ds))


def states_during_fit(ds, data, *callbacks, **options):
    states = []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: states.append(ds.state_dict())
    )
    fit(data, callbacks=[note, *callbacks], **options)
    return list(map(batches_left, states))


LEFT_AFTER_EACH_STEP = [(0, 4), (0, 3), (0, 2), (0, 1), (1, 5), (1, 4), (1, 3), (1, 2), (1, 1)]


def test_the_datasets_state_is_what_fit_has_trained_on():
    ds = shuffled(2)
    assert states_during_fit(ds, ds.to_keras(), epochs=2) == [*LEFT_AFTER_EACH_STEP, (2, 5)]
    with pytest.raises(KeyboardInterrupt):
        fit(ds.to_keras(), callbacks=[Interrupt(2)])
    assert batches_left(ds.state_dict()) == (2, 3)
    ds.set_epoch(7)
    assert batches_left(ds.state_dict()) == (7, 5)


def test_the_state_after_a_fit_on_endless_data():
    ds = shuffled(2).repeat()
    fit(ds.to_keras(), steps_per_epoch=3, epochs=2)
    assert ds.state_dict()["position"] == 6


def test_where_keras_fetches_further_ahead_the_callback_gives_the_state():
    ds, weighted = shuffled(2), {"class_weight": {0: 2.0}}
    if BACKEND == "tensorflow":
        with pytest.raises(fl.StateError, match=r"callbacks=\[data.callback\(\)\]"):
            states_during_fit(ds, ds.to_keras(), **weighted)
    ds = shuffled(2)
    data = ds.to_keras()
    assert states_during_fit(ds, data, data.callback(), **weighted) == LEFT_AFTER_EACH_STEP[:5]
    fit(data, **weighted)
    assert batches_left(ds.state_dict()) == (2, 5)


def test_evaluation_of_a_stream_whose_length_varies_has_each_row_once():
    def stream():
        drawn = rows(20).random_map(lambda x, _, rng: (x, rng.random(1, "f4")), seed=0)
        return drawn.filter(lambda _, draw: draw[0] < 0.5).batch(1)

    counted, *later = epochs(stream(), range(3))
    assert any(len(epoch) != len(counted) for epoch in later)
    data, model = stream().to_keras(), Recorder()
    for _ in range(3):
        assert model.predict(data, verbose=0)[:, 0].tolist() == counted


@pytest.mark.skipif(BACKEND == "tensorflow", reason="the result is no PyDataset there")
@pytest.mark.parametrize("steps", [None, 3])
@pytest.mark.parametrize("streams", [False, True])
def test_a_pydataset_that_hands_its_calls_on(streams, steps):
    calls = []
    ds = shuffled(2).filter(lambda *_: not calls.append(1)) if streams else shuffled(2)
    data = ds.to_keras(steps_per_epoch=steps)

    class Doubled(keras.utils.PyDataset):
        def __len__(self):
            return len(data)

        def __getitem__(self, index):
            return tuple(2 * field for field in data[index])

        def on_epoch_end(self):
            data.on_epoch_end()

    assert data[-1][0].shape == (2, 1)
    calls.clear()
    found = flat(fit(Doubled(), epochs=3, shuffle=False))
    assert found == [2 * row for row in flat(epochs(shuffled(), range(3)))][: 6 * len(data)]
    assert len(calls) <= 3 * (len(data) + 3)


def test_numbers_of_every_dtype_reach_the_model():
    import ml_dtypes

    dtypes = ["?", "u1", "u2", "u4", "u8", ">i4", "f2", ">f8", ml_dtypes.bfloat16]
    for dtype in dtypes:
        x = np.array([[0], [1], [200]]).astype(dtype)
        found = Recorder().predict(fl.from_arrays(x).batch(3).to_keras(), verbose=0)
        assert found.tolist() == x.astype("f4").tolist(), dtype


def checkpointed(folder, ds=None, *callbacks, model=None, epochs=2, keep=True):
    data, model = (ds or shuffled(2)).to_keras(), model or Recorder()
    saver = data.callback(folder, save_freq=1, delete_checkpoint=not keep)
    model.fit(data, epochs=epochs, verbose=0, callbacks=[saver, *callbacks])
    return model


def test_a_checkpoint_at_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        checkpointed("memory://runs/first", None, Interrupt(7))
    assert len(fsspec.filesystem("memory").find("/runs")) == 4
    model = checkpointed("memory://runs/first", keep=False)
    assert (model.seen(), model.history.epoch) == (flat(epochs(shuffled(), range(2))), [1])
    assert fsspec.filesystem("memory").find("/runs") == os.listdir() == []
    with pytest.raises(fl.PlanError, match="cannot use nowhere://") as caught:
        shuffled().to_keras().callback("nowhere://ann:hunter22@host/run")
    assert "hunter22" not in str(caught.value)


def test_a_checkpoint_with_a_missing_or_cut_file_is_refused(tmp_path):
    checkpointed(tmp_path, epochs=1)
    files = list(tmp_path.glob("*/*"))
    assert len(files) == 3
    for file in files:
        content = file.read_bytes()
        for damage in (lambda file: file.write_bytes(file.read_bytes()[:9]), os.remove):
            damage(file)
            with pytest.raises(fl.StateError, match="cannot be read"):
                checkpointed(tmp_path)
        file.write_bytes(content)
    model = checkpointed(tmp_path)
    assert model.history.epoch == [1]
    assert fit(shuffled().to_keras(), model=model, epochs=2) == epochs(shuffled(), range(2))


def test_a_rank_with_a_folder_of_its_own_keeps_its_checkpoint_there(tmp_path):
    def share(rank):
        return shuffled(2).distribute(rank=rank, world_size=2)

    checkpointed(tmp_path, share(0), epochs=1)  # As if copied from the first machine.
    checkpointed(tmp_path, share(1), epochs=2)
    assert len(list(tmp_path.glob("feedline-model-*"))) == 1
    assert checkpointed(tmp_path, share(1), epochs=3).history.epoch == [2]


@pytest.mark.skipif(BACKEND == "tensorflow", reason="tf.data needs no such hook")
def test_a_keras_that_does_not_announce_epochs_is_refused(monkeypatch):
    monkeypatch.delattr(keras.utils.PyDataset, "on_epoch_begin")
    with pytest.raises(fl.PlanError, match="needs Keras 3.5 or later"):
        shuffled().to_keras()


@pytest.mark.skipif(BACKEND != "tensorflow", reason="tf.distribute is TensorFlow's")
def test_tensorflows_workers_share_out_the_batches_themselves(monkeypatch):
    config = {"cluster": {"worker": ["a", "b"]}, "task": {"type": "worker", "index": 1}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    with pytest.raises(fl.PlanError, match=r"Leave out distribute\(\)"):
        shuffled(2).distribute().to_keras()
    with pytest.raises(fl.PlanError, match=r"shuffle\(seed=0\)"):
        rows().shuffle().batch(2).to_keras()
    assert len(shuffled(2).to_keras()) == 5


def test_text_is_tensorflows_alone():
    ds = fl.from_arrays({"name": ["a", "b"]}).batch(2)
    if BACKEND == "tensorflow":
        assert next(iter(ds.to_keras()))["name"].numpy().tolist() == [b"a", b"b"]
    else:
        with pytest.raises(fl.DataError, match="field 'name': it is text.*select"):
            ds.to_keras()
