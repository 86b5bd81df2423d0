"""Recognises spoken words, from a folder of recordings for each word, at any rates and lengths."""

from pathlib import Path

import numpy as np
import soundfile
from resumable_loop import fit, options_for
from torch import nn

import feedline as fl


def write_vowels(folder):
    """Synthetic voices: the overtones of a pitch, shaped by the two resonances of a vowel."""
    rng = np.random.default_rng(0)
    for word, resonances in {"ah": (730, 1090), "ee": (270, 2290), "oo": (300, 870)}.items():
        (folder / word).mkdir(parents=True)
        for number in range(40):
            rate = int(rng.choice([8000, 11_025]))
            times = np.arange(int(rate * rng.uniform(0.7, 1.3))) / rate
            tones = rng.uniform(100, 160) * np.arange(1, 20)
            levels = sum(np.exp(-(((tones - peak) / 120) ** 2)) for peak in resonances)
            voice = 0.2 * levels @ np.sin(2 * np.pi * np.outer(tones, times))
            soundfile.write(folder / f"{word}/{number}.flac", voice, rate)


def spectra(sounds, labels):
    """For each sound, 33 frequencies over time."""
    frames = sounds.reshape(len(sounds), -1, 64) * np.hanning(64).astype(np.float32)
    return np.log1p(abs(np.fft.rfft(frames))).transpose(0, 2, 1), labels


def batches(files, crop):
    clips = files.decode_audio("data", sample_rate=8000, duration=1, pad=True, crop=crop, seed=0)
    return clips.as_supervised("label", features="data").batch(16).map(spectra)


options = options_for(__doc__, folder="words/")
if options.folder is None and not Path("words").exists():
    write_vowels(Path("words"))

files = fl.read_files(options.folder or "words", labels=True)
train, validation = files.split(validation=0.2, stratify="label")
train, validation = batches(train.shuffle(seed=0), "random"), batches(validation, "center")

pooling, words = (nn.AdaptiveMaxPool1d(1), nn.Flatten()), len(files.class_names)
model = nn.Sequential(nn.Conv1d(33, 16, 3), nn.ReLU(), *pooling, nn.Linear(16, words))
fit(model, train, validation, options, epochs=3)
