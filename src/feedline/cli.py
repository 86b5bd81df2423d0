"""The `feedline` command: it checks a training script, and inspects or verifies data files."""

from __future__ import annotations

import argparse
import ast
import json
import math
import os
import re
import sys
import tempfile
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from feedline._checks.registry import CODES
from feedline._core.positions import length_text
from feedline._core.ragged import Ragged
from feedline._core.spec import Spec
from feedline._core.stage import MOST_AT_ONCE
from feedline._core.structure import fields
from feedline._dataset import Dataset
from feedline._formats import media_files
from feedline._formats.array_files import arrays_in_archive, equally_long
from feedline._formats.coco import read_coco
from feedline._formats.detection import KINDS, READERS, ReaderChoice, source_at
from feedline._formats.files import read_files
from feedline._formats.reader_arguments import LARGE_REMOTE_BYTES
from feedline._runtime.run import Iteration, Skips
from feedline._script.command import check_script
from feedline._storage.cache_folder import cache_root
from feedline._storage.files import Files
from feedline.errors import DataError, FeedlineError, PlanError, printable, redacted

__all__ = ["main"]

_JSON_VERSION = 1
_MOST_VALUES, _MOST_CHARACTERS = 8, 60
_MOST_FIELDS_SHOWN = 40
_DAMAGED, _MISUSED = 1, 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status: 1 for a fault found, 2 for a wrong call."""
    given = _parser().parse_args(arguments)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(_shown(message), file=sys.stderr)
            status = _run(given)
        sys.stdout.flush()
    except FeedlineError as error:
        print(_shown(error), *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return _DAMAGED if isinstance(error, DataError) else _MISUSED
    except BrokenPipeError:
        # Python would try again to flush at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _DAMAGED
    return status


def _run(given: argparse.Namespace) -> int:
    if given.command == "check":
        return check_script(
            given.script, given.arguments, given.json, given.ignore, given.time_budget
        )
    source = source_at(given.paths, given.format, dict(given.option))
    if given.command == "verify":
        return _verify(source)
    found = _inspection(source, given.rows)
    print(json.dumps(found, indent=2, allow_nan=False) if given.json else _as_text(found))
    return 0


def _verify(source: ReaderChoice) -> int:
    findings = _verified(source)
    for line in findings.damage:
        print(line)
    verdict = f"damage in {length_text(len(findings.damage), 'places')}"
    rows = length_text(findings.rows, "rows")
    print(f"Read {rows} as {source.format}: {verdict if findings.damage else 'no damage'}.")
    return _DAMAGED if findings.damage else 0


class _Parser(argparse.ArgumentParser):
    """Keeps credentials out of its usage errors."""

    def error(self, message: str) -> NoReturn:
        super().error(_shown(message))


def _shown(message: object) -> str:
    """A message may quote misplaced storage options, as an unknown argument or a missing file."""
    return printable(re.sub(r"(storage.options[= ])\{.*", r"\1...", str(message)))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="feedline", description="Checks training scripts and data files.")
    commands = parser.add_subparsers(dest="command", required=True)
    script = commands.add_parser(
        "check", help="run a script up to its first training step, and report its mistakes"
    )
    script.add_argument("--json", action="store_true", help="print only the report, as JSON")
    script.add_argument(
        "--ignore",
        type=_code,
        action="append",
        default=[],
        metavar="CODE",
        help="leave out the findings of this code",
    )
    script.add_argument(
        "--time-budget", type=_count, default=10, metavar="N", help="seconds to read data for (10)"
    )
    script.add_argument("script", metavar="SCRIPT", help="a Python file, which is not changed")
    script.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="its arguments")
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


def _code(text: str) -> str:
    if text not in CODES:
        raise argparse.ArgumentTypeError(f"needs one of {', '.join(CODES)}, not {text!r}")
    return text


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"needs NAME=VALUE, not {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


@dataclass
class _DamageReport(Skips):
    """How many rows were read, and a line for each place that was skipped as damaged."""

    rows: int = 0
    damage: list[str] = field(default_factory=list)

    def add(self, step: str, error: Exception, count: int) -> None:
        headline = str(error).partition("\n")[0]
        self.damage.append(" ".join([headline, *getattr(error, "__notes__", ())]))


def _read_through(dataset: Dataset, findings: _DamageReport | None) -> int:
    """Reads and counts every row. What is skipped goes to `findings`."""
    rows = 0
    with closing(Iteration(findings)) as run, closing(run.open(dataset._plan, 0, None)) as stage:
        while (chunk := stage.read(MOST_AT_ONCE)) is not None:
            rows += len(chunk.block.computed())
    return rows


def _verified(source: ReaderChoice) -> _DamageReport:
    with _empty_cache():
        if source.format in ("npy", "npz", "idx"):
            return _arrays(source)
        if source.format not in KINDS:
            return _decoded(source)
        return _records(source.listed(source.files))


def _records(source: ReaderChoice) -> _DamageReport:
    findings = _DamageReport()
    try:
        findings.rows = _read_through(source.read(on_error="skip"), findings)
    except DataError as error:
        findings.add("", error, 1)
        if len(source.files) > 1:  # One file must not keep the others from being read.
            each = [_records(one) for one in _each_file(source)]
            findings.rows = sum(one.rows for one in each)
            named = [*findings.damage, *(line for one in each for line in one.damage)]
            findings.damage = list(dict.fromkeys(named))
    if not findings.damage:
        return findings
    # A stream takes its schema from the first rows, which a sound file may contradict later.
    try:
        return _DamageReport(rows=_read_through(source.read(), None))
    except (DataError, PlanError):
        return findings


def _each_file(source: ReaderChoice) -> Iterator[ReaderChoice]:
    return (source.listed([file]) for file in source.files)


def _arrays(source: ReaderChoice) -> _DamageReport:
    findings = _DamageReport()
    for one in _each_file(source):
        try:
            parts = [one]
            if source.format == "npz" and "columns" not in source.options:
                arrays = arrays_in_archive(one.files[0])
                parts = [one.given(columns=[name]) for name, a in arrays.items() if a.shape]
            findings.rows += max(map(_rows_of_array, parts), default=0)
        except DataError as error:
            findings.add("", error, 1)
    return findings


def _rows_of_array(source: ReaderChoice) -> int:
    try:
        return _read_through(source.read(streaming=True), None)
    except PlanError:  # Fortran order.
        return _read_through(source.read(streaming=False), None)


def _decoded(source: ReaderChoice) -> _DamageReport:
    findings = _DamageReport()
    decoded = media_files.decoded_in_full(source.read(), source.format)
    findings.rows = _read_through(decoded, findings)
    return findings


@contextmanager
def _empty_cache() -> Iterator[None]:
    """A cached copy would hide damage that left the file's size and time as they were."""
    root, before = cache_root(), os.environ.get("FEEDLINE_CACHE_DIR")
    with tempfile.TemporaryDirectory(dir=root if os.access(root, os.W_OK) else None) as folder:
        os.environ["FEEDLINE_CACHE_DIR"] = folder
        try:
            yield
        finally:
            del os.environ["FEEDLINE_CACHE_DIR"]
            os.environ.update({} if before is None else {"FEEDLINE_CACHE_DIR": before})


def _inspection(source: ReaderChoice, rows: int) -> dict[str, Any]:
    """The findings as JSON values. docs/formats.md lists the keys."""
    notes = []
    if source.format == "npz" and "columns" not in source.options:
        arrays = arrays_in_archive(source.files[0])
        chosen = next(iter(equally_long(arrays)), list(arrays))
        if others := [f"{name} {a.shape}" for name, a in arrays.items() if name not in chosen]:
            source = source.given(columns=chosen)
            notes.append(f"Its other arrays have other lengths: {', '.join(others)}.")
    is_large = source.files.size > LARGE_REMOTE_BYTES and source.format in KINDS
    if is_large and not source.files[0].is_local:
        source = source.given(streaming=True)
        notes.append("The rows were not counted, for that would download them all.")
        dataset, count = source.read(), None
    else:
        # A look should not copy a large file into the cache folder.
        in_order = is_large and source.format in ("csv", "matrix", "jsonl", "parquet", "tfrecord")
        dataset = source.read(streaming=True) if in_order else source.read()
        count = len(dataset) if dataset._plan.indexed else _read_through(dataset, None)
    files = _files_read(dataset, source)
    specs = dict(fields(dataset.element_spec))
    notes += dataset._plan.notes()
    if source.reader in (read_files, read_coco):
        notes.append(media_files.how_to_decode(dataset, source.format))
    if source.format == "csv" and all(spec.dtype.kind in "if" for spec in specs.values()):
        notes.append("Every column is numeric, so fl.read_matrix can give each row as one array.")
    return {
        "version": _JSON_VERSION,
        "format": source.format,
        "compression": source.compression,
        "files": len(files),
        "bytes": files.size,
        "rows": count,
        "schema": [_field(path, spec) for path, spec in specs.items()],
        "sample": [_brief(row) for row in dataset.take(rows)],
        "notes": list(map(redacted, notes)),
        "python": source.python(),
    }


def _files_read(dataset: Dataset, source: ReaderChoice) -> Files:
    """The reader may have left out some of a folder's files."""
    files = getattr(dataset._plan, "files", None)
    return files if isinstance(files, Files) else source.files


def _field(path: tuple[Any, ...], spec: Spec) -> dict[str, Any]:
    dtype = spec.holds.__name__ if spec.holds else str(spec.dtype)
    return {"name": ".".join(map(str, path)) or None, "dtype": dtype, "shape": list(spec.shape)}


def _brief(value: Any) -> Any:
    """A value as JSON can hold it, with long text and long arrays cut short."""
    if isinstance(value, dict):
        return {key: _brief(item) for key, item in value.items()}
    if isinstance(value, (np.ndarray, Ragged)):
        most = _MOST_VALUES if len(value.shape) == 1 else 2
        return [_brief(item) for item in value[:most]] + ["..."] * (len(value) > most)
    if isinstance(value, bytes):
        shown = repr(value[: _MOST_CHARACTERS // 2])
        return shown if len(value) <= _MOST_CHARACTERS // 2 else f"{shown}... {len(value):,} bytes"
    if isinstance(value, str):
        return value if len(value) <= _MOST_CHARACTERS else value[:_MOST_CHARACTERS] + "..."
    if isinstance(value, np.floating) and not math.isinf(value):
        return None if np.isnan(value) else float(str(value))
    if isinstance(value, np.generic) and value.dtype.kind in "biu":
        return value.item()
    return None if value is None else str(value)


def _as_text(found: dict[str, Any]) -> str:
    packed = f", {found['compression']}" if found["compression"] else ""
    names = [printable(leaf["name"] or "(array)", one_line=True) for leaf in found["schema"]]
    width = max(map(len, names), default=0)
    lines = [
        f"format  {found['format']}{packed}",
        f"size    {length_text(found['files'], 'files')}, {length_text(found['bytes'], 'bytes')}",
        f"rows    {'not counted' if found['rows'] is None else format(found['rows'], ',')}",
        "schema",
    ]
    for name, leaf in list(zip(names, found["schema"], strict=True))[:_MOST_FIELDS_SHOWN]:
        lines.append(f"  {name:{width}}  {leaf['dtype']}{leaf['shape'] or ''}")
    if len(names) > _MOST_FIELDS_SHOWN:
        lines.append(f"  and {len(names) - _MOST_FIELDS_SHOWN:,} more, which --json lists")
    rows = [textwrap.shorten(repr(row), 400, placeholder=" ...") for row in found["sample"]]
    for title, items in (("first rows", rows), ("notes", found["notes"])):
        if items:
            lines += [title, *(f"  {printable(item, one_line=True)}" for item in items)]
    return "\n".join([*lines, "python", f"  {printable(found['python'])}"])
