"""Worker processes draw distinct numbers, and run the code and the settings of their parent."""

import importlib
import os
import random
import sys
import threading
import time
from textwrap import dedent

import numpy as np
import pytest

import feedline as fl

pytestmark = pytest.mark.slow

PROCESSES = {"num_parallel_calls": 2, "workers": "processes"}
HEAD = "import dataclasses, enum, functools, os, random, sqlite3, threading, numpy as np\n"


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    """Writes a module of the user's, and imports it unless that is to be left to others."""
    folder, names = tmp_path_factory.mktemp("modules"), []

    def written(source, name=None, load=True):
        names.append(name := name or f"feedline_steps_{len(names)}")
        (folder / f"{name}.py").write_text(HEAD + dedent(source))
        importlib.invalidate_caches()
        return importlib.import_module(name) if load else None

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setattr(sys, "dont_write_bytecode", True)
        patch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        yield written
    for name in names:
        sys.modules.pop(name, None)


def results(fn, epochs=1):
    """Slow enough for both workers to get rows."""
    rows = fl.range(24).map(lambda x: time.sleep(0.002) or fn(x), **PROCESSES)
    return [value.item() for _ in range(epochs) for value in rows]


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (np.random.default_rng, lambda rng: rng.random()),
        (np.random.default_rng, lambda rng: rng.spawn(1)[0].random()),
        (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda rng: rng.normal()),
        (np.random.RandomState, lambda rng: rng.normal()),
        (random.Random, lambda rng: rng.gauss()),
    ],
)
def test_a_held_generator_never_repeats(make, draw):
    held = {"deep": [make(0)]}
    assert len(set(results(lambda _: draw(held["deep"][0]), epochs=2))) == 48


DRAWS = {
    "numpy's": "np.random.seed(0)\ndef f(_): return np.random.rand()",
    "python's": "random.seed(0)\ndef f(_): return random.random()",
    "the module's": "RNG = np.random.default_rng(0)\ndef f(_): return RNG.random()",
    "a default": "def f(_, rng=random.Random(0)): return rng.random()",
    "memoized": "rng = functools.cache(lambda: random.Random(0))\ndef f(_): return rng().random()",
    "a thread's": """
        local = threading.local()
        def f(_):
            if not hasattr(local, "rng"):
                local.rng = np.random.default_rng(0)
            return local.rng.random()
    """,
    "seldom": "RNG = random.Random(0)\ndef f(x): return RNG.random() if x > 9 else random.random()",
    "imported late": "def f(_):\n import seeding\n return np.random.rand()",
}


@pytest.mark.parametrize("source", DRAWS.values(), ids=DRAWS)
def test_a_generator_of_a_module_never_repeats(source, write):
    if "seeding" in source:
        write("np.random.seed(0)", "seeding", load=False)
    assert len(set(results(write(source).f, epochs=2))) == 48


def test_torch_and_opencv_never_repeat(run_script, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "seeded.py").write_text("import cv2, torch\ntorch.manual_seed(0)\n")
    assert run_script("""
        import cv2, seeded, torch
        held = {"generator": torch.Generator().manual_seed(1)}
        torch.set_default_dtype(torch.float64)
        def draw(_):
            time.sleep(0.005)
            own = torch.rand((), generator=held["generator"])
            return own, seeded.torch.rand(()), cv2.randu(np.zeros(1), 0, 1).item()
        ds = fl.range(40).map(draw, 2, workers="processes")
        draws = [column for _ in range(2) for column in ds.to_numpy()]
        print(len(set(np.concatenate(draws))), draws[0].dtype)
    """) == ["240", "float64"]


def test_what_a_function_derives_from_a_seed_is_the_same_in_every_worker():
    class Projection:
        rng, table = np.random.default_rng(0), None

        def __call__(self, x):
            if self.table is None:
                self.table = self.rng.random(24)
            return self.table[x]

    assert results(Projection()) == np.random.default_rng(0).random(24).tolist()
    base = np.random.PCG64(0)
    for pure in (
        lambda x: np.random.Generator(base.jumped(int(x))).random(),
        lambda x: random.seed(int(x)) or random.random(),
    ):
        assert results(pure) == list(map(pure, range(24)))


# Each gives 1 as it is written, and `k` after its second part.
SETTINGS = {
    "variable": ("K = 1\ndef f(_): return K", "m.K = k"),
    "through a helper": ("K = 1\ndef g(): return K\ndef f(_): return g()", "m.K = k"),
    "new variable": ("def f(_): return K", "m.K = k"),
    "in place": ("A = {'a': np.ones(9, int)}\ndef f(_): return A['a'][8]", "m.A['a'][8] = k"),
    "class": ("class C:\n K = 1\n def __call__(self, _): return self.K\nf = C()", "m.C.K = k"),
    "base": (
        "class B:\n K = 1\n @property\n def k(self): return self.K\n"
        "class C(B):\n def g(self, _): return super().k\nf = C().g",
        "m.B.K = k",
    ),
    "dataclass": (
        "@dataclasses.dataclass\nclass C:\n k: int = 1\nc = C()\ndef f(_): return c.k",
        "m.c.k = k",
    ),
    "enum": ("E = enum.Enum('E', 'A B C')\ne = E.A\ndef f(_): return e.value", "m.e = m.E(k)"),
    "patched": ("def g(): return 1\ndef f(_): return g()", "m.g = lambda: k"),
    "default": ("def f(_, k=1): return k", "m.f.__defaults__ = (k,)"),
    "decorated": (
        "K = 1\ndef d(g): return functools.wraps(g)(lambda x: g(x))\n@d\ndef f(_): return K",
        "m.K = k",
    ),
    "memoized": ("K = 1\n@functools.cache\ndef f(_): return K", "m.K = k"),
    "beside a lock": (
        "class C:\n def __init__(self): self.lock, self.k = threading.Lock(), 1\n"
        "c = C()\ndef f(_): return c.k",
        "m.c.k = k",
    ),
    "dispatched": ("K = 1\n@functools.singledispatch\ndef f(_): return K", "m.K = k"),
    "in a table": (
        "class C: k = 1\nNONE, c = object(), C()\nT = {c: NONE, 'set': {'a', 'b', 'c', 'd'}}\n"
        "def f(_): return next(iter(T)).k * (T[c] is NONE)",
        "m.c.k = k",
    ),
    "other module": ("import config\ndef f(_): return config.K", "config.K = k"),
    "imported inside": ("def f(_):\n from config import K\n return K", "config.K = k"),
    "by getattr": ("import config\ndef f(_): return getattr(config, 'k'.upper())", "config.K = k"),
    "by vars": ("import config\ndef f(_): return vars(config)['k'.upper()]", "config.K = k"),
    "by globals": ("K = 1\ndef f(_): return globals()['k'.upper()]", "m.K = k"),
    "function by globals": (
        "K = 1\ndef step_0(): return K\ndef f(_): return globals()[f'step_{0}']()",
        "m.K = k",
    ),
    "by eval": ("K = 1\ndef f(_): return eval('K + 0')", "m.K = k"),
    "by sys.modules": ("import sys\nK = 1\ndef f(_): return sys.modules[__name__].K", "m.K = k"),
    "by import_module": (
        "import importlib\ndef f(_): return importlib.import_module('config').K",
        "config.K = k",
    ),
    "by a setter, beside a connection": (
        "class C:\n k, link = 1, None\n def set(self, k): self.k = k\n"
        " def open(self): self.link = self.link or threading.Lock()\n"
        "c = C()\ndef f(_): return c.open() or c.k",
        "m.c.set(k); m.f(0)",
    ),
}


@pytest.mark.parametrize(("source", "setting"), SETTINGS.values(), ids=SETTINGS)
def test_a_setting_made_at_run_time_reaches_the_workers(source, setting, write):
    config, module = write("K = 1", "config"), write(source)
    ds = fl.range(8).map(module.f, **PROCESSES)
    for k in (2, 3, 1):
        exec(setting, {"m": module, "config": config, "k": k})
        assert list(ds) == [k] * 8


def test_a_function_that_goes_by_value_finds_variables_by_their_names():
    script = {"__name__": "__main__", "lock": threading.Lock()}
    exec("def step(): return globals().get('k'.upper(), 1)\nf = lambda _: step()", script)
    exec("g = lambda _: globals()['s' + 'tep'.lower()]()", script)
    for script["K"] in (2, 3):
        assert set(results(script["f"]) + results(script["g"])) == {script["K"]}


# Each reads PATH at its first call, and again after its second part.
LAZY = {
    "variable": (
        "T = None\ndef f(_):\n global T\n if T is None: T = np.load(PATH)\n return T",
        "m.T = None",
    ),
    "dict": (
        "T = {}\ndef f(_):\n if not T: T[0] = np.load(PATH)\n return T[0]",
        "m.T.clear()",
    ),
    "memoized": ("g = functools.cache(np.load)\ndef f(_): return g(PATH)", "m.g.cache_clear()"),
    "memoized method": (
        "class C:\n @staticmethod\n @functools.cache\n def g(): return np.load(PATH)\n"
        "def f(_): return C.g()",
        "m.C.g.cache_clear()",
    ),
    "attribute": (
        "class C:\n @functools.cached_property\n def t(self): return np.load(PATH)\n"
        " def __call__(self, _): return self.t\nf = C()",
        "vars(m.f).clear()",
    ),
    "does not pickle": (
        "T = None\ndef f(_):\n global T\n T = T or (threading.Lock(), np.load(PATH))\n return T[1]",
        "m.T = None; m.f(0)",
    ),
    "attribute that does not pickle": (
        "class C:\n t = None\n def get(self):\n"
        "  self.t = self.t or (threading.Lock(), np.load(PATH))\n  return self.t[1]\n"
        "c = C()\ndef f(_): return c.get()",
        "m.c.t = None; k > 1 and m.f(0)",
    ),
}


@pytest.mark.parametrize(("source", "reset"), LAZY.values(), ids=LAZY)
def test_a_value_made_on_first_use_is_made_again_after_a_reset(source, reset, write, tmp_path):
    module = write(f"PATH = {str(tmp_path / 'k.npy')!r}\n{source}")
    ds = fl.range(8).map(module.f, **PROCESSES)
    for k in (1, 2, 3):
        np.save(module.PATH, k)
        exec(reset, {"m": module, "k": k})
        assert list(ds) == [k] * 8


def test_a_setting_that_only_the_inputs_methods_use(write):
    module = write("K = 1\nclass Sample:\n def value(self): return K")
    module.K = 2
    samples = fl.from_sequence([module.Sample()] * 3)
    assert list(samples.map(lambda sample: sample.value(), **PROCESSES)) == [2, 2, 2]


def test_what_a_module_opens_for_itself_stays_the_workers_own(write):
    module = write("""
        AT_IMPORT, MISSING = sqlite3.connect(":memory:"), object()
        opened, is_open = None, False
        class Model:
            def __init__(self):
                self.link, self.is_ready = None, False
            def __call__(self):
                if not self.is_ready:
                    self.link, self.is_ready = sqlite3.connect(":memory:"), True
                return self.link
        class InTwoSteps(Model):
            def connect(self):
                self.link = sqlite3.connect(":memory:")
            def __call__(self):
                if not hasattr(self, "has_connected"):
                    self.has_connected = self.connect() or True
                return self.link
        model, other = Model(), InTwoSteps()
        def f(x, default=MISSING):
            global opened, is_open
            if not is_open:
                opened, is_open = sqlite3.connect(":memory:"), True
            links = AT_IMPORT, opened, model(), other()
            return sum(c.execute("select 1").fetchone()[0] for c in links) + (default is MISSING)
    """)
    assert module.f(0) == 5
    assert set(results(module.f, epochs=2)) == {5}
    for link in (module.AT_IMPORT, module.opened, module.model.link, module.other.link):
        link.close()


def test_an_edit_counts_once_the_parent_has_reloaded_it(write):
    source = "g = lambda: {0}\nclass C:\n def h(_): return {0}\ndef f(_): return g() + C().h()"
    module = write(source.format(1), "changing")
    write(source.format(20), "changing", load=False)
    assert set(results(module.f)) == {2}, "a new worker reads the edited file"
    write("not Python", "changing", load=False)
    assert set(results(module.f)) == {2}, "a worker that is up keeps what it has"
    write("class B:\n k = 300\nclass C(B): pass\ndef f(_): return C().k", "changing", load=False)
    assert set(results(importlib.reload(module).f)) == {300}


def test_a_module_that_only_workers_import_is_read_again_after_an_edit(write):
    def late(_):
        import late

        return late.K

    for k in (1, 20):
        write(f"K = {k}", "late", load=False)
        assert set(results(late)) == {k}


def test_pillows_switches_reach_the_workers(monkeypatch):
    files = pytest.importorskip("PIL.ImageFile")
    for value in (True, False):
        monkeypatch.setattr(files, "LOAD_TRUNCATED_IMAGES", value)
        assert set(results(lambda _: files.LOAD_TRUNCATED_IMAGES)) == {value}


def test_workers_agree_on_the_hash_of_a_text():
    assert len(set(results(lambda _: os.getpid()))) == 2
    assert len(set(results(lambda _: hash("word")))) == 1


def test_every_kind_of_constant_reaches_the_workers():
    assert set(results(lambda x: len("abc"[:2]) + (x in {-1, -2}) + len((..., 1j)))) == {4}
