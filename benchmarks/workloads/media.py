"""Random clips from audio and video files, against a DataLoader that calls the same libraries.

Each file is steady, so that any clip of it has about the same level, by which rows are compared.
"""

import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.harness import Contender, Epoch, Workload, scalable

DISTINCT, BATCH = 16, 32
FILES = "[0-9]*"  # The harness keeps files of its own in the folder.
RATE, SECONDS = 16_000, 10
FRAMES, STRIDE, SIZE, LENGTH = 8, 2, 112, 150


def write_files(write: Callable[[Path, int], None], ending: str, count: int, folder: Path) -> None:
    for row in range(count):
        path = folder / f"{row:06}.{ending}"
        if row < DISTINCT:
            write(path, row)
        else:
            path.hardlink_to(folder / f"{row % DISTINCT:06}.{ending}")


def write_sound(rate: int, path: Path, number: int) -> None:
    import soundfile

    times = np.arange(SECONDS * rate) / rate
    noise = np.random.default_rng(number).normal(0, 0.01, len(times))
    soundfile.write(path, (0.2 + number / 40) * np.sin(2 * np.pi * 440 * times) + noise, rate)


def write_video(path: Path, number: int) -> None:
    """A photograph that scrolls round, at 320 x 240, with a key frame each second."""
    import av
    from sklearn.datasets import load_sample_images

    photo = load_sample_images().images[number % 2][10 * number :][:240, :320]
    with av.open(str(path), "w") as video:
        options = {"g": "30", "preset": "veryfast"}
        stream = video.add_stream("libx264", 30, width=320, height=240, options=options)
        for shift in range(LENGTH):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(photo, 2 * shift, 1))))
        video.mux(stream.encode())


def sound_clip(path: str) -> Any:
    import soundfile
    import soxr

    with soundfile.SoundFile(path) as sound:
        rate = sound.samplerate
        sound.seek(random.randint(0, sound.frames - rate))
        samples = sound.read(rate, dtype="float32")
    return samples if rate == RATE else soxr.resample(samples, rate, RATE)


def video_clip(path: str) -> Any:
    import av

    with av.open(path) as video:
        stream, reformatter = video.streams.video[0], av.video.reformatter.VideoReformatter()
        stream.codec_context.thread_count = 1
        tick = round(1 / (stream.average_rate * stream.time_base))
        first = random.randint(0, stream.frames - (FRAMES - 1) * STRIDE - 1)
        video.seek(first * tick, stream=stream)
        clip = []
        for frame in video.decode(stream):
            if frame.pts == (first + len(clip) * STRIDE) * tick:
                clip.append(
                    reformatter.reformat(frame, SIZE, SIZE, "rgb24", threads=1).to_ndarray()
                )
                if len(clip) == FRAMES:
                    break
    return np.stack(clip)


class Clips:
    """A dataset in the style of PyTorch."""

    def __init__(self, folder: Path, clip: Callable[[str], Any]) -> None:
        self.paths, self.clip = sorted(map(str, folder.glob(FILES))), clip

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> tuple[int, Any]:
        return row, self.clip(self.paths[row])


def data_loader(clip: Callable[[str], Any], folder: Path) -> Epoch:
    from torch.utils.data import DataLoader

    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(Clips(folder, clip), BATCH, shuffle=True, **options)
    return lambda: loader


def feedline(decoder: str, options: dict[str, Any], folder: Path) -> Epoch:
    files = fl.read_files(folder / FILES).shuffle(seed=0)
    batches = getattr(files, decoder)("data", crop="random", seed=0, **options).batch(BATCH)
    return lambda: (
        ([int(Path(p).stem) for p in batch["path"]], batch["data"]) for batch in batches
    )


def identify(batch: Any) -> tuple[Any, Any]:
    rows, clips = map(np.asarray, batch)
    return rows, np.abs(clips.reshape(len(rows), -1)).mean(axis=1, dtype=np.float32)


def race(name: str, ours: Any, clip: Any, prepare: Any) -> Workload:
    contenders = [
        Contender("Feedline", ours, is_peer=False, floor=1.0, goal=1.5),
        Contender("DataLoader, two workers", partial(data_loader, clip)),
    ]
    return Workload(name, contenders, prepare, tolerance=0.03, seconds=10, identify=identify)


def audio(rate: int, scale: float = 1) -> Workload:
    return race(
        f"A second at 16 kHz from FLAC at {rate / 1000:g} kHz",
        partial(feedline, "decode_audio", {"sample_rate": RATE, "duration": 1}),
        sound_clip,
        partial(write_files, partial(write_sound, rate), "flac", max(BATCH, round(1024 * scale))),
    )


def video(scale: float = 1) -> Workload:
    return race(
        "Eight frames from H.264",
        partial(feedline, "decode_video", {"frames": FRAMES, "stride": STRIDE, "size": SIZE}),
        video_clip,
        partial(write_files, write_video, "mp4", max(BATCH, round(128 * scale))),
    )


WORKLOADS = [scalable(audio, RATE), audio(44_100), scalable(video)]
