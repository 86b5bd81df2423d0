"""A cache on disk is rebuilt when anything behind it changes, and only then."""

import json
import os
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest

import feedline as fl

# Each defines `f`, which adds NUMBER.
FUNCTIONS = {
    "code": "f = lambda x: x + NUMBER",
    "inner code": "def f(x): return sum(x + NUMBER for _ in 'a')",
    "default": "def f(x, k=NUMBER): return x + k",
    "keyword default": "def f(x, *, k=NUMBER): return x + k",
    "closure": "f = (lambda k: lambda x: x + k)(NUMBER)",
    "global": "k = {'a': [NUMBER], 'b': {'p', 'q', 'r', (1, 'z')}}\nf = lambda x: x + k['a'][0]",
    "deep in an array": "k = np.zeros(10**5, int); k[77_777] = NUMBER\nf = lambda x: x + k.sum()",
    "helper": "def h(): return NUMBER\ndef g(n): return g(n - 1) if n else h()\n"
    "f = lambda x: x + g(2)",
    "partial": "f = functools.partial(np.add, NUMBER)",
    "attribute of a function": "def f(x): return x + f.k\nf.k = NUMBER",
    "bound method": "class A:\n def g(self, x): return x + self.k\na = A(); a.k = NUMBER; f = a.g",
    "builtin method": "g = {0: NUMBER}.get\nf = lambda x: x + g(0)",
    "base class": "class A(abc.ABC):\n @property\n def k(self): return NUMBER\n"
    "class B(A):\n def __call__(self, x): return x + self.k\nf = B()",
    "slots": "@dataclasses.dataclass(slots=True)\nclass A: k: int\na = A(NUMBER)\n"
    "f = lambda x: x + a.k",
    "enum": "class A(enum.Enum): K = NUMBER\nf = lambda x: x + A.K.value",
    "lru_cache": "@functools.cache\ndef g(): return NUMBER\nf = lambda x: x + g()",
    "decorator": "def d(g): return functools.wraps(np.add)(lambda x: g(x))\n"
    "f = d(lambda x: x + NUMBER)",
    "singledispatch": "f = functools.singledispatch(abs)\n"
    "f.register(np.integer, lambda x: x + NUMBER)",
    "vectorize": "f = np.vectorize(lambda x: x + NUMBER)",
    "pattern": "p = re.compile('NUMBER')\nf = lambda x: x + int(p.pattern)",
    "dataset": "d = fl.range(NUMBER)\nf = lambda x: x + len(d)",
    "environment": "os.environ['K'] = 'NUMBER'\nf = lambda x: x + int(os.environ['K'])",
    "module": "import mine\nf = lambda x: x + mine.k()",
    "module passed on": "import mine\ndef g(m): return m.k()\nf = lambda x: x + g(mine)",
    "computed attribute": "import mine\nf = lambda x: x + getattr(mine, 'K'.lower())()",
    "import inside": "def f(x):\n from package import part\n return x + part.k()",
    "table": "import pandas\nt = pandas.DataFrame({'k': [NUMBER], 's': ['a']})\n"
    "f = lambda x: x + t['k'].to_numpy()[0]",
}
RUNNER = """
import json, os, sys
import feedline as fl

results = {}
for name, source in json.load(open("functions.json")).items():
    names = {"__name__": "__main__"}
    exec("import abc, dataclasses, enum, functools, os, re, numpy as np, feedline as fl", names)
    exec(compile("\\n" * int(sys.argv[1]) + source, "user.py", "exec"), names)
    rows = fl.range(3).map(names["f"]).cache(os.path.join("cache", name))
    results[name] = [rows.to_numpy().tolist(), os.listdir(os.path.join("cache", name))]
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Three processes: as written, moved to other lines, and edited."""
    folder, results = tmp_path_factory.mktemp("user"), []
    (folder / "package").mkdir()
    for moved, number in enumerate("112"):
        edited = {name: text.replace("NUMBER", number) for name, text in FUNCTIONS.items()}
        (folder / "functions.json").write_text(json.dumps(edited))
        (folder / "run.py").write_text("\n" * moved + RUNNER)
        for module in ("mine.py", "package/part.py"):
            (folder / module).write_text("\n" * moved + f"def k(): return {number}")
        done = subprocess.run(
            [sys.executable, "-B", "run.py", str(moved)],
            cwd=folder,
            env={**os.environ, "PYTHONHASHSEED": str(moved)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        results.append(json.loads(done.stdout))
    return results


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_edit_rebuilds_and_a_new_process_does_not(runs, name):
    first, moved, edited = (run[name] for run in runs)
    assert first == moved
    assert (first[0], edited[0]) == ([1, 2, 3], [2, 3, 4])
    assert len(edited[1]) == 1, "the old entry was not removed"


@pytest.fixture
def entry(tmp_path):
    """The name of the entry that a dataset makes."""
    folders = (tmp_path / f"cache{number}" for number in range(99))

    def name_of(dataset, **options):
        dataset.materialize(folder := next(folders), **options)
        return os.listdir(folder)[0]

    return name_of


def test_every_value_of_an_array_counts(entry):
    x = np.zeros((5000, 4))
    names = [entry(fl.from_arrays(x)), entry(fl.from_arrays(np.asfortranarray(x)))]
    x[3333, 2] = 1e-300
    assert names[0] == names[1] != entry(fl.from_arrays(x))
    rows = [np.arange(3)] * 999
    assert entry(fl.from_sequence(rows)) != entry(fl.from_sequence([*rows[1:], np.ones(3, int)]))


def test_every_argument_of_a_step_counts(entry):
    steps = [
        lambda ds: ds,
        lambda ds: ds.take(5),
        lambda ds: ds.skip(5),
        lambda ds: ds.shuffle(seed=0),
        lambda ds: ds.shuffle(seed=1),
        lambda ds: ds.batch(3),
        lambda ds: ds.batch(3, True),
        lambda ds: ds.subset([1, 2]),
        lambda ds: ds.subset([1, 3]),
        lambda ds: ds.split(test=0.5).test,
        lambda ds: ds.split(test=0.5).train,
        lambda ds: ds.windows(3),
        lambda ds: ds.windows(3, step=2).split(test=1).train,
        lambda ds: ds.map(abs, spec=fl.Spec((), "int32")),
        lambda ds: ds.map(abs, spec=fl.Spec((), "int16")),
        lambda ds: fl.mix([ds, ds], [1, 2], seed=0),
        lambda ds: fl.mix([ds, ds], [1, 3], seed=0),
        lambda ds: ds.interleave(fl.range, 2),
        lambda ds: ds.interleave(fl.range, 3),
        lambda ds: ds.cache(),
        lambda ds: fl.from_generator(lambda: (x for x in range(3))),
    ]
    datasets = [step(fl.range(20)) for step in steps]
    names = list(map(entry, datasets))
    assert len({name[-32:] for name in names}) == len(steps)
    assert list(map(entry, datasets)) == names, "reading a dataset changed its fingerprint"


def test_workers_prefetch_and_lines_do_not_count(entry):
    plain = fl.range(9).windows(2).map(abs).unbatch().interleave(fl.range)
    busy = fl.range(9).windows(2).map(abs, 2, workers="threads").prefetch(2).unbatch()
    assert entry(plain) == entry(busy.interleave(fl.range, num_parallel_calls=2))


def edit_in_secret(file, old, new):
    """Keeps the size and the time of modification."""
    status = file.stat()
    file.write_bytes(file.read_bytes().replace(old, new))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "read",
    [
        fl.read_csv,
        lambda file: fl.read_csv(file, streaming=True),
        lambda file: fl.from_arrays([str(file)]).flat_map(fl.read_csv),
        lambda file: fl.from_sequence([file]).interleave(lambda name: fl.read_csv(name)),
    ],
)
@pytest.mark.parametrize("memory", ["0", "10000000"])
def test_source_files_count(tmp_path, read, entry, memory, monkeypatch):
    monkeypatch.setenv("FEEDLINE_MEMORY_BYTES", memory)
    (file := tmp_path / "a.csv").write_text("x,y\n" + "".join(f"{i},a\n" for i in range(9000)))
    assert entry(read(file)) == entry(read(file))
    assert read(file).cache(tmp_path / "cache").to_numpy()["x"][2345] == 2345
    edit_in_secret(file, b"2345", b"7777")
    assert read(file).cache(tmp_path / "cache").to_numpy()["x"][2345] == 7777


def test_a_readers_options_count(tmp_path, entry):
    (file := tmp_path / "a.csv").write_text("x,y\n1,7\n2,8\n")
    for streaming in (False, True):
        plain = fl.read_csv(file, streaming=streaming)
        assert entry(plain) != entry(fl.read_csv(file, streaming=streaming, missing=["7"]))


def test_a_librarys_version_counts(entry, monkeypatch):
    rows = fl.range(3).map(lambda x: np.sqrt(x))
    before = entry(rows)
    monkeypatch.setattr(np, "__version__", np.__version__ + "+1")
    assert entry(rows) != before


@pytest.mark.slow
def test_a_models_weights_count(entry):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(1, 1)
    rows = fl.range(3).map(lambda x: model(torch.ones(1) * int(x)))
    before = entry(rows)
    assert entry(rows) == before
    model.bias.data += 1
    assert entry(rows) != before


@pytest.mark.parametrize("streams", [False, True])
def test_rows_from_before_a_value_changed_are_not_kept(tmp_path, streams):
    settings = {"k": 1}

    def build():
        rows = fl.range(20).map(lambda x: x + settings["k"])
        return (rows.filter(bool) if streams else rows).cache(tmp_path)

    cached = build()
    unfinished = iter(cached)
    list(islice(unfinished, 10))
    settings["k"] = 2
    cached.peek()
    list(unfinished)
    settings["k"] = 1
    assert list(build()) == list(range(1, 21))
    settings["k"] = 2
    assert list(cached) == list(range(2, 22))


def test_what_cannot_be_known_needs_a_version(tmp_path, entry):
    (tmp_path / "0.csv").write_text("x\n1\n")
    with open(tmp_path / "0.csv") as handle:
        for rows, cause in [
            (
                fl.range(1).map(lambda x: handle.tell()),
                r"map\(<lambda>\) at .* > handle holds a Te",
            ),
            (fl.range(1).map(lambda x: eval("1")), r"calls eval\(\)"),
            (fl.range(1).map(np.frompyfunc(lambda x: x, 1, 1)), "holds a ufunc"),
            (fl.range(1).flat_map(lambda i: fl.read_csv(tmp_path / f"{i}.csv")), "calls read_csv"),
        ]:
            with pytest.raises(fl.PlanError, match=f"(?s){cause}.*Pass version="):
                rows.cache(tmp_path / "cache")
            assert entry(rows, version=1) == entry(rows, version="1") != entry(rows, version=2)
            assert list(rows.cache())


def test_a_version_does_not_hide_an_edit(entry):
    rows = fl.range(3)
    assert entry(rows.map(lambda x: x + 1), version=1) != entry(
        rows.map(lambda x: x + 2), version=1
    )
