"""Images, streams, ready-made batches and tiny parts, and that what is called proved is so."""

import shutil

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from tests.checks.asking import SORTED, X, Y, assert_clean, only, report, rows


@pytest.fixture
def folder(tmp_path):
    rng = np.random.default_rng(0)
    for name in "abc":
        (tmp_path / "train" / name).mkdir(parents=True)
        for number in range(30):
            image = rng.integers(0, 255, (20 + number % 3, 24, 3), np.uint8)
            cv2.imwrite(str(tmp_path / "train" / name / f"{number}.png"), image)
    return tmp_path / "train"


def pictures(files, transform):
    images = files.decode_image("image", size=(16, 16)).augment("image", transform)
    return images.map(lambda row: (row["image"], row["label"])).batch(16).prefetch()


def image_parts(train, validation):
    return (
        pictures(train.shuffle(), fl.image.RandomCrop(12)),
        pictures(validation, fl.image.CenterCrop(12)),
    )


def proves(found, code):
    return any(line.startswith(code) for line in found.proved)


def test_a_split_image_folder_is_clean(folder):
    assert_clean(*image_parts(*fl.read_image_folder(folder).split(validation=0.2)))


def test_one_image_folder_read_twice_leaks(folder):
    only("split-leak", "error", *image_parts(*map(fl.read_image_folder, (folder, folder))))


def test_copied_images_are_found_behind_augmentation(folder):
    copy = shutil.copytree(folder, folder.with_name("validation"))
    only("duplicate-rows", "error", *image_parts(*map(fl.read_image_folder, (folder, copy))))


def test_row_numbers_before_augmentation_are_no_content():
    train = fl.from_arrays(np.arange(400), Y[:400]).random_map(lambda i, y, rng: (X[i], y))
    validation = fl.from_arrays(np.arange(200), Y[400:]).map(lambda i, y: (X[400 + i], y))
    assert_clean(train, validation)


def test_equally_long_arrays_of_one_npz_are_different_rows(tmp_path):
    np.savez(path := tmp_path / "all.npz", one=X[:300], other=X[300:])
    parts = (fl.read_numpy(path, columns=[name]).select(name) for name in ("one", "other"))
    assert "split-leak" not in [finding.code for finding in report(*parts).findings]


def test_one_parquet_file_read_twice_leaks(tmp_path):
    pq.write_table(pa.table({"x": X[:, 0], "y": Y}), path := tmp_path / "rows.parquet")
    only("split-leak", "error", fl.read_parquet(path), fl.read_parquet(path).take(99))


def test_columns_of_one_file_that_were_shuffled_apart(tmp_path):
    pq.write_table(pa.table({"x": X[:, 0], "y": Y}), path := tmp_path / "rows.parquet")
    x, y = (fl.read_parquet(path, columns=[name]) for name in "xy")
    only("misaligned-zip", "error", fl.zip(x.shuffle(), y))
    assert_clean(fl.zip(x, y).shuffle())


def test_missing_classes_are_listed_in_order():
    text = only(
        "missing-class",
        "warning",
        rows(X[:450], np.tile([2, 1, 0], 150)),
        rows(X[450:], np.zeros(150, int)),
    )
    assert "classes 1, 2 in" in text


def test_two_cuts_of_a_shuffled_stream_leak():
    stream = fl.from_generator(lambda: zip(X, Y, strict=True))
    mixed = stream.shuffle(300, seed=0)
    assert only("split-leak", "error", mixed.skip(100), mixed.take(100)) == (
        "Rows of validation are in train too, from the second epoch on.\n"
        "  take(100) at HERE cuts after shuffle(300, seed=0) at HERE, so the two sides trade rows "
        "from one epoch to the next.\n"
        "  Use take and skip before shuffle, or split before the step that makes a stream."
    )
    assert_clean(mixed.skip(100), mixed.take(100), epochs=1)
    assert_clean(stream.skip(100).shuffle(300), stream.take(100))


def test_a_shuffle_before_classes_are_joined_mixes_nothing():
    classes = [rows(X[label == Y], Y[label == Y]).shuffle(seed=0) for label in range(3)]
    joined = classes[0].concatenate(classes[1]).concatenate(classes[2])
    files = fl.range(3).shuffle().interleave(lambda i: classes[i], cycle_length=1)
    assert "Shuffle after concatenate." in only("weak-shuffle", "warning", joined.batch(32))
    assert "Shuffle after interleave." in only("weak-shuffle", "warning", files.batch(32))
    assert_clean(joined.shuffle().batch(32))
    assert_clean(files.shuffle(600).batch(32))


def test_what_was_not_seen_is_not_called_proved():
    assert not proves(report(rows(X[:500], Y[:500]), rows(X[400:], Y[400:])), "split-leak")
    assert not proves(report((X, SORTED)), "weak-shuffle")
    assert not proves(report(fl.from_generator(lambda: iter(X))), "frozen-randomness")
    assert not proves(report(rows(), rows(X.astype("float64"))), "duplicate-rows")


def test_windows_of_two_slices_that_touch_overlap():
    parts = (fl.from_arrays(series).windows(30, horizon=30) for series in (X[:400], X[350:]))
    only("overlapping-rows", "warning", *parts)


def test_one_border_is_a_warning_however_few_windows_are_held_out():
    windows = np.lib.stride_tricks.sliding_window_view(X[:, 0], 90)
    parts = ((some[:, :60], some[:, 60:]) for some in (windows[:-80], windows[-80:]))
    assert "It comes from the validation data" in only("overlapping-rows", "warning", *parts)


def test_inputs_with_too_few_labels_are_not_taken_for_two_parts():
    with pytest.raises(fl.FeedlineError, match="(?s)600.*500"):
        report(X, Y[:500])


def integer_windows(length, horizon):
    series = np.random.default_rng(0).integers(0, 1000, 1500)
    windows = np.lib.stride_tricks.sliding_window_view(series, length + horizon)
    ready = rows(windows[:, :length].copy(), windows[:, length:].copy())
    return ready.split(validation=0.2, shuffle=True)


def test_the_gap_covers_a_short_target():
    assert only("overlapping-rows", "error", *integer_windows(24, 6)).endswith("gap=29)")


def test_windows_too_short_to_judge_are_named():
    found = report(*integer_windows(10, 1))
    assert any(line.startswith("overlapping-rows") for line in found.not_checked)


@pytest.mark.parametrize("count", [1, 3])
def test_a_tiny_part_that_was_copied(count):
    only("duplicate-rows", "error", rows(), rows(X[:count].copy(), Y[:count]))
    assert_clean(rows(X[count:], Y[count:]), rows(X[:count], Y[:count]))


def batches(x, y, size):
    starts = range(0, len(x), size)
    return fl.from_generator(lambda: ((x[i : i + size], y[i : i + size]) for i in starts))


@pytest.mark.parametrize(
    "validation",
    [batches(X[480:], Y[480:], 60), rows(X[480:], Y[480:]).batch(32), (X[480:], Y[480:])],
)
def test_ready_made_batches_are_like_rows_and_other_batches(validation):
    found = assert_clean(batches(X[:480], Y[:480], 32), validation)
    assert any("taken for batches of 32 rows" in line for line in found.sampled)
    only("shape-mismatch", "error", batches(X[:480, :5], Y[:480], 32), validation)


@pytest.mark.slow
def test_ready_made_batches_and_text_labels_with_a_model():
    torch = pytest.importorskip("torch")
    model = {"model": torch.nn.Linear(6, 3), "loss": torch.nn.CrossEntropyLoss()}
    assert_clean(batches(X, Y, 32), **model)
    only("label-range", "error", batches(X, Y + 1, 32), **model)
    only("dtype-mismatch", "error", rows(X, np.array(list("abc"), object)[Y]).batch(32), **model)


def test_counters_are_no_duplicates():
    assert_clean(*(part.enumerate() for part in rows().split(validation=0.2)))


def test_a_test_part_with_two_inputs_and_no_labels():
    assert_clean(rows((X[:500], X[:500]), Y[:500]), test=rows(X[500:], X[500:]))


def test_a_cut_that_both_streams_share_is_no_leak():
    some = rows().shuffle().take(500)
    assert_clean(some.filter(lambda x, y: x[0] > -1), some.filter(lambda x, y: x[0] <= -1))


def test_windows_are_not_told_to_split_at_random():
    windows = fl.from_arrays({"x": X, "y": SORTED}).windows(10, horizon=1, target="y")
    train, validation = windows.split(validation=0.2)
    assert "Move the border" in only("missing-class", "warning", train.shuffle(), validation)


@pytest.mark.slow
def test_dict_rows_do_not_crash_the_check_of_a_keras_sequential():
    keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(3)])
    found = report(fl.from_arrays({"x": X[:, :5], "label": Y}).batch(32), model=model)
    assert len(found.errors) == 1


def test_a_folder_that_lacks_a_class_has_shifted_labels(folder):
    held = folder.with_name("validation")
    held.mkdir()
    for name in "bc":
        (held / name).mkdir()
        shutil.move(folder / name / "0.png", held / name)
    train = fl.read_image_folder(folder)
    shifted = fl.read_image_folder(held, class_names=["b", "c"])
    text = only("missing-class", "error", train.shuffle(), shifted)
    assert "mean different things: 0 is 'a' in" in text
    assert_clean(train.shuffle(), fl.read_image_folder(held, class_names=train.class_names))


def test_features_in_another_order():
    table = fl.from_arrays({"a": X[:, 0], "b": X[:, 1], "y": Y})
    train, held = table.take(500).as_supervised("y"), table.skip(500).select("b", "a", "y")
    assert "puts 'b' where train has 'a'" in only(
        "shape-mismatch", "error", train, held.as_supervised("y")
    )
    assert_clean(train, held.as_supervised("y", features=["a", "b"]))
