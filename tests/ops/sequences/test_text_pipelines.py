"""Whole pipelines over text: how well real examples fit, and resuming in chains."""

import json
import subprocess
import sys
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from tests.contract.checks import check_contract, plain, through_json, values


def as_bytes(row):
    return np.frombuffer((row["question"] + row["answer"]).encode(), np.uint8)


@pytest.fixture(scope="module")
def gsm8k(real_data):
    path = real_data / "other" / "gsm8k_test.jsonl"
    lines = path.read_text(encoding="utf-8").splitlines()
    return fl.read_jsonl(path).map(as_bytes), [bytes(as_bytes(json.loads(x))) for x in lines]


@pytest.mark.parametrize("seed", [None, 0, 1])
def test_whole_examples_fill_the_packs(gsm8k, seed):
    rows, texts = gsm8k
    packs = (rows if seed is None else rows.shuffle(seed=seed)).pack(2048).to_numpy()
    found = [
        bytes(tokens[ids == number])
        for tokens, ids in zip(packs["tokens"], packs["segment_ids"], strict=True)
        for number in range(1, ids.max() + 1)
    ]
    assert Counter(found) == Counter(texts)
    assert (packs["segment_ids"] > 0).mean() >= 0.97


def test_joined_examples_are_the_text_in_order(gsm8k):
    rows, texts = gsm8k
    packs = rows.pack(512, whole=False).to_numpy()
    assert bytes(packs["tokens"][packs["segment_ids"] > 0]) == b"".join(texts)
    assert packs["segment_ids"][:-1].all()


@pytest.mark.parametrize("options", [{"max_tokens": 16384}, {"bucket_batch_sizes": 32}])
def test_buckets_waste_little_with_few_widths(gsm8k, options):
    rows, texts = gsm8k
    batches = list(rows.shuffle(seed=0).bucket_by_sequence_length(mask=True, **options))
    found = [bytes(row[kept]) for batch in batches for row, kept in zip(*batch, strict=True)]
    assert Counter(found) == Counter(texts)
    assert len({tokens.shape[1] for tokens, _ in batches}) <= 8
    assert 1 - sum(map(len, texts)) / sum(tokens.size for tokens, _ in batches) < 0.15


CHAIN = """fl.mix(
    [
        fl.range(40).filter(lambda i: i % 5).map(lambda i: np.full(i % 7 + 1, i))
        .shuffle(6, seed=1),
        fl.from_sequence([np.full(i % 4 + 1, -i) for i in range(15)]).shuffle(seed=2),
    ],
    [2, 1],
    seed=3,
    stop=STOP,
)."""
ENDINGS = [
    "padded_batch(4, mask=True)",
    "bucket_by_sequence_length(len, [3, 5], [4, 3, 2], max_wait=9)",
    "bucket_by_sequence_length(max_tokens=12, num_buckets=3).shuffle(3, seed=4)",
    "pack(8, buffer_packs=3).shuffle(4, seed=4).batch(2)",
    "pack(5, whole=False, buffer_packs=2)",
]


def chain(ending, stop):
    return CHAIN.replace("STOP", repr(stop)) + ending


@pytest.mark.slow
@pytest.mark.parametrize("stop", ["all", "never"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_chains_keep_the_contract(ending, stop):
    limit = 12 if stop == "never" else None
    assert len(check_contract(lambda: eval(chain(ending, stop)), limit=limit)) > 8


RESUME = """
import json, sys, numpy as np, feedline as fl
from tests.contract.checks import values
rests = []
for build, state in json.load(sys.stdin):
    ds = eval(build)
    ds.load_state_dict(state)
    rests.append([values(element) for element in ds])
print(json.dumps(rests))
"""


def test_every_position_resumes_in_a_new_process(request):
    jobs, rests = [], []
    for build in (chain(ending, "all") for ending in ENDINGS):
        ds, elements = eval(build), []
        for element in ds:
            elements.append(values(element))
            jobs.append((build, ds.state_dict()))
        rests += [elements[at + 1 :] for at in range(len(elements))]
    command, root = [sys.executable, "-c", RESUME], request.config.rootpath
    out = subprocess.check_output(command, input=json.dumps(jobs), text=True, cwd=root)
    assert json.loads(out) == through_json(rests)


@pytest.mark.parametrize(
    "ending", ["pack(64, buffer_packs=4)", "bucket_by_sequence_length(max_tokens=64)"]
)
def test_a_late_resume_reads_only_the_last_files(tmp_path, ending):
    for number in range(20):
        lines = (json.dumps({"ids": [100 * number + i] * (i % 9 + 1)}) for i in range(100))
        (tmp_path / f"{number:02}.jsonl").write_text("\n".join(lines))
    read = []

    def build():
        rows = fl.read_jsonl(tmp_path, streaming=True)
        rows = rows.filter(lambda row: read.append(row["ids"][0]) is None)
        return eval(f"rows.{ending}", {"rows": rows})

    expected, first = [plain(element) for element in build()], build()
    assert len(list(islice(first, len(expected) - 15))) > 100
    resumed = build()
    resumed.load_state_dict(through_json(first.state_dict()))
    read.clear()
    assert [plain(element) for element in resumed] == expected[-15:]
    assert min(read) >= 1600
    assert len(json.dumps(first.state_dict()["stream"])) < 200
