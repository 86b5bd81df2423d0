"""What a whole process holds at its peak, beyond the data that it was given."""

import subprocess
import sys

_MEASURE = """
import time
from itertools import islice
import numpy as np, psutil, feedline as fl
{data}
process = psutil.Process()
def held():  # Without the pages of mapped files, which the system takes back as it needs them.
    return (info := process.memory_info()).rss - getattr(info, "shared", 0)
before = peak = held()
began = time.perf_counter()
batches = iter({pipeline})
next(batches)
first = time.perf_counter() - began
for number, _ in enumerate(islice(batches, {batches})):
    if number % 20 == 0:
        peak = max(peak, held())
print(f"{{1000 * first:.1f}} ms | {{(peak - before) / 1e6:.0f}} MB")
"""

_RANGE = "fl.range(10**12).shuffle().batch(100)"
_TOKEN_FILE = """
import tempfile
file = tempfile.NamedTemporaryFile()
for _ in range({millions}):
    file.write(np.ones(10**6, np.uint16))
file.flush()
"""
_TOKENS = (
    "fl.read_tokens(file.name, dtype='uint16', length=1025, step=1024)"
    ".shuffle().batch(32).as_causal_lm(shift=True)"
)
_SOUND_FILES = """
import os, soundfile, soxr, tempfile
folder = tempfile.TemporaryDirectory()
for n in range({count}):
    if n % 1000:
        os.link(f"{{folder.name}}/{{n - 1}}.wav", f"{{folder.name}}/{{n}}.wav")
    else:
        soundfile.write(f"{{folder.name}}/{{n}}.wav", np.zeros(160_000), 16_000)
"""
_SOUNDS = (
    "fl.read_files(folder.name).shuffle().decode_audio('data', duration=1, crop='random').batch(32)"
)
_CASES = [
    (f"`{_RANGE}`, 10,000 batches", "", _RANGE, 10_000),
    ("The same, 1,000,000 batches", "", _RANGE, 1_000_000),
    (
        "1,462,161 windows of 30 with 30 targets, shuffled, batch 500",
        "series = np.ones((1_462_220, 1), np.float32)",
        "fl.from_arrays(series).windows(30, horizon=30).shuffle().batch(500)",
        None,
    ),
    *(
        (
            f"A file of {n:,} million tokens, 1,000 shuffled batches of 32 x 1,024",
            _TOKEN_FILE.format(millions=n),
            _TOKENS,
            1000,
        )
        for n in (50, 500)
    ),
    *(
        (
            f"{n:,} sound files of 320 kB, a random second of each, batch 32",
            _SOUND_FILES.format(count=n),
            _SOUNDS,
            None,
        )
        for n in (4000, 40_000)
    ),
]


def report() -> str:
    lines = ["| Plan | Building and first batch | Memory beyond the data |", "|---|---|---|"]
    for name, data, pipeline, batches in _CASES:
        code = _MEASURE.format(data=data, pipeline=pipeline, batches=batches)
        figures = subprocess.check_output([sys.executable, "-c", code], text=True)
        lines.append(f"| {name} | {figures.strip()} |")
    return "\n".join(lines)
