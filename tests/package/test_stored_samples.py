"""What an earlier release stored still opens. Never rewrite the files in stored/."""

import json
import shutil

import numpy as np
import pytest

import feedline as fl
from feedline._core.stage import Stage, UnaryStage
from feedline.cli import main
from tests.package.stored_states import FILES, PIPELINES, READERS, STORED, rest_of, stored

pytestmark = pytest.mark.filterwarnings("ignore:.*on_error='skip':feedline.FeedlineWarning")


def resumed(name):
    dataset = PIPELINES[name]()
    dataset.load_state_dict(stored()[name]["state"])
    return rest_of(dataset)


@pytest.mark.parametrize("name", sorted({*PIPELINES, *stored()}))
def test_a_state_of_version_1_resumes(kernels, name):
    assert resumed(name) == stored()[name]["rest"] != []


def test_a_generator_s_state_with_a_digest_resumes():
    state = json.loads((STORED / "generator-digest-1.json").read_text())
    same, other = (fl.from_generator(lambda n=n: range(n, 10)).batch(3) for n in (0, 1))
    same.load_state_dict(state)
    assert [batch.tolist() for batch in same] == [[6, 7, 8], [9]]
    with pytest.raises(fl.StateError, match="check_replay"):
        list(other.load_state_dict(state) or other)


def test_every_reader_has_a_sample():
    readers = {getattr(fl, name) for name in fl.__all__ if name.startswith("read_")}
    assert readers == {
        *READERS.values(),
        fl.read_tokens,
        fl.read_image_folder,
        fl.read_files,
        fl.read_coco,
    }


def stages_under(base):
    for stage in base.__subclasses__():
        yield from (stage, *stages_under(stage))


def test_every_stage_with_a_state_of_its_own_has_a_sample(monkeypatch):
    # Adapters' stages need a framework or a cluster, and are tested with those.
    unseen = {
        stage
        for stage in stages_under(Stage)
        if "state" in vars(stage) and stage is not UnaryStage
        if stage.__module__.startswith("feedline.") and "._adapters." not in stage.__module__
    }

    def watched(stage, state):
        return lambda self: (unseen.discard(stage), state(self))[1]

    assert unseen
    for stage in unseen:
        monkeypatch.setattr(stage, "state", watched(stage, stage.state))
    for name in PIPELINES:
        resumed(name)
    assert not unseen, "Add a pipeline to stored_states.py, and run that module."


def test_a_tfrecord_file_is_written_as_it_was(kernels, tmp_path):
    fl.write_tfrecord(fl.from_arrays({"id": np.arange(60)}), tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (FILES / "tfrecord/0.tfrecord").read_bytes()


def outline(value):
    """Each key with its type. Sentences may be reworded."""
    if isinstance(value, dict):
        return {(key, *rest) for key, inner in value.items() for rest in outline(inner)}
    if isinstance(value, list):
        return {("list",), *(("list", *rest) for inner in value for rest in outline(inner))}
    return {(type(value).__name__,)}


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
def test_json_outputs_keep_their_keys(capsys):
    assert main(["inspect", "--json", str(FILES / "csv")]) == 0
    report = fl.check(fl.from_arrays([0.5, np.nan]).batch(2), raise_errors=False)
    now = {"inspect": json.loads(capsys.readouterr().out), "report": json.loads(report.to_json())}
    before = json.loads((STORED / "outputs-1.json").read_text("utf-8"))
    assert outline(before) <= outline(now)
    assert now["inspect"]["version"] == now["report"]["version"] == 1


def keras_fit(folder, *callbacks):
    """The weight that it ends with, which depends on the order of the rows, and the steps taken."""
    import keras

    x = keras.Input((1,))
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Model(x, dense(x) + 0 * keras.layers.Dropout(0.5, seed=0)(x))
    model.compile(keras.optimizers.SGD(0.01, momentum=0.5), "mse", jit_compile=False)
    rows = np.arange(8, dtype="f4")[:, None]
    data = fl.from_arrays(rows, rows**2).shuffle(seed=0).batch(2).to_keras()
    steps = []
    counter = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: steps.append(step)
    )
    callbacks = [data.callback(folder, save_freq=1), counter, *callbacks]
    model.fit(data, epochs=2, shuffle=False, verbose=0, callbacks=callbacks)
    return model.get_weights()[0].item(), len(steps)


@pytest.mark.slow
def test_a_keras_checkpoint_of_version_1_resumes(tmp_path):
    weight, steps = keras_fit(shutil.copytree(STORED / "keras-1", tmp_path / "after 6 steps"))
    assert steps == 2
    assert (pytest.approx(weight), 8) == keras_fit(tmp_path / "unbroken")
