"""What is fetched, when, and how much of it is held."""

import itertools
import os
import threading
import time
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from tests.contract.checks import block_bytes, through_json, values
from tests.ops.chunking.chunked import bytes_of, chunked, uneven

BUFFER = bytes_of(32, 200)
LAYOUTS = {"even": [200] * 256, "uneven": uneven(250, 150), "a giant": [200] * 200 + [5000]}


def batches_of(data, size=240):
    return data.shuffle_chunks(BUFFER, seed=0).batch(size, drop_remainder=True)


@pytest.mark.parametrize("block", [50_000, 6 << 20])
@pytest.mark.parametrize("rows", LAYOUTS.values(), ids=LAYOUTS)
def test_an_epoch_fetches_each_chunk_once(rows, block):
    data, source = chunked(rows)
    with block_bytes(block):
        list(batches_of(data))
    assert (source.times_fetched, len(source.fetched), source.scattered) == (1, len(rows), [])


@pytest.mark.parametrize(
    "build",
    [
        lambda data: batches_of(data.split(validation=0.2).train),
        lambda data: batches_of(data.map(lambda n: n + 1, 2, workers="threads")).prefetch(2),
        lambda data: batches_of(data).map(lambda n: n + 1, 2, workers="processes"),
        lambda data: batches_of(data.map(lambda n: n + 1, 2, workers="processes")),
        lambda data: data.shuffle_chunks(BUFFER, seed=0).filter(lambda n: n % 2).batch(100),
        lambda data: fl.mix([data.shuffle_chunks(BUFFER, seed=0), fl.range(999)], seed=0).batch(99),
        lambda data: batches_of(fl.zip(data, fl.range(len(data)))),
    ],
)
def test_other_steps_and_workers_add_no_fetch(build):
    data, source = chunked([200] * 80)
    assert sum(1 for _ in build(data)) > 50
    assert (len(source.fetched), source.scattered) == (80, [])


def test_each_pass_of_a_repeat_fetches_each_chunk_once():
    data, source = chunked([200] * 80)
    list(data.shuffle_chunks(BUFFER, seed=0).repeat(3).batch(333))
    assert source.times_fetched == 3


def test_a_part_in_order_fetches_its_own_rows_alone():
    data, source = chunked([200] * 100)
    list(batches_of(data.split(test=0.333, shuffle=False).test))
    assert source.times_fetched == pytest.approx(0.333)


def parts_of(batches, world_size, **options):
    return [
        list(batches.distribute(rank=rank, world_size=world_size, **options))
        for rank in range(world_size)
    ]


@pytest.mark.parametrize("rows", ["even", "uneven"])
@pytest.mark.parametrize(("world_size", "most"), [(1, 1), (3, 1.15), (6, 1.25), (8, 1.05)])
def test_ranks_share_the_same_batches_and_fetch_little_more_than_their_share(
    rows, world_size, most
):
    data, source = chunked(LAYOUTS[rows])
    whole, (alone,) = list(batches_of(data)), parts_of(batches_of(data), 1)
    source.fetched.clear()
    together = np.concatenate(parts_of(batches_of(data), world_size), axis=1)
    assert source.times_fetched <= most
    assert (together == alone).all()
    assert (np.sort(together) == np.sort(whole)).all()


def test_ranks_share_the_chunks_of_a_mix_of_repeated_datasets():
    (one, first), (two, second) = chunked([200] * 128), chunked([100] * 128, first=10**6)
    parts = [data.shuffle_chunks(BUFFER, seed=0).repeat() for data in (one, two)]
    batches = fl.mix(parts, [2, 1], seed=0).take(38_400).batch(256)
    together = np.concatenate(parts_of(batches, 4), axis=1)
    assert (first.times_fetched + second.times_fetched) / 2 < 1.6  # With the next passes' starts.
    assert (np.sort(together) == np.sort(list(batches))).all()


@pytest.mark.parametrize("remainder", ["drop", "pad"])
def test_batches_that_do_not_divide(remainder):
    batches = chunked(uneven(40, 20))[0].shuffle_chunks(bytes_of(8, 25), seed=0).batch(50)
    steps = zip(*parts_of(batches, 4, remainder=remainder), strict=True)
    batches.set_epoch(0)
    for batch, parts in zip(batches, steps, strict=True):
        real = parts if remainder == "drop" else [data[mask] for data, mask in parts]
        kept = batch[: len(batch) // 4 * 4] if remainder == "drop" else batch
        assert sorted(np.concatenate(real)) == sorted(kept)


def test_a_look_at_a_rank_shows_its_own_rows_and_fetches_its_own_chunks():
    data, source = chunked([200] * 256)
    own = batches_of(data).distribute(rank=3, world_size=8)
    assert own.map(lambda batch: batch + 1).element_spec.shape == (30,)
    assert source.fetched == [], "a spec is observed on rows in order"
    peeked = own.peek()
    assert len(source.fetched) == 4
    assert values(peeked) == values(next(iter(own)))


@pytest.mark.parametrize("world_size", [1, 4, 8])
def test_a_resume_at_any_world_size_fetches_only_the_chunks_that_have_rows_left(world_size):
    data, source = chunked([200] * 256)
    saved = batches_of(data, 256).distribute(rank=1, world_size=2)
    rest = np.stack(list(batches_of(data, 256))[140:])
    list(itertools.islice(saved, 140))
    source.fetched.clear()
    parts = []
    for rank in range(world_size):
        resumed = batches_of(data, 256).distribute(rank=rank, world_size=world_size)
        resumed.load_state_dict(through_json(saved.state_dict()))
        parts.append(list(resumed))
    assert (np.sort(np.concatenate(parts, axis=1)) == np.sort(rest)).all()
    assert sorted(rows.start // 200 for rows in source.fetched) == sorted(set(rest.flat[:] // 200))


def test_chunks_are_fetched_many_at_once():
    together = threading.Barrier(8, timeout=60)
    data, _ = chunked([200] * 8, on_fetch=lambda _: together.wait())
    assert len(next(iter(batches_of(data)))) == 240


def test_the_next_chunks_are_fetched_before_they_are_needed():
    data, source = chunked([2000] * 64)
    with block_bytes(100_000):
        batches = iter(data.shuffle_chunks(bytes_of(8, 2000), seed=0).batch(100))
        seen = {chunk for batch in itertools.islice(batches, 140) for chunk in batch // 2000}
        deadline = time.monotonic() + 60
        while len(source.fetched) < 16 and time.monotonic() < deadline:
            time.sleep(0.01)
    assert len(seen) == 8
    assert 16 <= len(source.fetched) <= 24


def test_memory_stays_near_the_buffer():
    rows = np.broadcast_to(np.zeros(4096, np.uint8), (80_000, 4096))
    tracemalloc.start()
    try:
        with block_bytes(1 << 20):
            assert sum(map(len, fl.from_arrays(rows).shuffle_chunks(32 << 20).batch(64))) == 80_000
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 24 << 20 < peak < 72 << 20


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.binary()], ids=str)
@pytest.mark.parametrize("in_chat", [False, True])
def test_text_that_parquet_stores_once_is_held_once(tmp_path, kind, in_chat):
    prompts = pa.array([f"{n}" * 4000 for n in range(5)] + [None], kind)
    texts = prompts.take(np.arange(20_000) % 6)
    if in_chat:
        messages = pa.StructArray.from_arrays([texts], ["content"])
        texts = pa.ListArray.from_arrays(np.arange(20_001), messages)
    table = pa.table({"id": np.arange(20_000), "text": texts})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=500)
    rows = fl.read_parquet(tmp_path / "a.parquet").shuffle_chunks(8 << 20)
    expected, count = prompts.to_pylist(), 0
    tracemalloc.start()
    try:
        for row in rows:
            text = row["text"]["content"][0] if in_chat else row["text"]
            assert text == expected[row["id"] % 6]
            count += 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 20_000
    assert peak < 16 << 20  # Spelt out, the rows take 64 MiB.


def test_a_failed_fetch_is_raised_after_every_batch_before_it_and_a_resume_goes_on():
    failing = set()

    def fail(start):
        if start in failing:
            raise fl.DataError(f"row {start} is lost")

    data, source = chunked([200] * 128, on_fetch=fail)
    expected = list(map(values, batches_of(data)))
    failing.add(lost := expected[70][0] // 200 * 200)
    first_need = next(i for i, b in enumerate(expected) if lost in np.array(b) // 200 * 200)
    source.fetched.clear()
    batches, seen = batches_of(data), []
    with pytest.raises(fl.DataError, match=f"row {lost} is lost"):
        seen.extend(map(values, batches))
    assert seen == expected[:first_need]
    assert [rows.start for rows in source.fetched].count(lost) == 1
    failing.clear()
    resumed = batches_of(data)
    resumed.load_state_dict(batches.state_dict())
    assert seen + list(map(values, resumed)) == expected


def test_leaving_an_epoch_ends_its_threads_and_its_fetches():
    data, source = chunked([200] * 2000, on_fetch=lambda _: time.sleep(0.002))
    for _ in batches_of(data):
        break
    assert not [thread for thread in threading.enumerate() if thread.name == "feedline-fetch"]
    assert len(source.fetched) < 200


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_goes_on_with_an_epoch():
    data, _ = chunked([200] * 128, on_fetch=lambda _: time.sleep(0.005))
    expected = list(map(values, batches_of(data)))
    with block_bytes(300_000):
        batches = iter(batches_of(data))
        head = list(map(values, itertools.islice(batches, 20)))
        if (child := os.fork()) == 0:
            try:
                os._exit(head + list(map(values, batches)) != expected)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert head + list(map(values, batches)) == expected


def test_choosing_the_widths_of_buckets_fetches_only_the_first_chunks():
    data, source = chunked([200] * 1000)
    sequences = data.shuffle_chunks(BUFFER, seed=0).map(lambda n: np.ones(1 + n % 9))
    assert len(sequences.bucket_by_sequence_length(max_tokens=64, num_buckets=2).peek())
    assert len(source.fetched) < 500
