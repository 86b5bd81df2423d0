"""For the command line: tells sounds, videos and COCO files, and how they are to be read."""

import io
import json
import re
from pathlib import Path
from typing import Any

from feedline._dataset import Dataset
from feedline._ops.extras import library
from feedline._storage.compression import open_unpacked
from feedline._storage.file_names import suffix_of
from feedline._storage.files import File, Files
from feedline.errors import FeedlineError, PlanError

_STARTS = {
    "audio": rb"(RIFF|RF64)....WAVE|fLaC[\0\x80]|FORM....AIF[FC]|ID3[\2-\4]\0|\xff[\xfb\xf3\xe3]"
    rb"|OggS.{24}(\x01vorbis|OpusHead)|....ftypM4A",
    "video": rb"\0...(ftyp(?!avi[fs]|hei[cx]|mif1)|moov|wide)|\x1aE\xdf\xa3|RIFF....AVI |FLV\x01"
    rb"|\0\0\x01\xba|0&\xb2u|OggS\0|G@[\0\x11].{185}G",
    # Where a second object starts a line, it is JSON Lines.
    "coco": rb"(?!.*\}\r?\n\{)(\xef\xbb\xbf)?\s*\{"
    rb'(?=.*"(info|licenses|images|annotations|categories)"\s*:\s*[\[{])'
    rb'.*"(file_name|bbox|segmentation|supercategory|date_created)"',
}
_ENDINGS = {
    "audio": "wav flac ogg oga opus mp3 aif aiff",
    "video": "mp4 m4v mov mkv webm avi mpg mpeg flv ogv wmv",
}
_MOST_FRAMES = 100_000


def media_format(head: bytes) -> str | None:
    return next((name for name, start in _STARTS.items() if re.match(start, head, re.S)), None)


def named_media_format(name: str) -> str | None:
    ending = suffix_of(name).lower().lstrip(".")
    return next((kind for kind, endings in _ENDINGS.items() if ending in endings.split()), None)


def without_side_files(paths: list[str], files: Files, kind: str) -> list[str]:
    """Patterns in place of a folder that also holds other files, such as transcripts."""
    endings = {Path(file.name).suffix for file in files}
    wanted = sorted(ending for ending in endings if named_media_format(f"a{ending}") == kind)
    if len(paths) > 1 or len(wanted) in (0, len(endings)) or "*" in paths[0]:
        return paths
    return [f"{paths[0].rstrip('/')}/**/*{ending}" for ending in wanted]


def coco_root(file: File) -> str:
    """The folder near the file that holds its first image."""
    if file.is_local:
        with open_unpacked(file) as stream:
            name = re.search(rb'"file_name"\s*:\s*("(?:[^"\\]|\\.)*")', stream.read())
        first = json.loads(name[1]).replace("\\", "/") if name else ""
        path = Path(file.path)
        part = path.stem.rpartition("_")[2]  # As in instances_val2017.json.
        for near in (path.parent, path.parent.parent if path.parent.name else Path("..")):
            for folder in (near / part, near / "images" / part, near / "images", near):
                if (folder / first).is_file():
                    return str(folder)
    raise PlanError(
        f"{file.path} is a COCO file, and its images are not beside it.\n"
        "  Name their folder: -o root=FOLDER."
    )


def decoded_in_full(rows: Dataset, kind: str) -> Dataset:
    """Every sample or frame is decoded, and little of it is kept. Damaged files are skipped."""
    if kind == "audio":
        return rows.decode_audio("data", sample_rate=1000, max_seconds=1e9, on_error="skip")
    if kind == "video":
        return rows.decode_video("data", frames=_MOST_FRAMES, size=1, pad=True, on_error="skip")
    # With a depth and channels given, no sound image is refused for what uint8 RGB would lose.
    small: dict[str, Any] = {"size": 8, "channels": 3, "dtype": "float32", "on_error": "skip"}
    if "data" in rows.element_spec:
        return rows.decode_image("data", **small)
    rows = rows.decode_image("image", unchanged="boxes", **small)
    has_masks = "mask" in rows.element_spec
    return rows.decode_image("mask", unchanged="image", **small) if has_masks else rows


def how_to_decode(rows: Dataset, kind: str) -> str:
    """A note on the first file, with the step that decodes it."""
    if kind == "coco":
        return 'Decode with .decode_image("image", boxes="boxes", box_format="xywh").'
    if kind == "images":
        return 'Decode with .decode_image("data").'
    try:
        if kind == "video":
            rows.take(1).decode_video("data", frames=1, size=8).peek()
            with library("av").open(io.BytesIO(rows.peek()["data"])) as video:
                stream, seconds = video.streams.video[0], (video.duration or 0) / 1e6
                rate = float(stream.average_rate or 0)
                found = f"{stream.width} x {stream.height} at {rate:.4g} frames a second"
            step = 'decode_video("data", frames=8)'
        else:
            rows.take(1).decode_audio("data", duration=0.01, pad=True).peek()
            sound = library("soundfile").info(io.BytesIO(rows.peek()["data"]))
            seconds, found = sound.duration, f"{sound.channels}-channel {sound.samplerate:,} Hz"
            step = f'decode_audio("data", sample_rate={sound.samplerate})'
    except FeedlineError as error:  # Also for a missing extra, which it names.
        return " ".join(str(error).split())
    return f"The first file has {seconds:.4g} s of {found}. Decode with .{step}."
