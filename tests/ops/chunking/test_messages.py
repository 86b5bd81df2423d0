"""What `shuffle_chunks` refuses or warns of, and what `fl.check` makes of it."""

import re

import numpy as np
import pytest

import feedline as fl
from feedline._checks import reading
from tests.checks.asking import SORTED, X, assert_clean, only, report
from tests.ops.chunking.chunked import bytes_of, chunked

BUFFER = bytes_of(8, 10)


def rows():
    return chunked([10] * 64)[0]


@pytest.mark.parametrize(
    ("before", "message"),
    [
        (
            lambda: rows().filter(bool),
            "filter.* makes a stream.\n  Put shuffle_chunks before filter",
        ),
        (lambda: fl.from_generator(lambda: range(9)), "makes a stream.\n  Use shuffle.10_000"),
        (lambda: fl.from_sequence([1, 2]), "from_sequence.* has none.\n  Use shuffle"),
        (lambda: rows().batch(4), "Put shuffle_chunks before batch"),
        (lambda: rows().repeat(), "Put shuffle_chunks before repeat"),
        (lambda: fl.mix([rows(), rows()], seed=0), "Put shuffle_chunks before mix"),
        (lambda: rows().shuffle(), "already scattered the rows.\n  Keep one of the two"),
        (lambda: rows().shuffle_chunks(BUFFER), "Keep one of the two"),
        (lambda: rows().resample(balance=np.arange(640) % 2), "Keep one of the two"),
        (lambda: rows().subset([9, 2, 30]), r"subset\(np.sort\(indices\)\)"),
        (lambda: rows().windows(3), "may span chunks.\n  Use shuffle"),
    ],
)
def test_a_step_that_it_cannot_follow_is_named_with_a_cure(before, message):
    data = before()
    with pytest.raises(
        fl.PlanError, match=rf"(?s)shuffle_chunks at test_messages.py:\d+ .*{message}"
    ):
        data.shuffle_chunks(BUFFER)


@pytest.mark.parametrize("size", [0, -1, "1GB", None, True, 0.5, float("inf")])
def test_the_buffer_is_a_number_of_bytes(size):
    with pytest.raises(fl.PlanError, match="buffer_bytes to be a whole number"):
        rows().shuffle_chunks(size)


def test_a_buffer_may_be_written_as_a_power_of_ten():
    assert "shuffle_chunks(2_000_000_000, seed=0)" in rows().shuffle_chunks(2e9, seed=0).explain()


@pytest.mark.parametrize("between", [lambda data: data, lambda data: data.batch(4)])
def test_a_shuffle_of_all_rows_after_it_is_refused(between):
    with pytest.raises(fl.PlanError, match=r"would need every chunk of shuffle_chunks\(80_000"):
        between(rows().shuffle_chunks(BUFFER)).shuffle(100)


def test_without_a_seed_it_cannot_be_distributed():
    with pytest.raises(fl.PlanError, match=r"shuffle_chunks\(seed=0\)"):
        rows().shuffle_chunks(BUFFER).batch(8).distribute(rank=0, world_size=2)


def advised_buffer(warnings):
    (warning,) = warnings
    return int(re.search(r"buffer_bytes=([\d_]+)", str(warning.message))[1])


def test_a_chunk_larger_than_the_buffer_is_held_all_the_same_with_a_warning():
    with pytest.warns(fl.FeedlineWarning, match="one chunk takes 10,000") as warnings:
        shuffled = rows().shuffle_chunks(5000, seed=0).to_numpy()
    assert sorted(shuffled) == list(range(640))
    assert np.count_nonzero(np.diff(shuffled // 10)) == 63
    assert "Mixes 32 of 64" in rows().shuffle_chunks(advised_buffer(warnings)).explain()


def test_a_buffer_that_was_meant_in_rows():
    with pytest.warns(fl.FeedlineWarning, match="counts bytes, and 10,000 hold only 25 rows"):
        fl.from_arrays(np.zeros((50_000, 100), np.float32)).shuffle_chunks(10_000)


def test_a_buffer_with_fewer_chunks_than_there_are_ranks():
    def share(size):
        return rows().shuffle_chunks(size, seed=0).batch(16).distribute(rank=0, world_size=16)

    with pytest.warns(fl.FeedlineWarning, match="16 ranks.* holds 8 chunks") as warnings:
        share(BUFFER)
    share(advised_buffer(warnings))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda data: data.filter(bool).batch(8, True), "the stream of filter"),
        (lambda data: data.batch(8).map(abs), "map.*, which works on whole batches"),
    ],
)
def test_steps_that_make_every_rank_fetch_everything(steps, message):
    batches = steps(rows().shuffle_chunks(BUFFER, seed=0))
    batches.distribute(rank=0, world_size=1)
    with pytest.warns(fl.FeedlineWarning, match=f"{message}.*each of the 4 ranks fetches all"):
        batches.distribute(rank=0, world_size=4)


@pytest.mark.parametrize("ranks", [3, 4, 6])
@pytest.mark.parametrize(
    "stream",
    [lambda data: data.filter(bool), lambda data: data.map(lambda n: [n] * (1 + n % 3)).pack(4)],
)
def test_ranks_fetch_their_own_chunks_if_they_do_as_the_warning_for_a_stream_advises(stream, ranks):
    data, source = chunked([10] * 64)
    with pytest.warns(fl.FeedlineWarning) as warnings:
        stream(data.shuffle_chunks(BUFFER, seed=0)).batch(12).distribute(rank=0, world_size=ranks)
    advice, n = str(warnings[0].message), len(data) // ranks
    for rank in range(ranks):
        if "shard(world_size, rank) right after shuffle_chunks" in advice:
            own = data.shuffle_chunks(BUFFER, seed=0).shard(ranks, rank)
        else:
            assert "skip(rank * n).take(n) before shuffle_chunks" in advice
            own = data.skip(rank * n).take(n).shuffle_chunks(BUFFER, seed=0)
        assert len(list(stream(own).batch(2).take(n // 5))) == n // 5
    assert source.times_fetched <= 1


def sequences(data):
    spec = fl.Spec((None,), "int64")
    return data.shuffle_chunks(BUFFER, seed=0).map(lambda n: [n] * (1 + n % 3), spec=spec)


def test_ranks_that_pad_their_own_rows_fetch_their_own_chunks_as_that_warning_advises():
    data, source = chunked([10] * 64)
    with pytest.warns(fl.FeedlineWarning, match=r"a width=, or .*unbatch\(\).padded_batch"):
        sequences(data).padded_batch(16).distribute(rank=0, world_size=4)
    for rank in range(4):
        own = sequences(data).batch(16).distribute(rank=rank, world_size=4)
        assert len(list(own.unbatch().padded_batch(4))) == 40
    assert source.times_fetched < 1.25


def test_ranks_fetch_their_own_chunks_through_padding_to_a_width():
    data, source = chunked([10] * 64)
    batches = sequences(data).padded_batch(16, width=3).as_causal_lm()
    parts = [batches.distribute(rank=rank, world_size=4) for rank in range(4)]
    together = np.concatenate([[part["labels"] for part in own] for own in parts], axis=1)
    assert source.times_fetched < 1.25
    for ours, whole in zip(together, batches, strict=True):
        assert sorted(ours.tolist()) == sorted(whole["labels"].tolist())


def test_check_judges_the_mixing_by_the_labels_and_does_not_take_it_for_a_full_shuffle():
    train, validation = fl.from_arrays(X, SORTED).split(validation=0.2)
    found = assert_clean(train.shuffle_chunks(4000, seed=0).batch(32), validation.batch(32))
    assert "weak-shuffle: the classes of 480 rows of train are well mixed." in found.proved
    assert [line for line in found.proved if line.startswith("split-leak")]


def test_check_finds_a_buffer_that_is_too_small_for_sorted_labels(tmp_path):
    pq = pytest.importorskip("pyarrow.parquet")
    table = pytest.importorskip("pyarrow").table({"x": X[:, 0], "y": SORTED})
    pq.write_table(table, tmp_path / "sorted.parquet", row_group_size=50)

    def train(size):
        shuffled = fl.read_parquet(tmp_path / "sorted.parquet").shuffle_chunks(size, seed=0)
        return shuffled.as_supervised("y").batch(32)

    assert "holds too few chunks for them.\n  Give it a larger buffer" in only(
        "weak-shuffle", "warning", train(800)
    )
    assert_clean(train(8000))


def test_check_sees_a_leak_through_it():
    shuffled = fl.from_arrays(X, SORTED).shuffle_chunks(4000, seed=0)
    found = report(shuffled.skip(100).batch(32), shuffled.take(100).batch(32))
    assert "split-leak" in [finding.code for finding in found.findings]


def test_check_on_a_rank_does_not_fetch_the_buffer_of_a_large_job():
    data, source = chunked([10_000] * 400)
    share = data.shuffle_chunks(2 << 30, seed=0).batch(64).distribute(rank=1, world_size=8)
    found = report(share, time_budget=1)
    assert [line for line in found.not_checked if "the whole job's buffer" in line]
    assert source.fetched == []


def test_check_reads_part_of_a_long_epoch_in_order_and_says_so(monkeypatch):
    monkeypatch.setattr(reading, "MOST_ROWS", 2000)
    monkeypatch.setattr(reading, "_BYTES_AT_ONCE", 10_000)
    data, source = chunked([100] * 3000)
    labelled = data.shuffle_chunks(bytes_of(16, 100), seed=0).batch(32).map(lambda n: (n, n % 3))
    found = report(labelled)
    assert "weak-shuffle: only the first chunks of train were read." in found.not_checked
    # Up to 250, as threads get ahead. Batches from all over the epoch would need about 1,000.
    assert len(source.fetched) < 500
