"""`distribute` in one process, which plays each rank in turn."""

import json

import numpy as np
import pytest

import feedline as fl
from tests.contract.checks import check_contract, plain, values


def parts(ds, ranks, **options):
    return [ds.distribute(rank=rank, world_size=ranks, **options) for rank in range(ranks)]


def joined(datasets):
    return [np.concatenate(step).tolist() for step in zip(*datasets, strict=True)]


def noisy(x, rng):
    return x + rng.random()


class Counted:
    def __init__(self, count):
        self.count, self.asked = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        self.asked.append(row)
        return {"x": np.float32(row), "y": row % 2}


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 6])
@pytest.mark.parametrize("calls", [None, 2])
def test_the_parts_are_one_process_s_batch_with_its_random_draws(ranks, calls):
    ds = fl.range(60).shuffle(seed=1).random_map(noisy, calls, seed=2).batch(12)
    shares = parts(ds, ranks)
    for _ in range(2):
        assert joined(shares) == [batch.tolist() for batch in ds]


def counted_sequences(count):
    source = Counted(count)
    rows = fl.from_sequence(source, spec={"x": fl.Spec((), "float32"), "y": fl.Spec((), "int64")})
    spec = fl.Spec((None,), "int64")
    return rows.map(lambda row: [int(row["x"])] * (1 + int(row["x"]) // 5), spec=spec), source


@pytest.mark.parametrize(("width", "reads"), [(None, 3), (6, 1)])
def test_a_rank_pads_its_own_rows_alone_where_the_width_is_fixed(width, reads):
    rows, source = counted_sequences(24)
    batches = rows.padded_batch(6, width=width)
    expected = [batch.tolist() for batch in batches]
    source.asked.clear()
    assert joined(parts(batches, 3)) == expected
    assert len(source.asked) == 24 * reads


@pytest.mark.parametrize("passes", [1, 3])
def test_masks_of_padded_batches_follow_a_change_of_the_batch_size(passes):
    def build(size):
        return counted_sequences(23)[0].padded_batch(size, width=6).repeat(passes)

    next(iter(saved := build(5)))
    shares = parts(build(4), 2, remainder="pad")
    for share in shares:
        share.load_state_dict(saved.state_dict(), strict=False)
    real = [data[mask, 0] for step in zip(*shares, strict=True) for data, mask in step]
    assert np.concatenate(real).tolist() == (list(range(23)) * passes)[5:]


def test_augmented_images_are_those_of_one_process():
    images = np.random.default_rng(0).integers(0, 255, (16, 8, 8, 3), dtype=np.uint8)
    rows, flip = fl.from_arrays({"image": images}), fl.image.RandomFlip()
    before = rows.augment("image", flip, seed=0).batch(8)
    after = rows.batch(8).augment("image", flip, seed=0)
    for ds in (before, after):
        shares = [[part["image"] for part in share] for share in parts(ds, 4)]
        assert joined(shares) == [batch["image"].tolist() for batch in ds]


@pytest.mark.parametrize(
    "after_batch",
    [
        lambda ds: ds,
        lambda ds: ds.prefetch(),
        lambda ds: ds.select("x", "y").as_supervised("y"),
        lambda ds: ds.repeat(2).skip(8),
    ],
)
def test_a_rank_reads_its_own_rows_alone(after_batch):
    source = Counted(64)
    ds = after_batch(fl.from_sequence(source).batch(8)).distribute(rank=3, world_size=4)
    assert "This rank reads and computes its own rows alone." in ds.explain()
    source.asked.clear()
    assert len(list(ds)) == 8
    assert sorted(source.asked) == [row for row in range(64) if row % 8 >= 6]


def test_on_a_stream_functions_after_the_last_filter_run_on_own_rows_alone():
    seen = []
    stream = fl.range(16).filter(lambda x: True).map(lambda x: seen.append(int(x)) or x)
    ds = stream.batch(8).distribute(rank=1, world_size=4)
    assert "Every rank reads the whole stream" in ds.explain()
    seen.clear()
    assert values(tuple(ds)) == ([2, 3], [10, 11])
    assert seen == [2, 3, 10, 11]


def mixup(x, rng):
    weight = rng.random()
    return weight * x + (1 - weight) * x[rng.permutation(len(x))], weight


def test_a_step_on_whole_batches_runs_in_full_and_explain_says_so():
    ds = fl.range(24).batch(8).random_map(mixup, seed=0)
    first, second = parts(ds, 2)
    assert "random_map(mixup, seed=0) at test_distribute.py" in first.explain()
    assert "works on whole batches, so every rank runs it" in first.explain()
    for (x, weight), one, two in zip(ds, first, second, strict=True):
        assert [*one[0], *two[0]] == x.tolist()
        assert one[1] == two[1] == weight


def test_every_rank_pads_to_the_width_of_the_global_batch():
    rows = fl.from_sequence([[1], [2], [3, 3, 3], [4]])
    first, second = parts(rows.padded_batch(4), 2)
    assert first.peek().tolist() == [[1, 0, 0], [2, 0, 0]]
    assert second.peek().tolist() == [[3, 3, 3], [4, 0, 0]]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("remainder", ["drop", "pad"])
def test_text_and_ragged_fields_keep_the_contract(streams, remainder):
    def build():
        spec = {"tokens": fl.Spec((None,), "int64"), "word": fl.Spec((), str)}
        ds = fl.range(11).map(lambda n: {"tokens": np.arange(n), "word": f"w{n}"}, spec=spec)
        ds = ds.filter(lambda _: True) if streams else ds
        return ds.batch(5).distribute(rank=1, world_size=2, remainder=remainder)

    first = check_contract(build)[0]
    data = first.data if remainder == "pad" else first
    rows = [3, 4, 4] if remainder == "pad" else [2, 3]
    assert data["word"].tolist() == [f"w{n}" for n in rows]
    assert data["tokens"].to_list() == [list(range(n)) for n in rows]


@pytest.mark.parametrize("rows", [1, 3, 8, 9, 13])
def test_with_padding_each_row_counts_once(rows):
    shares = parts(fl.range(rows).batch(6), 4, remainder="pad")
    assert {len(list(share)) for share in shares} == {len(shares[0])} == {-(-rows // 6)}
    real = [row for share in shares for data, mask in share for row in data[mask]]
    assert sorted(real) == list(range(rows))


def test_the_spec_is_that_of_a_part():
    ds = fl.from_arrays(np.zeros((20, 3), "f4")).batch(10, drop_remainder=True)
    assert parts(ds, 2)[0].element_spec == fl.Spec((5, 3), "f4")
    assert parts(ds, 3, remainder="drop")[0].element_spec == fl.Spec((3, 3), "f4")
    padded = fl.Padded(fl.Spec((4, 3), "f4"), fl.Spec((4,), bool))
    assert parts(ds, 3, remainder="pad")[0].element_spec == padded


def test_a_last_batch_too_small_to_trim_is_left_out_and_states_still_move():
    ds = fl.range(13).batch(6)
    alone, (third, *_) = parts(ds, 1, remainder="drop")[0], parts(ds, 3, remainder="drop")
    assert (len(alone), len(third)) == (3, 2)
    assert "Leaves out 1 row of the last batch, and so all of it." in third.explain()
    batches = iter(alone)
    assert [len(next(batches)) for _ in range(3)] == [6, 6, 1]
    third.load_state_dict(alone.state_dict())
    assert list(third) == []
    assert (third.epoch, len(list(third))) == (1, 2)


@pytest.mark.parametrize(("rows", "later"), [(13, fl.Dataset.repeat), (12, fl.Dataset.unbatch)])
def test_a_state_that_would_mean_another_place_in_another_world_is_refused(rows, later):
    ds = fl.range(rows).batch(6)
    saver, loader = (later(parts(ds, ranks, remainder="drop")[0]) for ranks in (1, 2))
    with pytest.raises(fl.StateError):
        loader.load_state_dict(saver.state_dict())


def test_a_state_moves_between_a_distributed_run_and_a_plain_one():
    ds = fl.range(24).shuffle(seed=0).batch(4)
    shares, batches = parts(ds, 2), iter(ds)
    next(batches)
    for share in shares:
        share.load_state_dict(json.loads(json.dumps(ds.state_dict())))
    assert joined(shares) == [batch.tolist() for batch in batches]


def test_random_steps_after_it_draw_afresh_on_each_rank():
    ds = fl.from_arrays(np.zeros(8)).batch(4)
    draws = [share.random_map(noisy, seed=0).peek()[0] for share in parts(ds, 4)]
    assert len(set(draws)) == 4


def test_ranks_keep_their_own_caches_apart_in_one_folder(tmp_path):
    ds = fl.range(8).batch(4)
    for _ in range(2):
        assert joined(share.cache(tmp_path) for share in parts(ds, 2)) == [
            [0, 1, 2, 3],
            [4, 5, 6, 7],
        ]


def test_an_error_in_a_function_names_the_source_row():
    ds = fl.range(8).map(lambda x: 1 // int(x - 6)).batch(4).distribute(rank=1, world_size=2)
    with pytest.raises(ZeroDivisionError) as caught:
        list(ds)
    assert "row 6 of range(8)" in " ".join(caught.value.__notes__)


def test_batches_too_small_to_trim_are_counted_where_sizes_vary():
    rows = fl.from_sequence([[1]] * 4 + [[2] * 9])
    ds = rows.bucket_by_sequence_length(None, [5], [4, 1])
    with pytest.warns(fl.FeedlineWarning, match="distribute.* skipped 1 in this epoch"):
        assert [plain(b) for b in parts(ds, 2, remainder="drop")[0]] == [
            plain(np.ones((2, 1), int))
        ]
