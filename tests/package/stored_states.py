"""Pipelines whose saved states are committed: one for each reader, and each kind of stream stage.

`python -m tests.package.stored_states` stores a state for each new pipeline. It rewrites none.
"""

import json
import random
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

import feedline as fl
from tests.contract.checks import through_json, values
from tests.ops.decoding import recordings

STORED = Path(__file__).parent / "stored"
STATES = STORED / "states-1.json"
FILES = STORED / "files"

READERS = {
    "csv": fl.read_csv,
    "idx": fl.read_idx,
    "jsonl": fl.read_jsonl,
    "npy": fl.read_numpy,
    "npz": fl.read_numpy,
    "parquet": fl.read_parquet,
    "tar": fl.read_webdataset,
    "text": fl.read_text,
    "tfrecord": fl.read_tfrecord,
    "txt": fl.read_matrix,
}


def from_files(folder, *, streaming):
    return lambda: READERS[folder](FILES / folder, streaming=streaming).shuffle(4).batch(4)


def stream(count=24):
    return fl.from_generator(lambda: range(count))


def sequences():
    return stream(40).map(lambda n: np.full(n * 7 % 5 + 1, n))


def images():
    return fl.read_image_folder(FILES / "images").select("image", "label").shuffle()


def coco():
    return fl.read_coco(FILES / "coco.json", root=FILES / "images")


def table():
    return fl.from_table(pa.table({"id": range(24), "word": list("abc" * 8)}))


def encoded():
    return table().encode(fl.Encoder.fit(table(), keep=["id"])).as_supervised("id")


def every_third_fails(n):
    return 100 // (int(n) % 3) + n


PIPELINES = {
    **{f"{name}, indexed": from_files(name, streaming=False) for name in READERS},
    **{f"{name}, streamed": from_files(name, streaming=True) for name in READERS},
    "tokens": lambda: fl.read_tokens(FILES / "tokens").shuffle(),
    "runs of tokens": lambda: fl.read_tokens(FILES / "tokens", length=3, step=2).shuffle(),
    "map on columns": lambda: stream().map(lambda n: n * n, batch_size=7),
    "augment": lambda: images().decode_image("image").augment("image", fl.image.RandomFlip()),
    "buckets": lambda: sequences().bucket_by_sequence_length(max_tokens=12, num_buckets=2),
    "cache of a stream": lambda: stream().cache().shuffle(4),
    "collator that draws": lambda: stream().batch(
        2, collate=lambda rows: [*rows, random.getrandbits(24)], seed_globals=True
    ),
    "concatenate": lambda: stream(5).concatenate(fl.range(20)).skip(1).take(20),
    "decode_audio that draws and skips": lambda: fl.from_arrays(
        [recordings.sound(0.01), b""] * 12
    ).decode_audio(duration=0.0001, crop="random", on_error="skip"),
    "read_coco": lambda: coco().select("boxes", "labels").shuffle().repeat(3),
    "read_files": lambda: fl.read_files(FILES / "images", labels=True).select("label").shuffle(),
    "decode_image that skips": lambda: images().decode_image("image", on_error="skip"),
    "distribute": lambda: fl.range(40).shuffle(seed=0).batch(4).distribute(rank=1, world_size=2),
    "distribute of a stream": lambda: stream(40).batch(4).distribute(rank=1, world_size=2),
    "encode": lambda: encoded().shuffle(),
    "flat_map": lambda: stream(6).flat_map(lambda n: fl.range(n, 2 * n + 1)),
    "fold": lambda: next(fl.range(30).kfold(3)).train,
    "interleave": lambda: fl.range(6).shuffle().interleave(lambda n: stream(n + 2), 3, 2, 2),
    "map that skips": lambda: fl.range(24).map(every_third_fails, on_error="skip"),
    "materialize": lambda: stream().materialize().shuffle(),
    "mix": lambda: fl.mix([fl.range(12), fl.range(100, 112)], [2, 1]),
    "mix of streams": lambda: fl.mix([stream(12), fl.range(100, 112)], [2, 1]),
    "pack": lambda: sequences().pack(8),
    "padded_batch": lambda: sequences().padded_batch(3),
    "parallel map": lambda: stream().map(lambda n: n * n, 2, workers="threads").prefetch(2),
    "random_map": lambda: stream().random_map(
        lambda _, rng: rng.bit_generator.random_raw() >> 40, 2, workers="threads"
    ),
    "repeat": lambda: stream(7).shuffle(3).repeat(3).enumerate(),
    "resample": lambda: table().resample(balance="word", count=40).batch(2),
    "shuffle_chunks": lambda: fl.range(300).split(test=0.2).train.shuffle_chunks(1500).batch(8),
    "shuffle_chunks on a rank": lambda: (
        fl.range(360).shuffle_chunks(1500, seed=0).batch(12).distribute(rank=1, world_size=3)
    ),
    "unbatch": lambda: stream().batch(5).unbatch().filter(lambda n: n % 4),
    "zip": lambda: fl.zip(stream(), fl.range(24).shuffle()),
}


def rest_of(elements):
    return through_json([values(element) for element in elements])


def new_sample(build):
    """Late in epoch 1, and so well inside the second file."""
    dataset = build()
    dataset.set_epoch(1)
    count = sum(1 for _ in dataset)
    dataset.set_epoch(1)
    elements = iter(dataset)
    list(islice(elements, 5 * count // 6))
    return {"state": dataset.state_dict(), "rest": rest_of(elements)}


def stored():
    return json.loads(STATES.read_text("utf-8"))


def add_samples():
    samples = stored()
    samples |= {name: new_sample(build) for name, build in PIPELINES.items() if name not in samples}
    lines = [f" {json.dumps(name)}: {json.dumps(sample)}" for name, sample in samples.items()]
    STATES.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


if __name__ == "__main__":
    add_samples()
