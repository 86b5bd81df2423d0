"""Scripts that call Keras's `fit`: tutorials, mistakes that people really made, and their cures."""

import os
from pathlib import Path

import pytest

from tests.script.running import SCRIPTS, line_of, written

pytestmark = pytest.mark.slow
STORIES = SCRIPTS / "stories"
START = """
    import keras, numpy as np, tensorflow as tf
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(640, 4)).astype("float32"), rng.integers(0, 3, 640)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    def batches(start=0):
        for at in range(start, 640, 32):
            yield x[at : at + 32], y[at : at + 32]
    def for_ever(start=0):
        while True:
            yield from batches(start)
"""


@pytest.mark.parametrize("script", sorted(SCRIPTS.glob("tutorials/keras_*")), ids=lambda p: p.stem)
def test_a_tutorial_gets_no_finding(with_tensorflow, script):
    with_tensorflow(script).assert_clean(with_model=script.stem != "keras_vae")
    assert not list(Path().glob("*.keras"))


def test_two_arrays(with_tensorflow):
    script = STORIES / "two_arrays.py"
    assert line_of(script, "x.shuffle") in with_tensorflow(script, "apart").text_of(
        "misaligned-zip"
    )
    assert "never see 37% of them" in with_tensorflow(script, "sampled").text_of("unused-data")
    with_tensorflow(script, "zipped").assert_clean()
    with_tensorflow(script, "in_passes").assert_clean()


def test_own_files(with_tensorflow):
    script, faults = STORIES / "own_files.py", {"non-finite", "duplicate-rows", "degenerate-loss"}
    found = with_tensorflow(script)
    assert set(found.codes) == faults
    assert f"row 0 of the arrays of fit at {line_of(script, '.fit')}" in found.text_of("non-finite")
    with_tensorflow(script, *faults).assert_clean()


def test_flowers(with_tensorflow):
    found = with_tensorflow(STORIES / "flowers.py", "endless")
    assert found.codes == ["endless-epoch", "weak-shuffle", "mixed-epochs"]
    assert "misses about 5% of the 2,000 rows" in found.text_of("mixed-epochs")
    with_tensorflow(STORIES / "flowers.py", "cured").assert_clean()


@pytest.mark.parametrize(
    ("way", "code", "said"),
    [
        ("rows", "empty-dataset", "skips batches, and there are only 30.\n  1,000 is 20% of"),
        ("repeated", "split-leak", "cuts after repeat(3) at ran_out_of_data.py:"),
        ("shuffled", "split-leak", "cuts after shuffle(5000) at ran_out_of_data.py:"),
        ("random", "overlapping-rows", "hold out [n + 59:]"),
    ],
)
def test_ran_out_of_data(with_tensorflow, way, code, said):
    found = with_tensorflow(STORIES / "ran_out_of_data.py", way, "5000")
    assert found.codes == [code]
    assert said in found.text_of(code)
    assert "split(" not in found.out


def test_windows_with_a_gap(with_tensorflow):
    with_tensorflow(STORIES / "ran_out_of_data.py", "gap", "5000").assert_clean()


def test_boxes(with_tensorflow):
    script = STORIES / "boxes.py"
    for way, maker in (("generator", "def generate"), ("map", "map(encode)")):
        text = with_tensorflow(script, way).text_of("shape-mismatch")
        assert "field 1 has size 2,990 on axis 1, where the model's output has 2,278" in text
        assert line_of(script, maker) in text
    with_tensorflow(script, "cured").assert_clean()


SLICES = "tf.data.Dataset.from_tensor_slices((x, y))"
MISTAKES = {
    "x, y, 32, steps_per_epoch=640": ("runs-out-of-data", "x, y, epochs=3, steps_per_epoch=10"),
    "x, np.sort(y), validation_split=0.2": ("missing-class", "x, y, validation_split=0.2"),
    "x, np.sort(y), shuffle=False": ("weak-shuffle", "x, np.sort(y)"),
    "x, y[:600]": ("shape-mismatch", "x[:600], y[:600]"),
    "x, y, sample_weight=y / 0": ("non-finite", "x, y, sample_weight=y + 1.0"),
    "batches(), epochs=2": ("runs-out-of-data", "for_ever(), epochs=2, steps_per_epoch=20"),
    "x[:320], y[:320], validation_data=batches(320), epochs=2": (
        "runs-out-of-data",
        "x[:320], y[:320], validation_data=for_ever(320), validation_steps=10, epochs=2",
    ),
    "for_ever(), steps_per_epoch=640 / 32": (
        "runs-out-of-data",
        "for_ever(), steps_per_epoch=640 // 32",
    ),
    "x.astype(object), y": ("dtype-mismatch", "x.astype(object).astype('float32'), y"),
    "np.array([[1.5, True]] * 640, object), y": ("dtype-mismatch", None),
    SLICES: ("shape-mismatch", f"{SLICES}.batch(32)"),
}


@pytest.mark.parametrize("arguments", MISTAKES)
def test_the_arguments_of_fit(with_tensorflow, arguments):
    code, cured = MISTAKES[arguments]
    assert with_tensorflow(written(START, f"model.fit({arguments})")).codes == [code]
    if cured:
        with_tensorflow(written(START, f"model.fit({cured})")).assert_clean()


def test_options_of_the_command(with_tensorflow):
    script = written(START, "model.fit(for_ever())")
    found = with_tensorflow(script, options=["--time-budget", "0"])
    assert "Give steps_per_epoch" in found.text_of("endless-epoch")
    assert (
        with_tensorflow(script, options=["--time-budget=0", "--ignore=endless-epoch"]).codes == []
    )


def test_feedline_in_the_script_and_a_checkpoint_that_exists(with_tensorflow):
    Path("model.keras").write_text("trained")
    script = written(
        START,
        """
        import feedline as fl
        train = fl.from_arrays(x, y).shuffle(seed=0).repeat().batch(32)
        model.save("model.keras")
        model = keras.models.load_model("model.keras")
        model.fit(train.to_keras(steps_per_epoch=20), epochs=2)
        """,
    )
    with_tensorflow(script).assert_clean()
    assert Path("model.keras").read_text() == "trained"
    assert sorted(os.listdir()) == ["model.keras", "train.py"]


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("model.train_on_batch(x, y)", "does not know"),
        ("keras.Sequential([keras.layers.Dense(1)]).fit(x, y)", "You must call `compile()`"),
    ],
)
def test_what_is_not_checked(with_tensorflow, source, said):
    found = with_tensorflow(written(START, source))
    assert (found.status, found.out) == (2, "")
    assert said in found.err
