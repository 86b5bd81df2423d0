"""Runs `feedline check`, for real or on forks of one process that has imported the frameworks."""

import io
import json
import os
import runpy
import subprocess
import sys
import textwrap
import traceback
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from feedline import cli
from feedline._script import command

SCRIPTS = Path(__file__).with_name("scripts")


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def report(self):
        assert self.status in (0, 1), self.err
        return json.loads(self.out)

    @property
    def codes(self):
        return [finding["code"] for finding in self.report["findings"]]

    def text_of(self, code):
        found = [f for f in self.report["findings"] if f["code"] == code]
        assert found, self.out
        assert self.status == any(f["severity"] == "error" for f in self.report["findings"])
        return f"{found[0]['message']}\n  {found[0]['fix']}"

    def assert_clean(self, *, with_model=True):
        assert (self.status, self.codes) == (0, []), self.out
        assert not [line for line in self.report["not_checked"] if "The content" in line], self.out
        assert ("The model takes a batch of train." in self.report["sampled"]) == with_model, (
            self.out
        )


def written(*pieces, name="train.py"):
    Path(name).write_text("".join(textwrap.dedent(piece).lstrip("\n") for piece in pieces))
    return Path(name)


def line_of(script, text):
    lines = Path(script).read_text().splitlines()
    return f"{Path(script).name}:{next(n for n, line in enumerate(lines, 1) if text in line)}"


def fresh(*arguments, **environment):
    """As a user runs it."""
    done = subprocess.run(
        [sys.executable, "-m", "feedline", "check", *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


class Server:
    """Stands in for starting Python anew, which would import a framework for each script."""

    def __init__(self, modules, environment):
        self.process = subprocess.Popen(
            [sys.executable, __file__, *modules],
            env=command._environment("") | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __call__(self, script, *arguments, options=(), as_json=True):
        out, err = io.StringIO(), io.StringIO()
        with (
            mock.patch.object(command, "_run", self._run),
            redirect_stdout(out),
            redirect_stderr(err),
        ):
            status = cli.main(["check", *["--json"] * as_json, *options, str(script), *arguments])
        return Outcome(status, out.getvalue(), err.getvalue())

    def _run(self, call, settings, as_json):
        log = Path(json.loads(settings)["folder"], "log")
        print(json.dumps([call[2:], settings, os.getcwd(), str(log)]), file=self.process.stdin)
        self.process.stdin.flush()
        status = int(self.process.stdout.readline())
        print(log.read_text(), file=sys.stderr)
        return status

    def close(self):
        self.process.communicate()


def _serve():
    for module in sys.argv[1:]:
        import_module(module)
    for request in sys.stdin:
        if (child := os.fork()) == 0:
            _be_the_script(*json.loads(request))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


def _be_the_script(argv, settings, folder, log):
    os.setsid()
    os.chdir(folder)
    os.environ.update(FEEDLINE_CHECK=settings, FEEDLINE_CHECK_GROUP=str(os.getpid()))
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    sys.argv, sys.path[0] = argv, os.path.dirname(os.path.abspath(argv[0]))
    try:
        runpy.run_path(argv[0], run_name="__main__")
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    _serve()
