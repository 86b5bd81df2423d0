"""Image steps among the other steps."""

import threading
import tracemalloc
import warnings
from itertools import islice

import cv2
import numpy as np
import pytest

import feedline as fl
from feedline import image as im
from feedline._ops import field_step
from feedline._ops.images.decode import decode_jpeg
from feedline._runtime import fan_out, read_ahead
from tests.contract.checks import check_contract, epoch_of, plain
from tests.ops.images.pictures import decoded, encoded, noise, smooth

CONTENTS = [encoded(smooth(20 + i, 30 - i, i), ("JPEG", "PNG")[i % 2]) for i in range(7)]
MASKS = [encoded(noise(20 + i, 30 - i, i)[..., 0]) for i in range(7)]
BOXES = fl.Ragged(np.arange(24.0).reshape(6, 4) / 2 + 2, [0, 2, 2, 3, 3, 3, 5, 6])
DAMAGED = [*CONTENTS[:2], CONTENTS[2][:-50], CONTENTS[3], None, b"<html>", CONTENTS[6]]
STEPS = im.RandomResizedCrop(6), im.RandomFlip(), im.ColorJitter(brightness=0.3)
FOLLOWERS = {"mask": "mask", "boxes": "boxes", "box_format": "xyxy"}


def rows(contents=CONTENTS):
    return fl.from_arrays({"image": contents, "mask": MASKS, "boxes": BOXES, "id": np.arange(7)})


def same(*fields):
    return fields if len(fields) > 1 else fields[0]


BEFORE = {
    "columns": lambda ds: ds,
    "lazy": lambda ds: ds.map(same),
    "stream": lambda ds: ds.filter(lambda *_: True),
    "lazy stream": lambda ds: ds.filter(lambda *_: True).map(same),
    "joined": lambda ds: ds.take(3).map(same).concatenate(ds.skip(3)),
}


@pytest.fixture(autouse=True)
def _threads_even_for_small_images(monkeypatch):
    monkeypatch.setattr(field_step, "_WORTH_THREADS_SECONDS", 0)


@pytest.mark.parametrize("before", BEFORE)
@pytest.mark.parametrize("size", [None, 12])
@pytest.mark.parametrize("between", ["columns", "lazy"])
def test_the_contract_and_one_result_however_blocks_come(before, size, between):
    def build(before=before, between=between):
        images = BEFORE[between](
            BEFORE[before](rows()).decode_image("image", size=size, **FOLLOWERS)
        )
        return images.augment("image", *STEPS, seed=3, **FOLLOWERS).batch(3)

    batches = check_contract(build, every=2)
    assert list(map(plain, batches)) == epoch_of(build("columns", "columns"), 1)
    assert batches[0]["boxes"].lengths.tolist() == [2, 0, 1]


@pytest.mark.parametrize("before", BEFORE)
def test_images_of_their_own_sizes(before):
    images = check_contract(lambda: BEFORE[before](fl.from_arrays(CONTENTS)).decode_image())
    assert [image.shape for image in images] == [(20 + i, 30 - i, 3) for i in range(7)]


@pytest.mark.parametrize("before", BEFORE)
def test_after_batch(before):
    def build():
        batches = BEFORE[before](rows()).batch(3).decode_image("image", size=9, **FOLLOWERS)
        return batches.augment("image", *STEPS, seed=0, **FOLLOWERS)

    assert [len(batch["image"]) for batch in check_contract(build)] == [3, 3, 1]
    early = rows().decode_image("image", size=9, **FOLLOWERS).batch(2)
    late = BEFORE[before](rows()).batch(2).decode_image("image", size=9, **FOLLOWERS)
    assert epoch_of(late, 0) == epoch_of(early, 0)


def test_batches_of_batches_and_windows():
    frames = fl.from_arrays([CONTENTS[0]] * 8)
    assert frames.batch(2).batch(2).decode_image().peek().shape == (2, 2, 20, 30, 3)
    assert frames.decode_image(size=4).windows(3).peek().shape == (3, 4, 4, 3)
    with pytest.raises(fl.DataError, match="differ in shape"):
        fl.from_arrays(CONTENTS).batch(2).decode_image().peek()


def test_tuples_and_nested_fields():
    wanted = decoded(CONTENTS[0], size=5)
    assert (fl.from_arrays(range(7), CONTENTS).decode_image(-1, size=5).peek()[1] == wanted).all()
    nested = fl.from_arrays({"image": CONTENTS}, range(7)).decode_image((0, "image"), size=5)
    assert (nested.peek()[0]["image"] == wanted).all()


@pytest.mark.parametrize("shape", [lambda ds: ds, lambda ds: ds.batch(4)])
def test_every_occurrence_draws_afresh(shape):
    def build(seed):
        copies = shape(fl.from_arrays(np.stack([noise(16, 16)] * 4)).repeat(2))
        return copies.augment(None, im.RandomRotation(180), seed=seed)

    ds, seen = build(0), set()
    for epoch in range(3):
        ds.set_epoch(epoch)
        seen |= {image.tobytes() for image in ds.to_numpy()}
    assert len(seen | {image.tobytes() for image in build(1).to_numpy()}) == 32


def test_a_transform_in_random_map_draws_as_augment_does():
    images, turn = fl.from_arrays(CONTENTS).decode_image(size=8), im.RandomRotation(40)
    twice = images.augment(None, turn, seed=5).augment(None, turn, seed=5)
    assert epoch_of(twice, 2) == epoch_of(
        images.random_map(turn, seed=5).random_map(turn, seed=5), 2
    )


def test_only_random_transforms_have_a_seed():
    images = fl.from_arrays(CONTENTS).decode_image()
    assert "seed" not in images.augment(None, im.Resize(4)).explain()
    first, second = (images.augment(None, *STEPS) for _ in range(2))
    second.load_state_dict(first.state_dict())
    assert plain(first.to_numpy()) == plain(second.to_numpy())


@pytest.mark.parametrize("before", BEFORE)
@pytest.mark.parametrize("size", [None, 8])
def test_an_error_comes_in_order_and_names_step_and_row(before, size):
    images = BEFORE[before](rows(DAMAGED)).decode_image("image", size=size)
    images = images.augment("image", im.Resize(4))
    assert len(list(images.take(2))) == 2
    for ds in (images, images.batch(2).unbatch()):
        elements = iter(ds)
        assert [row["id"] for row in islice(elements, 2)] == [0, 1]
        with pytest.raises(fl.DataError, match=r"^decode_image.*'image' of row 2 .*damaged JPEG"):
            next(elements)


def test_errors_name_the_record_and_the_place_in_a_batch(tmp_path):
    fl.write_tfrecord([{"image": content} for content in DAMAGED[:4]], tmp_path / "a.tfrecord")
    records = fl.read_tfrecord(tmp_path / "a.tfrecord")
    with pytest.raises(fl.DataError, match=r"record 2 of .*a.tfrecord is a cut"):
        list(records.shuffle(seed=0).decode_image("image", size=4).batch(4))
    with pytest.raises(fl.DataError, match="row 2 of the batch from record 0"):
        list(records.batch(4).decode_image("image", size=4))


@pytest.mark.parametrize("before", BEFORE)
@pytest.mark.parametrize("size", [None, 8])
def test_skipping(before, size):
    def build():
        images = BEFORE[before](rows(DAMAGED))
        images = images.decode_image("image", size=size, on_error="skip", **FOLLOWERS)
        return images.augment("image", im.Resize(4), **FOLLOWERS).batch(3)

    ds = build()
    with pytest.warns(fl.FeedlineWarning, match="skipped"):
        batches = check_contract(build)
    with pytest.warns(fl.FeedlineWarning, match="skipped 3 .*row 2 of"):
        assert [batch["id"].tolist() for batch in ds] == [[0, 1, 3], [6]]
    assert ds.skipped == 3
    whole = rows().subset([0, 1, 3, 6]).decode_image("image", size=size, **FOLLOWERS)
    whole = whole.augment("image", im.Resize(4), **FOLLOWERS).batch(3)
    assert list(map(plain, batches)) == epoch_of(whole, 0)
    with pytest.raises(TypeError, match="no length"):
        len(ds)


def test_skipping_everything_for_ever_is_an_error():
    with pytest.raises(fl.DataError, match="would look for ever"):
        fl.from_arrays([b"a", b"b"]).repeat().decode_image(on_error="skip").peek()


def test_an_earlier_function_stays_on_the_calling_thread_and_one_batch_ahead():
    calls = []

    def load(i):
        calls.append(threading.current_thread())
        return CONTENTS[i]

    batches = iter(fl.range(9).map(load).decode_image(size=4).batch(3))
    next(batches)
    assert calls == [threading.current_thread()] * 3
    next(batches)
    with pytest.raises(IndexError):
        next(batches)


def test_labels_are_read_without_decoding():
    broken = fl.from_arrays({"image": [b""] * 8, "label": [0, 1] * 4}).decode_image("image")
    train, test = broken.split(test=0.5, stratify="label")
    assert test.select("label").to_numpy()["label"].sum() == len(train) // 2


def peak_megabytes(batches):
    tracemalloc.start()
    try:
        for _ in batches:
            pass
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def test_full_size_images_are_cropped_one_by_one():
    photos = fl.from_arrays([encoded(smooth(1000, 1000), "JPEG")] * 128).decode_image()
    assert peak_megabytes(photos.augment(None, im.RandomCrop(32)).batch(128)) < 128 * 3 / 2


def test_a_profile_sees_both_steps():
    images = fl.from_arrays(CONTENTS).decode_image(size=8).augment(None, im.RandomFlip())
    assert [step.elements for step in images.profile().steps] == [7, 7, 7]


def test_a_cache_on_disk_follows_the_transforms(tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/1.png").write_bytes(CONTENTS[1])
    for mean in (0.0, 0.5):
        images = fl.read_image_folder(tmp_path / "cat", labels=False).decode_image("image")
        images = images.augment("image", im.Normalize(mean=mean))
        with warnings.catch_warnings(action="ignore"):
            assert plain(images.cache(tmp_path / "cache").to_numpy()) == plain(images.to_numpy())


def test_opencvs_thread_setting_is_left_alone():
    before = cv2.getNumThreads()
    cv2.setNumThreads(3)
    try:
        rows().decode_image("image", size=8).augment("image", *STEPS).to_numpy()
        assert cv2.getNumThreads() == 3
    finally:
        cv2.setNumThreads(before)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [None, "threads", "processes"])
def test_albumentations_is_reproducible(workers, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    import albumentations as A

    def build(*parallel, **options):
        def distort(image, rng):
            steps = [A.HorizontalFlip(), A.Affine(rotate=(-30, 30), p=1), A.GaussNoise(p=1)]
            return A.Compose(steps, seed=int(rng.integers(2**32)))(image=image)["image"]

        images = fl.from_arrays([CONTENTS[0]] * 6).decode_image()
        return images.random_map(distort, *parallel, seed=0, **options)

    ds = build(2, workers=workers) if workers else build()
    first, second = epoch_of(ds, 0), epoch_of(ds, 1)
    assert (first, second) == (epoch_of(build(), 0), epoch_of(build(), 1))
    assert len({content for _, _, content in first + second}) == 12


@pytest.mark.slow
def test_repeat_then_shuffle_over_class_sorted_shards(tmp_path):
    """Each pass is whole and well mixed, and no buffer of 1,777 decoded images exists."""
    count, classes, flip = 2048, 104, im.RandomFlip()
    labels = np.arange(count) * classes // count
    shades = [encoded(np.full((64, 64, 3), 2 * c, np.uint8), "JPEG") for c in range(classes)]
    records = ({"image": shades[c], "label": c, "id": i} for i, c in enumerate(labels.tolist()))
    fl.write_tfrecord(records, tmp_path / "train.tfrec", shard_size=128)

    def augment(row, rng):
        return {**row, "image": flip(row["image"], rng)}

    ds = (
        fl.read_tfrecord(f"{tmp_path}/*.tfrec")
        .decode_image("image", size=(192, 192))
        .random_map(augment, num_parallel_calls=fl.AUTOTUNE)
        .repeat()
        .shuffle(1777, seed=0)
        .batch(128)
        .prefetch(fl.AUTOTUNE)
    )
    ids = []
    for batch in islice(ds, 3 * 16):
        assert (batch["label"] == labels[batch["id"]]).all()
        assert batch["image"][:, 9, 9, 0] == pytest.approx(2 * batch["label"], abs=1)
        ids.append(batch["id"].copy())
    passes = np.reshape(ids, (3, count))
    assert (np.sort(passes) == np.arange(count)).all()
    assert len({order.tobytes() for order in passes}) == 3

    def classes_per_batch(order):
        return np.mean([len(set(labels[rows])) for rows in np.reshape(order, (-1, 128))])

    truly = [np.random.default_rng(seed).permutation(count) for seed in range(20)]
    assert classes_per_batch(passes) == pytest.approx(classes_per_batch(truly), rel=0.02)
    assert classes_per_batch(ids[0]) > 0.85 * classes_per_batch(truly)
    assert "with no buffer" in ds.explain()
    assert peak_megabytes(islice(ds, 32)) < 1777 * 192 * 192 * 3 / 1e6


def test_a_block_that_fails_gives_up_its_turn(monkeypatch):
    """A turn that a failed block kept would cost every later block its whole patience."""
    monkeypatch.setattr(read_ahead, "BLOCK_BYTES", 1)
    turns, wait = [], fan_out._wait_for_turn

    def watched(helpers, turn):
        wait(helpers, turn)
        turns.append(fan_out._turns[helpers])

    def decode(content, *options):
        if content == CONTENTS[2]:
            raise MemoryError
        return decode_jpeg(content, *options)

    monkeypatch.setattr(fan_out, "_wait_for_turn", watched)
    monkeypatch.setattr("feedline._ops.images.decode.decode_jpeg", decode)
    monkeypatch.setattr(fan_out, "usable_cores", lambda: 4)
    contents = np.array([CONTENTS[0]] * 43 + [CONTENTS[2]] + [CONTENTS[0]] * 40, object)
    batches = iter(fl.from_arrays(contents).decode_image(size=4).batch(8))
    assert len(list(islice(batches, 5))) == 5
    with pytest.raises(MemoryError):
        next(batches)
    assert len(turns) >= 6
    assert not any(turn.locked() for turn in turns)
