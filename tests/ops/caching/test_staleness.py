"""A cache on disk follows the files and variables behind it, and nothing that has no bearing."""

import importlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from argparse import Namespace
from contextlib import closing
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from feedline._ops.caching.revisions import REVISIONS


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def filled(dataset):
    """The elements, and the file that served them, which is another after each filling."""
    elements = np.asarray(dataset.cache("kept").to_numpy()).tolist()
    (manifest,) = Path("kept").glob("*/columns.json")
    return elements, manifest.parent.name, manifest.stat().st_ctime_ns


def put(k):
    """Each of the files holds `k`. Their sizes stay the same."""
    os.makedirs("parts", exist_ok=True)
    for name in ("k.txt", "parts/0.txt", "parts/1.txt"):
        Path(name).write_text(str(k))
    Path(f"parts/{k}.mark").touch()
    with closing(sqlite3.connect("k.db")) as link:
        link.execute(f"pragma user_version = {k}")


def numbered(x):
    return int(Path(f"parts/{x}.txt").read_text())


def from_database(_):
    with closing(sqlite3.connect("".join(["k", ".db"]))) as link:
        return link.execute("pragma user_version").fetchone()[0]


def remembering():
    read = cache(lambda: int(Path("k.txt").read_text()))
    read()
    return fl.range(2).map(lambda _: read())


def yielding():
    yield from map(numbered, range(2))


class Numbered:
    def __len__(self):
        return 2

    def __getitem__(self, i):
        return numbered(i)


READERS = {
    "computed name": lambda: fl.range(2).map(numbered),
    "threads": lambda: fl.range(2).map(numbered, 2).prefetch(),
    "processes": lambda: fl.range(2).map(
        lambda x: np.loadtxt(f"parts/{x}.txt"), workers="processes"
    ),
    "library": lambda: fl.range(2).map(lambda x: f"parts/{x}.txt").map(np.loadtxt),
    "listing": lambda: fl.range(2).map(lambda _: len(os.listdir("par" + "ts")) - 2),
    "database": lambda: fl.range(2).map(from_database),
    "read earlier": remembering,
    "generator": lambda: fl.from_generator(yielding),
    "returned list": lambda: fl.from_generator(lambda: [numbered(0), numbered(1)]),
    "sequence": lambda: fl.from_sequence(Numbered()),
    "filter": lambda: fl.range(3).filter(lambda x: x == numbered(0)).repeat(2),
    "earlier cache": lambda: fl.range(2).map(numbered).materialize("first").map(abs),
}


@pytest.mark.parametrize("build", READERS.values(), ids=READERS)
def test_a_file_that_a_function_opens_counts(build):
    put(1)
    build()  # An earlier cache is then warm.
    first = filled(build())
    assert filled(build()) == first
    put(2)
    assert (first[0], filled(build())[0]) == ([1, 1], [2, 2])


@pytest.mark.parametrize("name", ["k.png", "{}.png", "masks/{}.png"])
def test_a_file_that_native_code_opens_counts(name):
    cv2 = pytest.importorskip("cv2")
    os.mkdir("masks")
    rows = fl.range(1).map(lambda x: cv2.imread(name.format(x)).max())
    for k in (1, 2):
        cv2.imwrite(name.format(0), np.full((2, 2), k, np.uint8))
        first = filled(rows)
        assert first[0] == [k]
        assert filled(rows) == first


def test_a_program_that_runs_while_it_is_imported(monkeypatch):
    Path("job.py").write_text(
        "import feedline as fl, pathlib\n"
        "rows = fl.range(2).map(lambda x: pathlib.Path(f'parts/{x}.txt').read_text())\n"
        "seen = list(rows.cache('kept'))"
    )
    monkeypatch.syspath_prepend(".")
    for k in "12":
        put(k)
        assert importlib.import_module("job").seen == [k, k]
        del sys.modules["job"]


def test_a_file_that_appears_or_goes_counts():
    rows = fl.range(1).map(lambda _: os.path.exists("flag"))
    assert filled(rows)[0] == [False]
    Path("flag").touch()
    assert filled(rows)[0] == [True]
    os.remove("flag")
    assert filled(rows)[0] == [False]


@pytest.mark.parametrize("streams", [False, True])
def test_rows_from_before_a_file_changed_are_not_kept(streams):
    put(1)
    rows = fl.range(20).map(lambda x: numbered(x % 2))
    cached = (rows.filter(bool) if streams else rows).cache("kept")
    list(islice(cached, 5))
    put(2)
    assert list(cached) == [2] * 20


def test_files_that_are_no_input_do_not_count():
    options = Namespace(scale=2, checkpoint="model.bin", log="calls.log")

    def logging(x):
        with open(options.log, "a") as log:
            log.write("called\n")
        Path(scratch := f"scratch-{x}").write_text(str(x))
        return int(Path(scratch).read_text()) * options.scale

    for run in range(3):
        Path("model.bin").write_text("weights" * run)
        put(run)
        later = fl.range(3).map(logging).cache("kept").map(lambda x: x + numbered(0))
        assert list(later) == [run, 2 + run, 4 + run]
    assert Path("calls.log").read_text().count("called") == 3


NAME, PREFIX, ENVIRONMENT = "LOADER_SCALE", "LOADER", os.environ


@pytest.mark.parametrize(
    "read",
    [
        lambda: os.environ[NAME],
        lambda: ENVIRONMENT.get("LOADER_SCALE"),
        lambda name=NAME: os.getenv(name),
        lambda: os.getenv(f"{PREFIX}_SCALE"),
        lambda: os.getenv("loader_scale".upper()),
        lambda: os.path.expandvars("${LOADER_SCALE}"),
        lambda: next(text for name, text in os.environ.items() if name.startswith("LOADER_")),
    ],
)
def test_an_environment_variable_counts_however_it_is_named(read, monkeypatch):
    rows = fl.range(1).map(lambda _: int(read()))
    monkeypatch.setenv(NAME, "1")
    first = filled(rows)
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    assert filled(rows) == first
    monkeypatch.setenv(NAME, "2")
    assert (first[0], filled(rows)[0]) == ([1], [2])


def test_a_name_that_looks_like_a_line_of_code_counts():
    names = ["seen at train.py:1", "seen at train.py:2"]
    table = fl.from_arrays({"x": [0], names[0]: [1], names[1]: [2]})
    for k, name in enumerate(names, 1):
        assert table.as_supervised(name, features=["x"]).cache("kept").peek()[1] == k


def test_code_that_never_runs_is_no_obstacle(monkeypatch):
    Path("exiting.py").write_text("raise SystemExit('needs arguments')")
    monkeypatch.syspath_prepend(".")

    class Steps:
        report = sys.stdin

        def __call__(self, x):
            return x + 1

        def from_config(self, text):
            import exiting

            return eval(text), globals()[text], exiting, fl.read_csv(text)

    steps = Steps()
    assert filled(fl.range(2).map(steps))[0] == [1, 2]
    with pytest.raises(fl.PlanError, match="from_config calls eval"):
        fl.range(2).map(lambda x: steps.from_config(x)).cache("kept")


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("shuffle", lambda: fl.range(5).shuffle(seed=0)),
        ("range", lambda: fl.range(5)),
        ("skip", lambda: fl.range(2).flat_map(lambda _: fl.range(5).skip(1))),
        (
            "RandomFlip",
            lambda: fl.from_arrays(np.ones((1, 2, 2, 3), "u1")).augment(
                None, fl.image.RandomFlip(), seed=0
            ),
        ),
    ],
)
def test_the_revision_of_a_step_counts(name, build, monkeypatch):
    first = filled(build())
    monkeypatch.setitem(REVISIONS, "padded_batch", 99)
    assert filled(build()) == first
    monkeypatch.setitem(REVISIONS, name, 99)
    assert filled(build())[1] != first[1]


# Its finder would come before PYTHONPATH.
WITHOUT_EDITABLE_INSTALL = """
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in finder.__module__]
"""

PIPELINES = """
import json, os, numpy as np, feedline as fl

table = fl.read_csv("t.csv")
images = fl.from_arrays({"image": np.ones((2, 4, 4, 3), "u1")})
words = fl.from_sequence([np.arange(n) for n in range(1, 9)])
for name, rows in {
    "csv": table.select("a", "b").as_supervised("b").batch(2).unbatch(),
    "encode": table.encode(fl.Encoder.fit(table)),
    "stream": fl.read_csv("t.csv", streaming=True).shuffle(4, seed=0).enumerate(),
    "split": table.split(test=0.5).test.shuffle(seed=1).repeat(2).take(5),
    "windows": fl.range(30).windows(3).split(test=0.3).train,
    "mix": fl.mix([fl.range(3), fl.range(4)], seed=0).concatenate(fl.range(2)),
    "zip": fl.zip(fl.range(3), fl.range(3)).filter(max).materialize().skip(1),
    "padded": words.padded_batch(2),
    "buckets": words.bucket_by_sequence_length(max_tokens=16),
    "pack": words.pack(8),
    "images": images.augment("image", fl.image.RandomFlip(), seed=0),
    "inner": fl.range(3).interleave(lambda n: fl.range(n).map(lambda x: -x)),
    "parquet": fl.read_parquet("t.parquet"),
    "jsonl": fl.read_jsonl("t.jsonl"),
    "rank": fl.range(8).batch(4).distribute(rank=1, world_size=2),
}.items():
    kept = [rows.materialize(f"kept/{name}") for _ in range(2)]
    assert len(os.listdir(f"kept/{name}")) == 1, f"reading {name} changed its fingerprint"
print(json.dumps([fl.__file__, {name: os.listdir(f"kept/{name}") for name in os.listdir("kept")}]))
"""


@pytest.mark.slow
def test_neither_an_edit_to_feedline_nor_a_moved_line_refills_a_cache(tmp_path):
    Path("t.csv").write_text("a,b,c\n" + "".join(f"{i},{i % 2},w{i % 3}\n" for i in range(8)))
    Path("t.jsonl").write_text('{"a": 1}\n')
    pytest.importorskip("pandas").read_csv("t.csv").to_parquet("t.parquet")
    shutil.copytree(Path(fl.__file__).parent, "later/feedline")
    for file in Path("later").rglob("*.py"):
        edited = file.read_text().replace(fl.__version__, "99.0").replace("Shuffle(", "Shuffle (")
        file.write_text(f"# Edited.\n{edited}")
    runs = []
    for lines, folder in enumerate([Path(fl.__file__).parents[1], tmp_path / "later"]):
        Path("train.py").write_text(WITHOUT_EDITABLE_INSTALL + "\n" * lines + PIPELINES)
        environment = {**os.environ, "PYTHONPATH": str(folder)}
        runs.append(
            json.loads(subprocess.check_output([sys.executable, "train.py"], env=environment))
        )
        assert Path(runs[-1][0]).is_relative_to(folder)
    assert runs[0][1] == runs[1][1]


def test_a_cache_of_version_1_is_replaced():
    rows = fl.range(3).map(abs)
    name = filled(rows)[1]
    shutil.rmtree("kept")
    old, other = (f"feedline-v1-{slot}-{'0' * 32}" for slot in (name.split("-")[2], "f" * 16))
    for folder in (old, other):
        shutil.copytree(Path(__file__).parent / "samples/columns", Path("kept", folder))
    assert list(rows.cache("kept")) == [0, 1, 2]
    assert sorted(os.listdir("kept")) == [other, name]


@pytest.mark.slow
def test_a_cache_stays_while_another_job_reads_it():
    script = (
        "import feedline as fl\n"
        "rows = fl.range(3).map(lambda x: x + 7).materialize('kept')\n"
        "print(flush=True); input(); print(*rows, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as job:
        job.stdout.readline()
        (theirs,) = Path("kept").glob("*/shared.bin")
        assert list(fl.range(3).map(lambda x: x + 1).cache("kept")) == [1, 2, 3]
        assert theirs.exists()
        print(file=job.stdin, flush=True)
        assert job.stdout.readline() == "7 8 9\n"
        job.kill()
    assert filled(fl.range(3).map(lambda x: x + 2))[0] == [2, 3, 4]
    assert len(os.listdir("kept")) == 1


def test_two_datasets_of_one_program_share_a_folder():
    both = [fl.range(3).map(fn).materialize("kept") for fn in (abs, np.negative)]
    assert [list(rows) for rows in both] == [[0, 1, 2], [0, -1, -2]]
    assert len(os.listdir("kept")) == 2


def test_no_secret_reaches_the_folder(monkeypatch):
    monkeypatch.setenv("LOADER_TOKEN", "hunter2")

    def fetch(x):
        if x == 1:
            open(f"https://me:{os.environ['LOADER_TOKEN']}@example.invalid/x").close()
        return x

    with pytest.warns(fl.FeedlineWarning, match="FileNotFoundError"):
        assert list(fl.range(3).map(fetch, on_error="skip").cache("kept")) == [0, 2]
    assert not any(b"hunter2" in file.read_bytes() for file in Path("kept").glob("*/*"))


def test_a_file_that_a_function_only_looks_for():
    def label(number):
        path = Path(f"labels/{number}.txt")
        return path.read_text() if path.exists() else ""

    Path("labels").mkdir()
    Path("labels/0.txt").write_text("a")
    assert list(fl.range(2).map(label).cache("kept")) == ["a", ""]
    Path("labels/1.txt").write_text("b")
    assert list(fl.range(2).map(label).cache("kept")) == ["a", "b"]


def test_a_change_that_is_only_in_sqlite_s_log():
    def value(_):
        with closing(sqlite3.connect("values.db")) as reader:
            return reader.execute("select a from t").fetchone()[0]

    with closing(sqlite3.connect("values.db")) as writer:
        writer.executescript("pragma journal_mode=wal; create table t(a); insert into t values(1)")
        assert list(fl.range(1).map(value).cache("kept")) == [1]
        writer.executescript("update t set a=2")
        assert list(fl.range(1).map(value).cache("kept")) == [2]
