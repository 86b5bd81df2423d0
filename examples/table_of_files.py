"""Classifies 16-bit scans from a CSV file with the columns scan, patient and ill.

The scans' names start at the table's folder. No patient is in both train and validation.
"""

from pathlib import Path

import numpy as np
from PIL import Image
from resumable_loop import fit, options_for
from torch import nn

import feedline as fl


def write_scans(folder):
    """Three scans of 12 bits for each patient. Those of the ill have a bright spot."""
    rng, lines = np.random.default_rng(0), ["scan,patient,ill"]
    (folder / "scans").mkdir(parents=True)
    for number in range(300):
        scan, patient = rng.integers(800, 1600, (40, 40), np.uint16), number // 3
        top, left = rng.integers(0, 32, 2)
        scan[top : top + 8, left : left + 8] += 2000 * (patient % 2)
        Image.fromarray(scan).save(folder / f"scans/{number}.png")
        lines.append(f"scans/{number}.png,P{patient},{patient % 2}")
    (folder / "patients.csv").write_text("\n".join(lines))


def batches(rows, *transforms):
    return (
        rows.load_files("scan", root=table.parent)
        .decode_image("scan", size=32, channels=1, dtype="float32")
        .augment("scan", *transforms, fl.image.ChannelsFirst(), seed=0)
        .as_supervised("ill", features="scan")
        .batch(16)
        .map(lambda scans, ill: ((scans - 1200) / 400, ill))
    )


options = options_for(__doc__, table="clinic/")
if options.table is None and not Path("clinic").exists():
    write_scans(Path("clinic"))

table = Path(options.table or "clinic/patients.csv")
train, validation = fl.read_csv(table).split(validation=0.2, groups="patient")
train = batches(train.shuffle(seed=0), fl.image.RandomFlip(direction="both"))

pooling = nn.AdaptiveMaxPool2d(1), nn.Flatten()
model = nn.Sequential(nn.Conv2d(1, 8, 4, stride=2), *pooling, nn.Linear(8, 2))
fit(model, train, batches(validation), options, epochs=3)
