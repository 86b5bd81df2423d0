"""The `feedline` command."""

import argparse
import ast
import json
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from feedline._cli.inspection import as_text, inspection
from feedline._cli.source import READERS, Source, source_at
from feedline._cli.verification import verified
from feedline._core.length import length_text
from feedline.errors import DataError, FeedlineError, printable

__all__ = ["main"]

_DAMAGED, _MISUSED = 1, 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status: 1 for damaged data, 2 for a wrong call."""
    given = _parser().parse_args(arguments)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(_shown(message), file=sys.stderr)
            source = source_at(given.paths, given.format, dict(given.option))
            status = _verify(source) if given.command == "verify" else _inspect(source, given)
        sys.stdout.flush()
    except FeedlineError as error:
        print(_shown(error), *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return _DAMAGED if isinstance(error, DataError) else _MISUSED
    except BrokenPipeError:
        # Python would try again to flush at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _DAMAGED
    return status


def _inspect(source: Source, given: argparse.Namespace) -> int:
    found = inspection(source, given.rows)
    print(json.dumps(found, indent=2, allow_nan=False) if given.json else as_text(found))
    return 0


def _verify(source: Source) -> int:
    findings = verified(source)
    for line in findings.damage:
        print(line)
    verdict = f"damage in {length_text(len(findings.damage), 'places')}"
    rows = length_text(findings.rows, "rows")
    print(f"Read {rows} as {source.format}: {verdict if findings.damage else 'no damage'}.")
    return _DAMAGED if findings.damage else 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(_shown(message))


def _shown(message: object) -> str:
    """A message may quote misplaced storage options, as an unknown argument or a missing file."""
    return printable(re.sub(r"(storage.options[= ])\{.*", r"\1...", str(message)))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="feedline", description="Looks into data files.")
    commands = parser.add_subparsers(dest="command", required=True)
    looks = commands.add_parser(
        "inspect", help="show the format, row count, schema, first rows and the line that reads it"
    )
    checks = commands.add_parser("verify", help="read everything, and name each damaged record")
    looks.add_argument("--json", action="store_true", help="print one JSON object")
    looks.add_argument("--rows", type=_count, default=3, metavar="N", help="rows to show (3)")
    for command in (looks, checks):
        command.add_argument("paths", nargs="+", metavar="PATH", help="a file, folder, glob or URL")
        command.add_argument("--format", choices=READERS, help="if the content does not tell")
        command.add_argument(
            "-o",
            "--option",
            type=_option,
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help="an argument for the reader, such as header=False",
        )
    return parser


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"needs a whole number, not {text!r}")
    return int(text)


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"needs NAME=VALUE, not {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value
