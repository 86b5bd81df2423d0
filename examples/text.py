"""Tokenises two collections of text, mixes them, packs them, and resumes in mid-epoch."""

import json
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import feedline as fl

PADDING, END, FIRST_BYTE = 0, 1, 2
TOKENS = fl.Spec((None,), "int32")


def tokenise(row):
    """One token for each byte. Any tokeniser that returns a list of ids fits here."""
    return [FIRST_BYTE + byte for byte in row["text"].encode()] + [END]


def training_batches(folder):
    stories = fl.read_jsonl(folder / "stories.jsonl").map(tokenise, spec=TOKENS)
    sums = fl.read_jsonl(folder / "sums.jsonl").map(tokenise, spec=TOKENS)
    # The few sums repeat, so that one example in four is a sum until the stories end.
    sources = [stories.shuffle(seed=0), sums.shuffle(seed=0).repeat()]
    examples = fl.mix(sources, [3, 1], seed=0, stop="first")
    return examples.pack(512, padding_values=PADDING).batch(8)


def write_texts(folder):
    rng = np.random.default_rng(0)
    words = ["the", "a", "fox", "river", "crossed", "saw", "quiet", "old", "and", "café"]
    stories = [" ".join(rng.choice(words, rng.integers(5, 70))) + "." for _ in range(1500)]
    sums = [f"{a} + {b} = {a + b}" for a, b in rng.integers(0, 1000, (200, 2))]
    for name, texts in (("stories", stories), ("sums", sums)):
        lines = [json.dumps({"text": text}) + "\n" for text in texts]
        (folder / f"{name}.jsonl").write_text("".join(lines))


with TemporaryDirectory() as name:
    write_texts(Path(name))
    batches = training_batches(Path(name))
    print(batches.explain())

    epoch = batches.to_numpy()
    print(f"{len(epoch['tokens']):,} packs of 512, {(epoch['segment_ids'] > 0).mean():.1%} full")
    first = epoch["tokens"][0][epoch["segment_ids"][0] == 1]
    print("the first example:", bytes((first[:-1] - FIRST_BYTE).tolist()).decode()[:60])

    seen = [batch["tokens"] for batch in islice(batches, 20)]
    checkpoint = json.dumps(batches.state_dict())
    resumed = training_batches(Path(name))
    resumed.load_state_dict(json.loads(checkpoint))
    seen += [batch["tokens"] for batch in resumed]
    is_same = np.array_equal(np.concatenate(seen), epoch["tokens"])
    print(f"resumed after 20 batches from {len(checkpoint):,} bytes; the same epoch: {is_same}")
