"""Fuzzes the native readers of tables and JSON under ASan and UBSan, and numbers against strtod.

Run as `python -m tests.formats.text_tables.fuzz [ROUNDS [SEED]]`. A round is 10,000 small tables.
"""

import subprocess
import sys
import tempfile

from tests.sanitizers import build

TABLES = 10_000


def fuzz(rounds=40, seed=0):
    with tempfile.TemporaryDirectory() as folder:
        command = [build("text_driver.cpp", folder), str(rounds * TABLES), str(seed)]
        run = subprocess.run(command, stdout=subprocess.PIPE, text=True, errors="replace")
    if run.returncode or not int(run.stdout):
        sys.exit(f"A native reader failed with seed {seed}. {run.stdout}")
    print(f"{rounds * TABLES:,} tables ran, and all {int(run.stdout):,} cells read were right.")


if __name__ == "__main__":
    fuzz(*map(int, sys.argv[1:]))
