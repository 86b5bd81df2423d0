"""Installs the committed tree as users do, each time in a new environment, and runs the main job.

python -m tests.package.installs [NUMBER...]

It needs git, a C++ compiler, a package index, and Python 3.11 and 3.13 on PATH or in pyenv.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

ROOT = Path(__file__).parents[2]


class Case(NamedTuple):
    source: Literal["wheel", "sdist", "git"]
    python: str
    versions: Literal["newest", "oldest"]
    has_compiler: bool


# Each source meets both Pythons, old and new libraries, and both kinds of machine.
CASES = [
    Case("wheel", "3.13", "newest", True),
    Case("wheel", "3.11", "oldest", False),
    Case("sdist", "3.11", "oldest", True),
    Case("sdist", "3.13", "newest", False),
    Case("git", "3.11", "newest", True),
    Case("git", "3.11", "oldest", False),
    Case("git", "3.13", "newest", False),
]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def interpreter(version):
    name = f"python{version}"
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for path in filter(None, [shutil.which(name), *pyenv.glob(f"versions/*/bin/{name}")]):
        with suppress(RuntimeError):  # pyenv has a shim for versions that are not active too.
            return run(path, "-c", "import sys; print(sys.executable)")
    raise RuntimeError(f"There is no {name} on PATH or in {pyenv}.")


def oldest(requirements):
    return [requirement.replace(">=", "==") for requirement in requirements]


class Machine:
    """A new environment, outside the checkout."""

    def __init__(self, folder, python, *, has_compiler):
        self.folder, self.scripts = folder, folder / "venv/bin"
        run(interpreter(python), "-m", "venv", folder / "venv")
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PYTHON", "FEEDLINE_"))
        }
        if has_compiler:
            self.env["PATH"] = f"{self.scripts}{os.pathsep}{self.env['PATH']}"
        else:
            (self.scripts / "git").symlink_to(shutil.which("git"))
            # CMake looks in /usr/bin whatever PATH says.
            absent = str(folder / "no-compiler")
            self.env.update(PATH=str(self.scripts), CC=absent, CXX=absent)

    def python(self, *arguments, cwd=None):
        return run(self.scripts / "python", *arguments, cwd=cwd or self.folder, env=self.env)

    def install(self, *arguments):
        # pip's cache could hand over a wheel that another case built.
        self.python("-m", "pip", "install", "--no-compile", "--no-cache-dir", *arguments)


def try_case(case, clone, sdist, folder):
    machine = Machine(folder, case.python, has_compiler=case.has_compiler)
    settings = tomllib.loads((clone / "pyproject.toml").read_text("utf-8"))
    project, options = settings["project"], []
    if case.versions == "oldest":
        options = oldest(project["dependencies"])
        if case.has_compiler:
            machine.install(*oldest(settings["build-system"]["requires"]), "cmake", "ninja")
            options.append("--no-build-isolation")

    source = f"git+{clone.as_uri()}" if case.source == "git" else sdist.result()
    if case.source == "wheel":
        machine.python("-m", "pip", "wheel", "--no-deps", "--no-cache-dir", source)
        (source,) = folder.glob("*.whl")
    machine.install(source, *options)
    job = shutil.copy(clone / "tests/package/main_job.py", folder)
    yield machine.python(job, "--native" if case.has_compiler else "--twins")

    if case.versions == "oldest" and case.has_compiler:
        extras = [project["optional-dependencies"][name] for name in ("audio", "image", "video")]
        machine.install(*oldest(chain(project["dependencies"], *extras)), *TEST_TOOLS)
        tests = [f"tests/{part}" for part in PARTS_WITH_DEPENDENCIES]
        summary = machine.python("-m", "pytest", "-q", "-m", "not slow", *tests, cwd=clone)
        yield f"with the oldest extras: {summary.splitlines()[-1]}"


TEST_TOOLS = [
    "aiohttp",
    "h5py",
    "huggingface-hub",
    "hypothesis",
    "ml-dtypes",
    "pandas",
    "polars",
    "psutil",
    "pytest",
    "pytest-timeout",
    "requests",
    "scikit-learn",
]
PARTS_WITH_DEPENDENCIES = [
    "formats",
    "ops/decoding",
    "ops/images",
    "package",
    "runtime/executors",
    "storage",
]


def built_sdist(clone, folder):
    builder = Machine(folder, CASES[0].python, has_compiler=True)
    builder.install("build")
    builder.python("-m", "build", "--sdist", "--outdir", folder, clone)
    (sdist,) = folder.glob("*.tar.gz")
    return sdist


def succeeds(number, clone, sdist):
    case = CASES[number - 1]
    title = (
        f"{number}. {case.source}, {case.versions}, {'a' if case.has_compiler else 'no'} compiler"
    )
    try:
        for line in try_case(case, clone, sdist, clone.with_name(str(number))):
            print(f"{title}: {line}", flush=True)
    except RuntimeError as error:
        print(f"{title}: {error}", flush=True)
        return False
    return True


def main(*chosen):
    numbers = [int(number) for number in chosen] or range(1, len(CASES) + 1)
    # Side by side, since each spends much of its time on downloads.
    with tempfile.TemporaryDirectory() as top, ThreadPoolExecutor(len(numbers) + 1) as pool:
        clone = Path(top, "clone")
        run("git", "clone", ROOT, clone)
        sdist = pool.submit(built_sdist, clone, Path(top, "builder"))
        results = list(pool.map(lambda number: succeeds(number, clone, sdist), numbers))
    return 0 if all(results) else f"{results.count(False)} of {len(results)} installs failed."


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
