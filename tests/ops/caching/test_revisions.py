"""A cache on disk trusts a built-in step's revision, so its results must not change without it."""

import hashlib
import importlib
import io
import json
import pkgutil
import sys
import tarfile
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from feedline import image as im
from feedline._core.structure import fields
from feedline._ops.caching import hashing
from feedline._ops.caching.fingerprint import fingerprint
from feedline._ops.caching.revisions import REVISIONS, is_private, revision_of, tag_of
from feedline._ops.encoding.rules import Rule
from feedline._storage.column_store import Stored
from tests.ops.decoding import recordings

PINS = {
    "range": ["32badc9ed732"],
    "from_arrays": ["ab97b2c2cc73"],
    "from_sequence": ["15b0b0604571"],
    "from_generator": ["2bd89e516e26"],
    "from_table": ["d80f82a9112f"],
    "read_csv": ["a454ae9ff77d"],
    "read_matrix": ["18792fd8de64"],
    "read_jsonl": ["d65e28726316"],
    "read_parquet": ["e96c77fadcd7"],
    "read_text": ["8d09af8ebbdf"],
    "read_tokens": ["303f6d0dab6b"],
    "read_numpy": ["3d1fcf68688c"],
    "read_idx": ["7d156111f5e1"],
    "read_tfrecord": ["8db8fc7dbaf8"],
    "read_webdataset": ["18b23a881482"],
    "read_image_folder": ["8f21ec01855e"],
    "read_files": ["6e2101a5d228"],
    "read_coco": ["5f44021ed9c2"],
    "load_files": ["02b1c55b8d98"],
    "decode_numpy": ["3fc97ce1094e"],
    "decode_audio": ["2368b49c0292"],
    "decode_video": ["a2082c9eacab"],
    "map": ["ba94d5b46716"],
    "random_map": ["34efb07a1a07"],
    "filter": ["39f603172665"],
    "flat_map": ["42c594c83e2c"],
    "interleave": ["b0116d4eb4d1"],
    "select": ["ebbee8a2e8e5"],
    "enumerate": ["c83b2b8d0a20"],
    "take": ["e20bf3f51dfc"],
    "skip": ["c11c7b315eb4"],
    "shard": ["5d0e8be2e14d"],
    "subset": ["e93a139e35ac"],
    "repeat": ["f600a2a33ca3"],
    "shuffle": ["fc85fad66cf9"],
    "resample": ["66e59b767956"],
    "join": ["7ad8c4f399e1"],
    "shuffle_chunks": ["4dc21655368f"],
    "split": ["97057e41f9b2"],
    "split_at": ["769e37b2ec78"],
    "kfold": ["ba7ab081a6a2"],
    "batch": ["22087322ccbe"],
    "unbatch": ["4d55eefb4e60"],
    "padded_batch": ["cf61260173eb"],
    "bucket_by_sequence_length": ["94353ee3e40e"],
    "pack": ["fc3735dee89d"],
    "as_causal_lm": ["deff3a4b11d8", "deff3a4b11d8"],
    "windows": ["d93467d52f4c"],
    "concatenate": ["5f7ee6e56983"],
    "mix": ["e4c8c6a2a83c"],
    "zip": ["40b1d5ebae25"],
    "distribute": ["11e22df4c9e0"],
    "encode": ["006fa236d930", "006fa236d930"],
    "as_supervised": ["5e44172c5f0e"],
    "cache": ["769e37b2ec78"],
    "materialize": ["2bd89e516e26"],
    "decode_image": ["7684536a2ccc"],
    "augment": ["9050d64595ae"],
    "mixup": ["7c6aa0ab95c2"],
    "ChannelsFirst": ["61b1593ad6e1"],
    "RandAugment": ["e69fadc004c7"],
    "RandomErasing": ["0615ae52a41b"],
    "CenterCrop": ["5447dc234d7f"],
    "ColorJitter": ["7ac25ffe45a8"],
    "Normalize": ["c0f2ed0500ee"],
    "RandomCrop": ["be3b7611e810"],
    "RandomFlip": ["7d63507a5e88"],
    "RandomResizedCrop": ["071723f6fd3b"],
    "RandomRotation": ["aeee28d73cb8"],
    "Resize": ["0d323fb65383"],
}
"""For each step, the digest of its example's results at revision 1, 2, ... Only ever append."""

CHANGES_NO_ELEMENT = {"on_ray", "prefetch"}
NO_STEPS = {
    *("check", "class_names", "element_spec", "epoch", "epochs_completed", "explain", "has_native"),
    *("load_state_dict", "next_batch", "num_examples", "peek", "preview", "profile", "set_epoch"),
    *("skipped", "state_dict", "to_jax", "to_keras", "to_numpy", "to_tf", "to_torch", "image"),
    *("describe", "head", "predict", "row_numbers", "write_tfrecord"),
}
PIXELS = (np.arange(6 * 8 * 3).reshape(6, 8, 3) * 37 % 256).astype(np.uint8)
CSV = "n,x,word,day\n1,0.5,a,2024-01-31\n2,,b b,2024-02-01\n3,1e3,,2024-02-02\n"


def numbers():
    return fl.range(20)


def stream():
    return fl.from_generator(lambda: range(20))


def table():
    n = np.arange(12)
    return fl.from_arrays({"n": n, "x": n**2 / 4, "word": list("abc") * 4})


def tokens():
    rows = [np.arange(1, 2 + n * 5 % 7) for n in range(10)]
    return fl.from_sequence(rows, spec=fl.Spec((None,), "int64"))


def written(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def both_ways(read, path):
    return [read(path), read(path, streaming=True)]


def parquet():
    rows = pytest.importorskip("pyarrow").table({"n": [1, 2], "x": [0.5, None], "l": [[1], []]})
    pytest.importorskip("pyarrow.parquet").write_table(rows, "t.parquet")
    return both_ways(fl.read_parquet, "t.parquet")


def npy():
    np.save("t.npy", PIXELS)
    return [fl.read_numpy("t.npy")]


def npy_file():
    np.save("t.npy", PIXELS)
    return fl.read_files("t.npy")


def tar():
    with tarfile.open("t.tar", "w") as archive:
        for name, content in {"a.cls": b"1", "a.txt": b"x", "b.cls": b"0", "b.txt": b"y"}.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return both_ways(fl.read_webdataset, "t.tar")


def ppm():
    return b"P6 8 6 255 " + PIXELS.tobytes()


def image_folder():
    for name in ("pets/dog/1.ppm", "pets/cat/2.ppm", "pets/cat/10.ppm"):
        Path("pets").mkdir(exist_ok=True)
        written(name, ppm() + name.encode())
    return [fl.read_image_folder("pets").select("image", "label")]


def coco():
    images = [{"id": 1, "file_name": written("a.ppm", ppm())}]
    boxes = [{"image_id": 1, "category_id": 5, "bbox": [1, 2, 3, 4]}]
    content = {"images": images, "annotations": boxes, "categories": [{"id": 5, "name": "a"}]}
    return [fl.read_coco(written("t.json", json.dumps(content)), root=".")]


def sounds():
    rows = recordings.rows(recordings.sound(0.01, channels=2))
    return [rows.decode_audio("data", duration=0.001, crop="random", seed=0)]


def clips():
    """Black and white frames, which every version of FFmpeg converts alike."""
    frames = (b"FRAME\n" + bytes([255 * (n % 3 == 0)]) * 4 + b"\x80\x80" for n in range(20))
    rows = recordings.rows(b"YUV4MPEG2 W2 H2 F25:1 C420jpeg\n" + b"".join(frames))
    return [rows.decode_video("data", frames=3, stride=2, crop="random", seed=0)]


def decoded():
    jpeg = (Path(__file__).parent / "samples/ramp.jpg").read_bytes()
    rows = fl.from_arrays({"image": [ppm(), jpeg]})
    options = [{"size": 5, "fit": fit} for fit in ("stretch", "crop", "pad")]
    return [rows.decode_image("image", **more) for more in ({}, {"channels": 1}, *options)]


def augmented(*transforms, keep=("image", "mask", "boxes")):
    row = {"image": PIXELS, "mask": PIXELS[..., 0] % 5, "boxes": np.array([[1.0, 2, 6, 5]])}
    rows = fl.from_arrays({key: np.stack([value] * 4) for key, value in row.items()})
    named = {"mask": "mask", "boxes": "boxes", "box_format": "xyxy"}
    return rows.augment("image", *transforms, seed=0, **named).select(*keep)


EXAMPLES = {
    "range": lambda: [fl.range(2, 20, 3)],
    "from_arrays": lambda: [table(), fl.from_arrays(([1, 2], [[0.5], [1]]))],
    "from_sequence": lambda: [tokens(), fl.from_sequence([(1, 0.5, "a"), (2, 1.5, "b")])],
    "from_generator": lambda: [stream()],
    "from_table": lambda: [
        fl.from_table(pytest.importorskip("pandas").DataFrame({"x": [1, None], "w": ["a", None]}))
    ],
    "read_csv": lambda: both_ways(fl.read_csv, written("t.csv", CSV)),
    "read_matrix": lambda: [fl.read_matrix(written("t.txt", "1 2.5\n3 4\n"))],
    "read_jsonl": lambda: both_ways(
        fl.read_jsonl, written("t.jsonl", '{"n": 1, "x": 2, "l": [1]}\n{"n": 2, "l": []}\n')
    ),
    "read_parquet": parquet,
    "read_text": lambda: [
        fl.read_text(written("t.txt", "a\r\nb\n\nc"), unit=u) for u in ("line", "paragraph", "file")
    ],
    "read_tokens": lambda: [
        fl.read_tokens(written("t.bin", bytes(range(20))), dtype="<u2", length=4, step=3)
    ],
    "read_numpy": npy,
    "read_idx": lambda: [fl.read_idx(written("t.idx", b"\0\0\x08\x01\0\0\0\x03abc"))],
    "read_tfrecord": lambda: both_ways(fl.read_tfrecord, fl.write_tfrecord(table(), "t.tfrecord")),
    "read_webdataset": tar,
    "read_image_folder": image_folder,
    "read_files": lambda: [fl.read_files(written("a/b.bin", "x"), labels=True).select("data")],
    "read_coco": coco,
    "load_files": lambda: [fl.from_arrays([written("t.bin", "x")]).load_files()],
    "decode_numpy": lambda: [npy_file().decode_numpy("data")],
    "decode_audio": sounds,
    "decode_video": clips,
    "map": lambda: [numbers().map(lambda n: (int(n), n / 2, [1, 2], str(n)))],
    "random_map": lambda: [numbers().random_map(lambda _, rng: rng.random(), seed=0)],
    "filter": lambda: [numbers().filter(lambda n: n % 3 == 0)],
    "flat_map": lambda: [fl.range(4).flat_map(fl.range)],
    "interleave": lambda: [fl.range(6).interleave(fl.range, cycle_length=2, block_length=2)],
    "select": lambda: [table().select("word", "n")],
    "enumerate": lambda: [table().enumerate(3)],
    "take": lambda: [numbers().take(3)],
    "skip": lambda: [numbers().skip(3)],
    "shard": lambda: [numbers().shard(3, 1)],
    "subset": lambda: [numbers().subset([5, 2, 9])],
    "repeat": lambda: [numbers().shuffle(seed=0).repeat(2)],
    "shuffle": lambda: [numbers().shuffle(seed=0), stream().shuffle(4, seed=0)],
    "resample": lambda: [table().take(10).resample(balance="word", count=20, seed=0)],
    "join": lambda: [
        table().join(fl.from_arrays({"word": list("cab"), "k": [1, 2, 3]}), on="word")
    ],
    "shuffle_chunks": lambda: [fl.range(500).shuffle_chunks(1024, seed=0)],
    "split": lambda: [table().split(test=0.25, **more).test for more in ({}, {"stratify": "word"})],
    "split_at": lambda: list(table().split_at("n", test=2)),
    "kfold": lambda: [part for fold in numbers().kfold(3) for part in fold],
    "batch": lambda: [table().batch(5), tokens().batch(4)],
    "unbatch": lambda: [fl.from_arrays(PIXELS).unbatch()],
    "padded_batch": lambda: [tokens().padded_batch(4)],
    "bucket_by_sequence_length": lambda: [tokens().bucket_by_sequence_length(max_tokens=16)],
    "pack": lambda: [tokens().pack(8)],
    "as_causal_lm": lambda: [
        batches.as_causal_lm(shift=shift)
        for batches in (tokens().pack(8).batch(2), tokens().padded_batch(4))
        for shift in (False, True)
    ],
    "windows": lambda: [numbers().windows(3), numbers().windows(3, step=2, dilation=2, horizon=1)],
    "concatenate": lambda: [numbers().concatenate(fl.range(2))],
    "mix": lambda: [fl.mix([fl.range(5), fl.range(10, 20)], seed=0)],
    "zip": lambda: [fl.zip(fl.range(12), table())],
    "distribute": lambda: [numbers().batch(6).distribute(rank=1, world_size=2)],
    "encode": lambda: [table().encode(fl.Encoder.fit(table()))],
    "as_supervised": lambda: [table().as_supervised("n", features=["x"])],
    "cache": lambda: [table().cache()],
    "materialize": lambda: [stream().materialize()],
    "decode_image": decoded,
    "augment": lambda: [augmented(im.RandomCrop(4), im.RandomFlip())],
    "mixup": lambda: [
        fl.from_arrays(PIXELS, np.arange(6)).batch(2).mixup(1, cutmix=1, classes=6, seed=seed)
        for seed in (0, 1)
    ],
    "ChannelsFirst": lambda: [augmented(im.ChannelsFirst())],
    "RandAugment": lambda: [augmented(im.RandAugment(4), keep=("mask", "boxes"))],
    "RandomErasing": lambda: [augmented(im.RandomErasing(probability=1))],
    "CenterCrop": lambda: [augmented(im.CenterCrop(3))],
    "ColorJitter": lambda: [
        augmented(im.CenterCrop(1), im.ColorJitter(brightness=0.3, saturation=0.3, hue=0.1))
    ],
    "Normalize": lambda: [augmented(im.Normalize(mean=0.5, std=0.25))],
    "RandomCrop": lambda: [augmented(im.RandomCrop(5, padding=2))],
    "RandomFlip": lambda: [augmented(im.RandomFlip(direction="both"))],
    "RandomResizedCrop": lambda: [augmented(im.RandomResizedCrop(4))],
    # Between whole pixels, OpenCV's versions round differently.
    "RandomRotation": lambda: [
        augmented(im.RandomRotation((90, 90))),
        augmented(im.RandomRotation(30), keep=("mask", "boxes")),
    ],
    "Resize": lambda: [augmented(im.Resize((4, 11), fit=f)) for f in ("stretch", "crop", "pad")],
}


def described(value):
    if isinstance(value, fl.Ragged):
        return described(value.values), described(value.offsets)
    if not isinstance(value, (np.ndarray, np.generic)):
        return value
    values = np.round(value.astype(np.float64), 4) if value.dtype.kind == "f" else value
    return value.dtype.name, value.shape, values.tolist()


def results_digest(datasets):
    rows = [[(path, described(leaf)) for path, leaf in fields(row)] for d in datasets for row in d]
    return hashlib.sha256(ascii(rows).encode()).hexdigest()[:12]


@pytest.fixture(params=EXAMPLES)
def example(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.param, EXAMPLES[request.param]()


def test_results_change_only_with_the_revision(example):
    name, datasets = example
    found, pins = results_digest(datasets), PINS.get(name, [])
    assert (revision_of(name), [found]) == (len(pins), pins[-1:]), (
        f"{name} gives {found}. If its results have changed on purpose, raise its number in "
        "_ops/caching/revisions.py and append that digest to PINS. Never replace a digest for a "
        "change in Feedline: caches on disk would go on serving the old results."
    )


def fingerprints(datasets):
    return [fingerprint(rows._plan, "cache", "1", thorough=True)[0] for rows in datasets]


def test_raising_the_revision_refills_a_cache(example, monkeypatch):
    name, datasets = example
    before = fingerprints(datasets)
    assert fingerprints(datasets) == before
    monkeypatch.setitem(REVISIONS, name, revision_of(name) + 1)
    assert set(fingerprints(datasets)).isdisjoint(before)


def test_moving_and_renaming_private_classes_refills_no_cache(example, monkeypatch):
    _, datasets = example
    before = fingerprints(datasets)
    modules = {name: module for name, module in sys.modules.items() if name[:10] == "feedline._"}
    monkeypatch.setattr(hashing, "tag_of", tag_of.__wrapped__)
    with ExitStack() as undo:

        def edit(kind, attribute):
            undo.callback(setattr, kind, attribute, old := getattr(kind, attribute))
            setattr(kind, attribute, f"{old}2")

        for name, module in modules.items():
            monkeypatch.setitem(sys.modules, f"{name}2", module)
            for kind in list(vars(module).values()):
                if isinstance(kind, type) and kind.__module__ == name:
                    edit(kind, "__module__")
                    for attribute in ("__name__", "__qualname__") if is_private(kind) else ():
                        edit(kind, attribute)
        assert fingerprints(datasets) == before


def test_every_step_has_an_example():
    public = {name for name in (*fl.__all__, *dir(fl.Dataset)) if name[0].islower()}
    assert (public | set(im.__all__)) - NO_STEPS - CHANGES_NO_ELEMENT == set(EXAMPLES)
    assert set(REVISIONS) <= set(EXAMPLES)


def descendants(kind):
    return {kind}.union(*map(descendants, kind.__subclasses__()))


def test_classes_that_can_take_each_others_place_have_different_tags():
    """Such as two kinds of column. A fingerprint has only the tag to tell them apart."""
    for module in pkgutil.walk_packages(fl.__path__, "feedline."):
        if module.name.startswith(("feedline._formats", "feedline._ops.encoding")):
            importlib.import_module(module.name)
    for base in (Stored, Rule):
        by_tag = defaultdict(list)
        for kind in filter(is_private, descendants(base) - {base}):
            by_tag[tag_of(kind)].append(kind)
        assert [kinds for kinds in by_tag.values() if len(kinds) > 1] == []


def test_a_field_that_equals_its_default_counts_as_left_out():
    @dataclass(frozen=True)
    class Options:
        unit: str = "ns"

    Options.__module__ = hashing.__name__

    def digest_of(options):
        (hasher := hashing.Hasher(thorough=True)).add(options)
        return hasher.hexdigest()

    assert digest_of(Options(json.loads('"ns"'))) == digest_of(Options()) != digest_of(Options("s"))
