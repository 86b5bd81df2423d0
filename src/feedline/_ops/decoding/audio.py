"""`decode_audio`."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from math import gcd
from typing import Any

import numpy as np

from feedline._core.arguments import flag, positive_seconds, whole_number
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.node import Node
from feedline._core.origin import here
from feedline._core.spec import Spec
from feedline._core.structure import Array
from feedline._core.values import UnfitValue
from feedline._ops.decoding.decoder import (
    Decoder,
    UnreadFile,
    clip_start,
    crop_seed,
    one_field,
    raising_or_skipping,
)
from feedline._ops.extras import library, require
from feedline._ops.field_step import NeverSkipped, SkipsUnfitRows
from feedline._ops.named_fields import NamedFields, Place
from feedline.errors import PlanError

_File = io.FileIO | io.BytesIO

_MOST_VALUES = 1 << 30
_FILTER_SAMPLES = 256
"""How far the resampling filter reaches to each side, at the lower of the two rates."""
_LEAD_IN = {"MPEG_LAYER_III": 16_384, "MPEG_LAYER_II": 16_384, "OPUS": 32_768}
"""An MP3 frame may keep its bits in earlier frames, and Opus predicts from them."""
# libsndfile plays what is left of a cut file, and tells of the rest only in its log.
_CUT_CHUNK = re.compile(r"(?:data|SSND|Data Size|riff|Riff size) +: (\d+) \(should be (\d+)\)")
_UNKNOWN_SIZES = range(0x7FFF_0000, 0x1_0000_0000)
"""What programs that write to a pipe put in a header."""
_UNKNOWN_FRAMES = 2**63 - 1
_LARGEST_OGG_PAGE, _LARGEST_VORBIS_BLOCK = 65_307, 8192
_MPEG_FRAME = re.compile(rb"\xff[\xe2-\xe5\xf2-\xf5\xfa-\xfd][\x10-\xef]")
_OGG_START = re.compile(rb"OggS\0\x02\0{8}(....)", re.DOTALL)
"""The first page of a stream, and that stream's number."""
_MP3_HEADER = re.compile(rb"\xff[\xe2-\xfb]..\0{9,32}(Xing|Info)\0\0\0", re.DOTALL)
_SPARE_FRAMES = 4
"""Encoders differ in which frames they count, and a tag may seem to hold a few."""
_JOINED = (
    "is several recordings, of which only the first can be read.\n  Convert it to FLAC with FFmpeg."
)
_KILOBITS = {
    "MPEG-1, layer 2": (0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    "MPEG-1, layer 3": (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    "MPEG-2": (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}


def decode_audio(
    self: D,
    field: Place = None,
    *,
    sample_rate: int | None = None,
    duration: float | None = None,
    crop: str = "start",
    seed: int | None = None,
    pad: bool = False,
    channels: int = 1,
    max_seconds: float = 3600,
    on_error: str = "raise",
) -> D:
    """Replaces a field's bytes with float32 samples. It uses all cores.

    It reads WAV, FLAC, Ogg Vorbis, Opus, MP3 and AIFF. The channels are averaged, to the shape
    (samples,). With more `channels` it is (samples, channels), and a mono file is repeated.

    Every file is brought to `sample_rate`. Without it, files of different rates are an error.

    `duration` keeps that many seconds, and decodes no more. `crop` says from where: `"start"`,
    `"center"`, or `"random"`, which draws afresh in every epoch. A shorter file is an error, unless
    `pad=True` adds silence. Without `duration`, a batch is an `fl.Ragged`.

    A damaged or empty file, or more than `max_seconds` to decode, is a `DataError`.
    `on_error="skip"` leaves its row out, counts it in `ds.skipped`, and makes a stream.

    >>> import io, soundfile
    >>> soundfile.write(file := io.BytesIO(), np.zeros(88_200), 44_100, format="FLAC")
    >>> sounds = fl.from_arrays({"sound": [file.getvalue()]})
    >>> sounds.decode_audio("sound", sample_rate=16_000, duration=0.5).peek()["sound"].shape
    (8000,)
    """
    name, plan = "decode_audio", self._plan
    require(here(name), "soundfile", "soxr")
    drawn = crop_seed(crop, seed, name)
    most = positive_seconds(max_seconds, "max_seconds", name)
    if duration is not None:
        if (duration := positive_seconds(duration, "duration", name)) > most:
            raise PlanError(
                f"{here(name)} got a duration of {duration:g} seconds, and max_seconds is {most:g}."
                "\n  If it is a number of samples, divide it by the rate."
            )
    elif crop != "start" or pad:
        raise PlanError(f"{here(name)} needs a duration for crop= or pad=.")
    if sample_rate is not None:
        sample_rate = whole_number(sample_rate, "sample_rate", name, least=100, most=1_536_000)
    node = raising_or_skipping(plan, on_error, name, DecodeAudio, _DecodeOrSkip)(
        plan,
        one_field(field, name, "a sound"),
        sample_rate,
        duration,
        crop,
        flag(pad, "pad", name),
        whole_number(channels, "channels", name, most=1024),
        most,
        seed=drawn,
    )
    return self._then(node.checked())


@dataclass(frozen=True, eq=False, repr=False)
class DecodeAudio(Decoder):
    """Decodes each row's sound, or a clip of it, at one rate."""

    sample_rate: int | None
    duration: float | None
    crop: str
    pad: bool
    channels: int
    max_seconds: float

    name = "decode_audio"

    @property
    def fixes_size(self) -> bool:
        return self.duration is not None

    @property
    def spec_is_observed(self) -> bool:
        return (self.fixes_size and self.sample_rate is None) or self.input.spec_is_observed

    @property
    def varies_in_length(self) -> bool:
        return self.duration is None

    @cached_property
    def rate(self) -> int:
        """The rate of the result: that of the first readable file, unless one was given."""
        if self.sample_rate is not None:
            return self.sample_rate
        for content in self.sampled_contents():
            with suppress(UnfitValue), _opened(_Content(content)) as sound:
                return int(sound.samplerate)
        raise NeverSkipped("is no sound in the first rows, so its rate is unknown.\n" + _RATE)

    @cached_property
    def _clip_size(self) -> int | None:
        return None if self.duration is None else max(1, round(self.duration * self.rate))

    def decoded_spec(self) -> Spec:
        return Spec((self._clip_size, *[self.channels] * (self.channels > 1)), np.float32)

    def compute(self, values: list[Any], rng: Any) -> list[Any]:
        def clip_of(descriptor: int, _: int) -> Array:
            return self._decoded(io.FileIO(descriptor, closefd=False), rng)

        if isinstance(values[0], UnreadFile):  # Only the clip's part of it is read.
            return [values[0].read(clip_of)]
        return super().compute(values, rng)

    def decode(self, content: bytes, rng: Any) -> Array:
        return self._decoded(_Content(content), rng)

    def _decoded(self, file: _File, rng: Any) -> Array:
        with _opened(file) as sound:
            self._check_format(sound)
            if sound.format == "OGG" and _is_chained_ogg(file, reads_all=self.duration is None):
                raise UnfitValue(_JOINED)
            whole = _unheaded_mp3(_peek(file), sound) if sound.format == "MP3" else None
            if whole is None:
                is_told = sound.frames != _UNKNOWN_FRAMES
                return self._clip(sound, sound.frames if is_told else self._counted(sound), rng)
        content, frames = whole
        with _opened(_Content(content)) as sound:
            return self._clip(sound, frames, rng)

    def _clip(self, sound: Any, frames: int, rng: Any) -> Array:
        if frames == 0:
            raise UnfitValue("holds no samples: it is empty, or cut short.")
        total = max(1, int(frames * self.rate / sound.samplerate + 0.5))
        count = self._clip_size or total
        if count > total and not self.pad:
            raise UnfitValue(
                f"lasts {frames / sound.samplerate:.6g} seconds, and duration is "
                f"{self.duration:g}.\n  Pass pad=True to add silence, or on_error='skip'."
            )
        start = clip_start(total - count, self.crop, rng)
        samples = self._resampled(sound, frames, start, min(count, total))
        if len(samples) < count:
            samples = np.pad(samples, ((0, count - len(samples)), (0, 0)))
        if self.channels == 1:
            return samples[:, 0]
        return np.broadcast_to(samples, (count, self.channels))

    def _check_format(self, sound: Any) -> None:
        if self.sample_rate is None and sound.samplerate != self.rate:
            raise NeverSkipped(
                f"has {sound.samplerate:,} samples a second, and the first file has {self.rate:,}."
                f"\n{_RATE}"
            )
        if self.channels > 1 and sound.channels not in (1, self.channels):
            raise UnfitValue(
                f"has {sound.channels} channels, not {self.channels}.\n  channels=1 averages them."
            )

    def _counted(self, sound: Any) -> int:
        """A FLAC file that was written to a pipe does not tell its length."""
        frames = 0
        while more := len(sound.read(1 << 16, dtype="float32")):
            if (frames := frames + more) > self.max_seconds * sound.samplerate:
                raise UnfitValue(
                    f"does not tell its length, which is over max_seconds={self.max_seconds:g}.\n"
                    "  Convert it into a file, not a pipe, or raise max_seconds=."
                )
        return frames

    def _check_amount(self, sound: Any, frames: int) -> None:
        seconds = frames / sound.samplerate
        if seconds > self.max_seconds and self.duration is None:
            raise UnfitValue(
                f"lasts {seconds:,.0f} seconds, and max_seconds is {self.max_seconds:g}.\n"
                "  Take a clip with duration=, or raise max_seconds=."
            )
        if max(frames, seconds * self.rate) * sound.channels > _MOST_VALUES:
            raise UnfitValue(
                f"would decode to more than {_MOST_VALUES:,} values.\n  Take a shorter duration=."
            )

    def _resampled(self, sound: Any, frames: int, start: int, count: int) -> Array:
        """Samples `start` to `start + count` of the whole file, as it is at the new rate."""
        common = gcd(sound.samplerate, self.rate)
        theirs, ours = sound.samplerate // common, self.rate // common
        reach = 0 if theirs == ours else _FILTER_SAMPLES * -(-theirs // ours)
        lead_in = reach + _LEAD_IN.get(sound.subtype, 0)
        # Both rates have a sample at the start of each period, so the clip stays in phase.
        periods = max(0, min(start * theirs // ours - lead_in, sound.last_seek)) // theirs
        first, stop = periods * theirs, min(frames, -(-(start + count) * theirs // ours) + reach)
        self._check_amount(sound, stop - first)
        sound.go_to(first)
        samples: Array = sound.read(stop - first, dtype="float32", always_2d=True)
        if len(samples) < stop - first:
            raise UnfitValue(f"is cut short: it ends before sample {stop:,} of {frames:,}.")
        if self.channels == 1 < sound.channels:
            samples = samples.mean(axis=1, keepdims=True)
        if theirs != ours:
            samples = library("soxr").resample(samples, sound.samplerate, self.rate)
        return samples[start - periods * ours :][:count]


def rate_of(node: Node) -> tuple[NamedFields, int] | None:
    """The field that a step decodes as sound, and its rate. It runs no user's function."""
    if isinstance(node, DecodeAudio) and (node.sample_rate or not node.input.spec_is_observed):
        with suppress(UnfitValue):
            return node.fields, node.rate
    return None


_RATE = "  Pass sample_rate= to bring all files to one rate."


@cache
def _sound_file() -> Any:
    class SoundFile(library("soundfile").SoundFile):  # type: ignore[misc]
        """It says that it cannot seek: soundfile would seek after each read, and decode for it."""

        last_seek = _UNKNOWN_FRAMES
        """The last frame to which it can seek exactly."""

        def seekable(self) -> bool:
            return False

        def go_to(self, frame: int) -> None:
            if not super().seekable():  # As in GSM. It is still at its start.
                for start in range(0, frame, 1 << 16):
                    self.read(min(1 << 16, frame - start), dtype="int16")
            elif frame != self.tell():
                self.seek(frame)

    return SoundFile


class _Content(io.BytesIO):
    """A damaged header may send libsndfile before the start, and it can take no exception."""

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return super().seek(max(0, offset) if whence == os.SEEK_SET else offset, whence)


def _peek(file: _File, last: int | None = None) -> bytes:
    """The content, or its `last` bytes. The position stays, for libsndfile goes on from it."""
    position, size = file.tell(), file.seek(0, os.SEEK_END)
    file.seek(max(0, size - (last or size)))
    content = file.read()
    file.seek(position)
    return content


@contextmanager
def _opened(file: _File) -> Iterator[Any]:
    if not (head := file.read(8)):
        raise UnfitValue("is empty.")
    if head[4:] == b"ftyp":
        raise UnfitValue("is M4A or MP4, which is not read.\n  Convert it to FLAC.")
    file.seek(0)
    # A descriptor is read without the GIL. On Windows, libsndfile may not share Python's.
    source = file.fileno() if isinstance(file, io.FileIO) and os.name == "posix" else file
    try:
        with _sound_file()(source, closefd=False) as sound:
            if _is_cut_ogg(file) if sound.format == "OGG" else _has_cut_chunk(sound.extra_info):
                raise UnfitValue("is cut short.")
            if sound.subtype == "VORBIS":  # A seek into the last page lands beside its frame.
                sound.last_seek = sound.frames - _frames_in_last_page(file) - _LARGEST_VORBIS_BLOCK
            yield sound
    except library("soundfile").LibsndfileError as error:
        reason = error.error_string
        raise UnfitValue(f"is damaged, or no sound that can be read: {reason}") from None


def _has_cut_chunk(log: str) -> bool:
    sizes = [(int(told), int(found)) for told, found in _CUT_CHUNK.findall(log)]
    # Some programs count the header as data.
    return any(told > found + 64 and told not in _UNKNOWN_SIZES for told, found in sizes)


def _is_cut_ogg(file: _File) -> bool:
    """Whether it ends within a page. Many recorders never mark their last page as the last."""
    page = _peek(file, _LARGEST_OGG_PAGE).rpartition(b"OggS\0")[2]
    if len(page) < 22:  # The rest of a page's header, which ends with its number of segments.
        return True
    after = len(page) - 22 - page[21] - sum(page[22 : 22 + page[21]])
    return after < 0 or (0 < after < 5 and b"OggS".startswith(page[-after:]))


def _is_chained_ogg(file: _File, reads_all: bool) -> bool:
    """Whether a stream begins after others. Streams that play together all begin at the start."""
    position, _ = file.tell(), file.seek(0)
    streams = _OGG_START.findall(re.split(rb"OggS\0[^\x02]", file.read(4096))[0])
    file.seek(position)
    content = _peek(file, None if reads_all else _LARGEST_OGG_PAGE)
    _, found, last = content.rpartition(b"OggS\0")
    is_other = bool(found) and last[9:13] not in streams
    return bool(streams) and (is_other or len(_OGG_START.findall(content)) > len(streams))


def _frames_in_last_page(file: _File) -> int:
    """Each page of Ogg tells the frame at which it ends, or -1."""
    pages = _peek(file, 2 * _LARGEST_OGG_PAGE).split(b"OggS\0")
    before, last = (int.from_bytes(page[1:9], "little", signed=True) for page in pages[-2:])
    return last - before


def _unheaded_mp3(content: bytes, sound: Any) -> tuple[bytes, int] | None:
    """For an MP3 with no header that tells its length: a copy that is read whole, and that length.

    libsndfile guesses the length from the sizes of the file and of its first frame, and reads no
    further. An empty tag in front makes the guess large enough.
    """
    start = 0
    while content.startswith(b"ID3", start):
        start += 10 + sum(n << 7 * i for i, n in enumerate(content[start + 9 : start + 5 : -1]))
    layer, is_first_version = 2 + sound.subtype.endswith("III"), sound.samplerate >= 32_000
    kilobits = _KILOBITS[f"MPEG-1, layer {layer}" if is_first_version else "MPEG-2"]
    samples = 1152 if is_first_version or layer == 2 else 576
    sizes, end, at, told = list[int](), start, start, None
    while frame := _MPEG_FRAME.search(content, at):
        begin, flags = frame.start(), frame[0][2]
        size = samples * 125 * kilobits[flags >> 4] // sound.samplerate + (flags >> 1 & 1)
        if not sizes and (header := re.search(b"Xing|Info", content[begin : begin + 42])):
            numbers = content[begin : begin + 54][header.end() :]
            has, told, stated = (int.from_bytes(numbers[i : i + 4]) for i in (0, 4, 8))
            # Frames are counted only if more than a short tag follows the bytes that it states.
            if not has & 1 or (has & 2 and len(content) <= begin + stated + 128):
                return None
            if _MP3_HEADER.search(content, begin + size):
                raise UnfitValue(_JOINED)
        # A frame has a neighbour. In a tag's picture, its first bytes may be there by chance.
        if begin == end or content.startswith(frame[0][:2], begin + size):
            sizes.append(size)
            end = begin + size
        at = max(end, begin + 1)
    if told is not None:
        if 0 < told < len(sizes) - _SPARE_FRAMES:
            raise UnfitValue(_JOINED)
        return None
    if end > len(content) or (0 < len(content) - end < 3 and content[end] == 0xFF):
        raise UnfitValue("is cut short.\n  If the recording was stopped there, convert it to FLAC.")
    if not sizes:
        return None
    room = (len(sizes) + 1) * max(sizes) - sum(sizes)
    tag = b"ID3\4\0\0" + bytes(room >> shift & 127 for shift in (21, 14, 7, 0)) + bytes(room)
    return tag + content[start:], len(sizes) * samples


class _DecodeOrSkip(SkipsUnfitRows, DecodeAudio):
    """`decode_audio` with `on_error="skip"`."""

    def settings(self) -> dict[str, Any]:
        return {"duration": self.duration, "pad": self.pad, "max_seconds": self.max_seconds}
