"""Fuzzes the native kernels under ASan and UBSan, and compares every result with the twins'.

Run as `python -m tests.formats.tfrecord.fuzz [ROUNDS [SEED]]`. A round is 100 cases of 12 records.
"""

import random
import struct
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from feedline._kernels.copying import Scattered, spans_as_bytes
from feedline._kernels.examples import ANY, Field, Kind, Verdict, parse_examples, summarize_examples
from feedline._kernels.framing import checksums, record_bounds
from tests.contract.checks import twins
from tests.formats.tfrecord import spelling
from tests.sanitizers import build

CASES, RECORDS, EXTRA_MUTANTS = 100, 12, 10


class Case(NamedTuple):
    verify: bool
    closed: bool
    most_names: int
    longest: int
    fields: list
    records: list
    file: bytes


def mutated(rng, content):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at = rng.randint(0, len(content))
        old = content[at] if at < len(content) else 0
        depth = rng.choice([99, 100, 101, 3000])
        content[at : at + rng.choice([0, 1, 1, 1, 1, 1, 3, len(content)])] = rng.choice(
            [
                *([bytes([old ^ 1 << rng.randrange(8)])] * 4),
                bytes([(old + rng.choice([-1, 1])) % 256]),
                rng.randbytes(rng.randrange(3)),
                rng.choice([b"\x0a", b"\x12", b"\x1a", b"\x08", b"\x0d", b"\x80", b"\0"]),
                spelling.varint(rng.choice([-1, 2**31, 2**32, 2**60])),
                b"\xff" * 11,
                b"\x7b" * depth + b"\x7c" * depth,
                content[rng.randint(0, at) : at],
            ]
        )
    return bytes(content)


def random_field(rng, name, is_list, kind, size):
    """It mostly fits the records."""
    field = Field(name.encode(), is_list, kind, size or ANY, optional=rng.random() < 0.2)
    changes = {"kind": rng.randint(0, 3), "size": rng.choice([ANY, 0, 1, 2, 2**62])}
    changes |= {"multiple": 2, "steps": rng.randint(0, 2), "is_list": not is_list}
    return field._replace(**{key: value for key, value in changes.items() if rng.random() < 0.04})


def random_case(rng):
    forms = spelling.random_forms(rng, rng.random() < 0.5)
    dialect = spelling.Dialect(rng, rng.choice([0, 0, 0.05, 0.3]))
    sound = [dialect.record(*spelling.random_record(rng, forms)) for _ in range(RECORDS)]
    records = [mutated(rng, record) if rng.random() < 0.7 else record for record in sound]
    if verify := rng.random() < 0.2:
        records = [
            record + spelling.checksum(rng.choice([record] * 9 + [b"?"])) for record in records
        ]
    fields = [random_field(rng, name, *form) for name, form in forms.items() if rng.random() < 0.9]
    file = spelling.framed(record[: rng.randrange(30)] for record in sound[:4])
    file += rng.choice([b"", spelling.header(2**60), spelling.header(2**64 - 1)])
    limits = rng.choice([3, *[1000] * 9]), rng.choice([25, 2**31, 2**64 - 1])
    return Case(verify, rng.random() < 0.3, *limits, fields, records, mutated(rng, file))


def results(case, verdicts):
    """All that the kernels say about a case, as the numbers that the driver prints."""
    parts = [np.frombuffer(record, np.uint8) for record in case.records]
    bases = list(accumulate((len(part) + 1 for part in parts[:-1]), initial=0))
    sizes = np.array([len(part) - 4 * case.verify for part in parts])
    records, numbers = (Scattered(parts, bases), np.array(bases), sizes), []

    def add(items):
        numbers.extend([len(items), *np.array(items, np.int64).ravel().tolist()])

    def add_failures(failures):
        numbers.append(len(failures))
        for *fields, name in failures:
            numbers.extend([*fields, len(name), *name])

    columns, failures = parse_examples(*records, case.fields, case.verify, case.closed)
    for field, column in zip((field for field in case.fields if field.kind), columns, strict=True):
        if field.kind == Kind.BYTES:
            for string in spans_as_bytes(column.strings, *column.values.reshape(-1, 2).T.copy()):
                add(list(string))
        else:
            add(column.values.view(np.uint32) if field.kind == Kind.FLOAT else column.values)
        for offsets in (column.offsets, column.step_offsets):
            if offsets is not None:
                add(offsets)
    add_failures(failures)
    verdicts.update(Verdict(failure.verdict).name for failure in failures)
    verdicts["SOUND"] += len(parts) - len(failures)
    tallies, failures = summarize_examples(*records, case.verify, case.most_names)
    for tally in tallies:
        numbers += [*tally.name, *tally[1:4], *tally.first_with, *tally.sizes, *tally.steps]
    add_failures(failures)
    file = np.frombuffer(case.file, np.uint8)
    bounds, stop = record_bounds(file, case.longest)
    add(bounds)
    return [*numbers, stop, int(checksums(file, np.array([0]), np.array([len(file)]))[0]), True]


def serialised(value):
    if isinstance(value, int):
        return struct.pack("<Q", value % 2**64)
    if isinstance(value, bytes):
        return serialised(len(value)) + value
    count = serialised(len(value)) if isinstance(value, list) else b""
    return count + b"".join(map(serialised, value))


def fuzz(rounds=40, first_seed=0):
    verdicts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        program = build("driver.cpp", folder)
        for seed in range(first_seed, first_seed + rounds):
            rng = random.Random(seed)
            cases = [random_case(rng) for _ in range(CASES)]
            given = serialised((seed, EXTRA_MUTANTS, cases))
            run = subprocess.run([program], input=given, stdout=subprocess.PIPE, timeout=300)
            if run.returncode:
                sys.exit(f"The native kernels crashed in the round with seed {seed}.")
            for case, line in zip(cases, run.stdout.splitlines(), strict=True):
                with twins():
                    if results(case, verdicts) != list(map(int, line.split())):
                        sys.exit(f"The twins disagree in the round with seed {seed}, on {case}")
    compared = verdicts.total()
    print(f"{compared:,} records gave the twins' results: {dict(verdicts.most_common())}")
    print(f"{compared * EXTRA_MUTANTS:,} further mutants ran. The sanitizers reported nothing.")


if __name__ == "__main__":
    fuzz(*map(int, sys.argv[1:]))
