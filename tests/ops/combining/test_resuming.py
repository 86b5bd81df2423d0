"""Long streams of files resume in a new process, from a small state, without reading them again."""

import json
import subprocess
import sys
from itertools import islice

import pytest

import feedline as fl

FILES, ROWS = 100, 500
PIPELINES = """
import feedline as fl

def build(name, folder):
    files = [f"{folder}/{number:03}.jsonl" for number in range(100)]
    if name == "mix":
        halves = [fl.read_jsonl(half, streaming=True) for half in (files[:60], files[60:])]
        halves = [half.filter(lambda row: row["x"] % 7 > 0).shuffle(100) for half in halves]
        return fl.mix(halves, [3, 2]).shuffle(100).batch(50)
    read = lambda file: fl.read_jsonl(file, streaming=True).shuffle(20)
    rows = fl.from_arrays(files).shuffle().interleave(read, 3, 2, 2).shuffle(200)
    return (rows.cache() if name == "cache" else rows).batch(50)
"""
RESUME = """
import json, sys

rows = build(*sys.argv[1:])
rows.load_state_dict(json.load(sys.stdin))
opened = set()
sys.addaudithook(lambda event, args: event == "open" and opened.add(str(args[0])))
rest = [batch["x"].tolist() for batch in rows]
print(json.dumps([rest, sum(name.endswith(".jsonl") for name in opened)]))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for number in range(FILES):
        lines = (f'{{"x": {number * ROWS + row}}}\n' for row in range(ROWS))
        (folder / f"{number:03}.jsonl").write_text("".join(lines))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("name", "given"), [("mix", 820), ("interleave", 960), ("cache", 960)])
def test_a_new_process_resumes_late(folder, name, given):
    names = {}
    exec(PIPELINES, names)
    batches = iter(dataset := names["build"](name, folder))
    list(islice(batches, given))
    done = subprocess.run(
        [sys.executable, "-c", PIPELINES + RESUME, name, folder],
        input=json.dumps(dataset.state_dict()),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    rest, opened = json.loads(done.stdout)
    print(f"{name}: opened {opened} of {FILES} files")
    assert len(rest) > 30
    assert rest == [batch["x"].tolist() for batch in batches]
    assert opened == FILES if name == "cache" else 0 < opened < FILES / 3


def test_a_state_does_not_grow_with_the_buffers(folder):
    sizes = []
    for buffer in (100, 5000):
        parts = [fl.read_jsonl(folder, streaming=True).shuffle(buffer, seed=s) for s in (0, 1)]
        batches = fl.mix(parts, seed=0).batch(1000)
        list(islice(batches, 60))
        sizes.append(len(json.dumps(batches.state_dict())))
    print(f"states of {sizes} bytes")
    assert sizes[1] < sizes[0] + 50
    assert sizes[1] / (2 * 5000) < 1
