"""`feedline inspect` and `verify` on images, sounds, videos and COCO files."""

import io
import json
import re
from itertools import islice
from pathlib import Path

import av
import pytest

import feedline as fl
from tests.formats.images.test_coco import document
from tests.ops.decoding.recordings import sound, video
from tests.ops.images.pictures import encoded, noise
from tests.storage.test_cli import inspected, run  # noqa: F401

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def followed(found):
    """The dataset that the printed call and the printed decoder give."""
    step = re.search(r"Decode with (\..*)\.$", found["notes"][-1])[1]
    return eval(found["python"] + step, {"fl": fl})


@pytest.mark.parametrize(
    "kind", ["WAV", "FLAC", "OGG", "MP3", "AIFF", "mp4", "matroska", "avi", "mpegts"]
)
def test_told_by_content(inspected, run, kind):
    is_sound = kind.isupper()
    write({"data": sound(format=kind) if is_sound else video(format=kind, codec="mpeg4")})
    found = inspected("data")
    assert (found["version"], found["rows"]) == (1, 1)
    assert found["format"] == ("audio" if is_sound else "video")
    assert ("1 s of 1-channel 16,000 Hz" if is_sound else "1.6 s of 48 x 32") in found["notes"][-1]
    assert followed(found).peek()["data"].shape == ((16_000,) if is_sound else (8, 32, 48, 3))
    assert run("verify", "data")[0] == 0


def test_class_folders_with_transcripts(inspected):
    write({"words/no/1.wav": sound(), "words/yes/2.FLAC": sound(format="FLAC")})
    assert inspected("words")["python"] == 'fl.read_files("words", labels=True)'
    write({"words/no/1.txt": b"no", "words/LICENSE": b"free"})
    found = inspected("words")
    assert (found["files"], found["rows"], followed(found).class_names) == (2, 2, ["no", "yes"])
    assert "label" not in inspected("words", "-o", "labels=False")["sample"][0]


def test_verify_names_each_damaged_file(run, inspected):
    whole, clip = sound(3, format="FLAC"), bytearray(video(80))
    frames_end = clip.index(b"moov")
    clip[frames_end - 900 : frames_end - 100] = bytes(800)
    write({"a/0.flac": b"", "a/1.flac": whole, "a/2.flac": whole[:-999]})
    write({"v/0.mp4": video(), "v/1.mp4": bytes(clip)})
    for folder, damaged in (("a", ["0.flac", "2.flac"]), ("v", ["1.mp4"])):
        status, output = run("verify", folder)
        assert (status, re.findall(r"\d\.(?:flac|mp4)", output)) == (1, damaged), output
        assert "Read 1 row" in output
    assert "0.flac" in inspected("a")["notes"][-1]


@pytest.mark.parametrize(
    ("paths", "rows"),
    [(["set/dog/1.png"], 1), (["set/*/*.png"], 3), (["set/cat/1.png", "set/dog/1.png"], 2)],
)
def test_images_that_are_not_one_folder(inspected, run, paths, rows):
    image = encoded(noise(40, 30))
    write({f"set/{name}.png": image for name in ("cat/1", "dog/1", "dog/2")})
    found = inspected(*paths)
    assert (found["format"], found["rows"]) == ("images", rows)
    assert [row["data"].shape for row in followed(found)] == [(40, 30, 3)] * rows
    assert run("verify", *paths)[0] == 0
    write({"set/dog/1.png": image[:-99]})
    status, output = run("verify", *paths)
    assert (status, "dog/1.png" in output, "damage in 1 place" in output) == (1, True, True)


def test_verify_decodes_frames_that_no_other_needs(run):
    content = video(12, crf="1", **{"x264-params": "bframes=1:b-adapt=0"})
    with av.open(io.BytesIO(content)) as container:
        *_, spare = islice(container.demux(), 3)
    damaged = bytearray(content)
    damaged[spare.pos + 5 : spare.pos + spare.size] = b"\xff" * (spare.size - 5)
    write({"v.mp4": bytes(damaged)})
    assert run("verify", "v.mp4")[0] == 1


def test_verify_names_damaged_images_and_masks_and_no_sound_ones(run):
    levels = noise(9, 9)[..., 0]
    whole = [encoded(levels.astype("uint16") * 4), encoded(levels.astype("float32"), "TIFF")]
    write({f"{folder}/{n}.png": whole[n % 2] for folder in ("scans", "masks") for n in range(40)})
    assert run("verify", "scans") == (0, "Read 40 rows as images: no damage.\n")
    write({f"scans/{n}.png": b"cut" for n in range(30, 37)} | {"masks/7.png": b"cut"})
    status, output = run("verify", "scans", "-o", "masks=masks")
    assert (status, sorted(map(int, re.findall(r"(\d+)\.png", output)))) == (1, [7, *range(30, 37)])
    assert "Read 32 rows as images: damage in 8 places" in output


@pytest.mark.parametrize(
    ("path", "listing", "root"),
    [
        ("annotations/instances_val.json", "annotations/instances_val.json", "val"),
        ("set", "set/annotations/instances_val.json", "set/images/val"),
        ("train", "train/_annotations.coco.json", "train"),
    ],
)
def test_coco_finds_its_images(inspected, run, path, listing, root):
    write({listing: json.dumps(document(), indent=1).encode()})
    assert "-o root=FOLDER" in run("inspect", listing)[1]
    write({f"{root}/{name}.png": encoded(noise(40, 40)) for name in ("a", "sub/b", "c")})
    found = inspected(path)
    assert (found["format"], found["rows"]) == ("coco", 3)
    assert found == {**inspected(listing, "-o", f"root={root}"), "python": found["python"]}
    assert [len(row["boxes"]) for row in followed(found)] == [1, 0, 2]
    write({f"{root}/c.png": b"cut"})
    assert "c.png" in run("verify", path)[1]


def test_text_that_starts_alike_stays_text(inspected):
    write({"a": b"ID3,x\n1,2\n", "b": b'{"images": [{"file_name": "a"}]}\n' * 2})
    assert [inspected(name)["format"] for name in "ab"] == ["csv", "jsonl"]
