"""Small sound and video files, made by the real encoders."""

import io
import os
from fractions import Fraction
from functools import cache

import av
import numpy as np
import soundfile

import feedline as fl


def sound(seconds=1.0, rate=16_000, *, channels=1, seed=0, format="WAV", **options):
    times = np.arange(round(seconds * rate))[:, None] / rate
    pitches = np.random.default_rng(seed).uniform(200, 900, channels)
    samples = 0.4 * np.sin(2 * np.pi * pitches * times * (1 + times / 3))
    soundfile.write(file := io.BytesIO(), samples, rate, format=format, **options)
    return file.getvalue()


def all_samples(content):
    return soundfile.read(io.BytesIO(content), dtype="float32")[0]


@cache
def video(count=40, format="mp4", codec="libx264", *, shape=(32, 48), times=None, **options):
    """Each frame is unlike all others. There is a key frame every ten."""
    turn, first = options.pop("turn", 0), options.pop("first", 0)
    mirrored = options.pop("mirrored", False)
    texture = np.random.default_rng(0).integers(0, 256, (shape[0] // 8, 400, 3), np.uint8)
    texture = texture.repeat(8, 0).repeat(8, 1)
    flags = {"movflags": options.pop("movflags")} if "movflags" in options else {}
    with av.open(file := io.BytesIO(), "w", format=format, options=flags) as container:
        stream = container.add_stream(codec, 25, options={"g": "10", **options})
        stream.height, stream.width, stream.pix_fmt = *shape, "yuv420p"
        if turn or mirrored:
            stream.set_display_rotation(turn, hflip=mirrored)
        for number in range(count):
            pixels = np.ascontiguousarray(texture[:, 2 * number : 2 * number + shape[1]])
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = first + (times[number] if times else number)
            frame.time_base = Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    if codec == "libsvtav1" and hasattr(os, "sched_setscheduler"):
        # For root, it makes this thread real-time. Later tests' busy workers would inherit that.
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return file.getvalue()


def all_frames(content, **size):
    with av.open(io.BytesIO(content)) as container:
        return np.stack([f.to_ndarray(format="rgb24", **size) for f in container.decode(video=0)])


def rows(*contents):
    return fl.from_arrays({"data": list(contents), "n": np.arange(len(contents))})


def in_folder(folder, **contents):
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return fl.read_files(folder)
