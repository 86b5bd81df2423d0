"""512 x 512 JPEG photographs in TFRecord shards: shuffled, decoded, resized, flipped, batched.

DataLoader, SPDL and Grain are told where each JPEG lies, and parse and check nothing. The floor is
against the peers with their usual decoders. They also run with Feedline's decoder, followed by a
plain bilinear resize that does nothing against aliasing.
"""

import io
import itertools
import os
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.harness import Contender, Epoch, Target, Workload, scalable
from feedline._runtime.limits import usable_cores

PHOTOS, SHARDS, SIDE, BATCH = 512 * usable_cores(), 8, 512, 128
Decode = Callable[[bytes, int], Any]


def photographs(count: int) -> Iterator[bytes]:
    """Windows on scikit-learn's two photographs, which are enlarged to leave room for them."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    rng = np.random.default_rng(0)
    photos = [Image.fromarray(photo).resize((854, 570)) for photo in load_sample_images().images]
    for number in range(count):
        left, top = rng.integers((854 - SIDE, 570 - SIDE)).tolist()
        content = io.BytesIO()
        window = photos[number % 2].crop((left, top, left + SIDE, top + SIDE))
        window.save(content, "JPEG", quality=90)
        yield content.getvalue()


def write_shards(count: int, folder: Path) -> None:
    contents = list(photographs(min(count, PHOTOS)))
    rows = [{"image": contents[row % PHOTOS], "label": row} for row in range(count)]
    paths, places = fl.write_tfrecord(rows, folder / "photos.tfrecord", num_shards=SHARDS), []
    for number, path in enumerate(paths):
        shard, start = Path(path).read_bytes(), 0
        for row in rows[number * count // SHARDS :][: count // SHARDS]:
            start = shard.index(row["image"], start)
            places.append((number, start, len(row["image"])))
    np.save(folder / "places.npy", places)


def shards(folder: Path) -> list[str]:
    return sorted(map(str, folder.glob("*.tfrecord")))


class Photos:
    """A dataset in the style of PyTorch and Grain."""

    def __init__(self, folder: Path, decode: Decode, size: int) -> None:
        self.files = [os.open(path, os.O_RDONLY) for path in shards(folder)]
        self.places = np.load(folder / "places.npy").tolist()
        self.decode, self.size = decode, size

    def __len__(self) -> int:
        return len(self.places)

    def content(self, row: int) -> bytes:
        shard, start, size = self.places[row]
        return os.pread(self.files[shard], size, start)

    def __getitem__(self, row: int) -> tuple[Any, int]:
        return self.decode(self.content(row), self.size), row


def with_pillow(content: bytes, size: int) -> Any:
    from PIL import Image

    image = Image.open(io.BytesIO(content))
    image.draft("RGB", (size, size))
    image = image.resize((size, size), Image.Resampling.BILINEAR)
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.array(image)


def scaled(content: bytes, size: int) -> Any:
    import simplejpeg

    return simplejpeg.decode_jpeg(content, min_height=size, min_width=size)


def with_simplejpeg(content: bytes, size: int) -> Any:
    import cv2

    image = scaled(content, size)
    image = image if len(image) == size else cv2.resize(image, (size, size))
    return cv2.flip(image, 1) if random.random() < 0.5 else image


def with_ffmpeg(content: bytes, size: int) -> Any:
    import spdl.io

    flip = ",hflip" if random.random() < 0.5 else ""
    frames = spdl.io.decode_packets(
        spdl.io.demux_image(content),
        decode_config=spdl.io.decode_config(decoder_options={"lowres": "1", "threads": "1"}),
        filter_desc=f"scale={size}:{size}:flags=bilinear{flip},format=rgb24",
    )
    return spdl.io.to_numpy(spdl.io.convert_frames(frames))


def feedline(size: int, folder: Path) -> Epoch:
    photos = fl.read_tfrecord(shards(folder)).shuffle(seed=0).decode_image("image", size=size)
    batches = photos.augment("image", fl.image.RandomFlip(), seed=0).batch(BATCH)
    return lambda: ((batch["image"], batch["label"]) for batch in batches)


def feedline_own_flip(size: int, folder: Path) -> Epoch:
    flip = fl.image.RandomFlip()
    batches = (
        fl.read_tfrecord(shards(folder))
        .decode_image("image", size=size)
        .random_map(lambda row, rng: (flip(row["image"], rng), row["label"]), fl.AUTOTUNE)
        .shuffle(seed=0)
        .batch(BATCH)
        .prefetch(fl.AUTOTUNE)
    )
    return lambda: batches


def tf_data(size: int, folder: Path) -> Epoch:
    import tensorflow as tf

    auto = tf.data.AUTOTUNE
    schema = {"image": tf.io.FixedLenFeature([], tf.string)}
    schema["label"] = tf.io.FixedLenFeature([], tf.int64)

    def load(record: Any) -> Any:
        row = tf.io.parse_single_example(record, schema)
        image = tf.image.resize(tf.io.decode_jpeg(row["image"], 3, ratio=2), (size, size))
        return tf.image.random_flip_left_right(tf.cast(image, tf.uint8)), row["label"]

    records = tf.data.TFRecordDataset(shards(folder), num_parallel_reads=auto).shuffle(PHOTOS // 8)
    batches = records.map(load, auto, deterministic=False).batch(BATCH).prefetch(auto)
    return lambda: batches


def data_loader(decode: Decode, size: int, folder: Path) -> Epoch:
    from torch.utils.data import DataLoader

    loader = DataLoader(
        Photos(folder, decode, size),
        BATCH,
        shuffle=True,
        num_workers=usable_cores(),
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    return lambda: loader


def spdl_pipeline(decode: Decode, size: int, folder: Path) -> Epoch:
    from spdl.pipeline import PipelineBuilder

    photos, rng, threads = Photos(folder, decode, size), np.random.default_rng(0), usable_cores()

    def load(rows: list[int]) -> Any:
        return np.stack([photos[row][0] for row in rows]), np.array(rows)

    def epoch() -> Iterator[Any]:
        order = rng.permutation(len(photos)).tolist()
        # A task for each batch is faster than one for each image.
        rows = PipelineBuilder().add_source(order).aggregate(BATCH)
        pipeline = rows.pipe(load, concurrency=threads).add_sink(4).build(num_threads=threads)
        with pipeline.auto_stop():
            yield from pipeline.get_iterator(timeout=60)

    return epoch


def spdl_with_ffmpeg(size: int, folder: Path) -> Epoch:
    import spdl.io

    try:
        spdl.io.decode_config()
    except RuntimeError as error:  # The table then says that it is not installed.
        raise ModuleNotFoundError(name="libavcodec (FFmpeg's shared libraries)") from error
    return spdl_pipeline(with_ffmpeg, size, folder)


def grain_pipeline(decode: Decode, size: int, folder: Path) -> Epoch:
    """Batched before its threads, so that each makes whole batches. The decoders release the GIL,
    and worker processes would be started again for each epoch."""
    import grain

    rows, seeds = grain.MapDataset.source(Photos(folder, decode, size)), itertools.count()
    options = grain.ReadOptions(num_threads=usable_cores(), prefetch_buffer_size=2 * usable_cores())
    return lambda: rows.shuffle(next(seeds)).batch(BATCH).to_iter_dataset(options)


def decoding_alone(size: int, folder: Path) -> Epoch:
    """From memory, on all cores, at half scale, which is the fastest, and nothing else."""
    photos, pool = Photos(folder, scaled, size), ThreadPoolExecutor(usable_cores())
    contents = [photos.content(row) for row in range(len(photos))]

    def load(rows: Any) -> Any:
        return [scaled(contents[row], SIDE // 2)[8::16, 8::16].copy() for row in rows], rows

    return lambda: pool.map(load, np.arange(len(photos)).reshape(-1, BATCH // 4))


def identify(batch: Any) -> tuple[Any, Any]:
    images, labels = map(np.asarray, batch)
    return labels, images.reshape(len(images), -1).mean(axis=1, dtype=np.float32)


def jpeg(size: int, scale: float = 1) -> Workload:
    def contender(name: str, setup: Any, *arguments: Any, **options: Any) -> Contender:
        return Contender(name, partial(setup, *arguments, size), **options)

    loaders = {"DataLoader": data_loader, "SPDL": spdl_pipeline}
    if is_main := size == 224:
        loaders["Grain"] = grain_pipeline
    usual = [
        contender("tf.data, ratio=2", tf_data),
        *(
            contender(f"{name}, Pillow's draft mode", setup, with_pillow)
            for name, setup in loaders.items()
        ),
        contender("SPDL, FFmpeg at half scale", spdl_with_ffmpeg, quick=False),
    ]
    alike = [
        contender(f"{name}, simplejpeg and OpenCV", setup, with_simplejpeg, quick=False)
        for name, setup in loaders.items()
        if is_main
    ]
    limit = contender("Scaled decoding alone", decoding_alone, is_limit=True)
    floor = [Target(1.4, *(peer.name for peer in usual)), Target(0.85, limit.name)]
    goal = Target(0.95, limit.name)
    ours = [
        contender("Feedline", feedline, is_peer=False, floor=floor, goal=goal),
        contender("Feedline, flip in random_map", feedline_own_flip, is_peer=False),
    ]
    return Workload(
        f"JPEG to {size}",
        [*ours, limit, *usual, *alike],
        partial(write_shards, BATCH * max(1, round(scale * PHOTOS / BATCH))),
        tolerance=0.03,
        seconds=25,
        identify=identify,
    )


WORKLOADS = [scalable(jpeg, 224), jpeg(192)]
