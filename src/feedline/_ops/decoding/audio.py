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
from feedline._core.origin import here
from feedline._core.spec import Spec
from feedline._core.structure import Array
from feedline._core.values import UnfitValue
from feedline._ops.decoding.decoder import (
    Decoder,
    clip_start,
    crop_seed,
    one_field,
    raising_or_skipping,
)
from feedline._ops.extras import library, require
from feedline._ops.field_step import NeverSkipped, SkipsUnfitRows
from feedline._ops.named_fields import Place
from feedline.errors import PlanError

_spare_files: dict[int, list[int]] = {}
_MOST_COPIED = 4 << 20
_MOST_VALUES = 1 << 30
_FILTER_SAMPLES = 256
"""How far the resampling filter reaches to each side, at the lower of the two rates."""
_MP3_LEAD_IN = 16_384
"""An MP3 frame may keep its bits in earlier frames."""
# libsndfile plays what is left of a cut file, and tells of the rest only in its log.
_CUT_CHUNK = re.compile(r"(?:data|SSND|Data Size|riff|Riff size) +: (\d+) \(should be (\d+)\)")
_CUT_OGG = re.compile(r"lacks an end-of-stream bit.*Junk after", re.DOTALL)
_UNKNOWN_SIZES = range(0x7FFF_0000, 0x1_0000_0000)
"""What programs that write to a pipe put in a header."""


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
            with suppress(UnfitValue), _opened(content) as sound:
                return int(sound.samplerate)
        raise NeverSkipped("is no sound in the first rows, so its rate is unknown.\n" + _RATE)

    @cached_property
    def _clip_size(self) -> int | None:
        return None if self.duration is None else max(1, round(self.duration * self.rate))

    def decoded_spec(self) -> Spec:
        return Spec((self._clip_size, *[self.channels] * (self.channels > 1)), np.float32)

    def decode(self, content: bytes, rng: Any) -> Array:
        with _opened(content) as sound:
            self._check_format(sound)
            frames = sound.frames
            if sound.format == "MP3" and b"Xing" not in content and b"Info" not in content:
                frames = self._frames_of_unheaded_mp3(sound)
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

    def _frames_of_unheaded_mp3(self, sound: Any) -> int:
        """Without the header, libsndfile's count is an estimate from the file's size."""
        self._check_amount(sound, sound.frames)
        frames = 0
        while more := len(sound.read(1 << 16, dtype="float32")):
            frames += more
        return frames

    def _check_amount(self, sound: Any, frames: int) -> None:
        seconds = frames / sound.samplerate
        if seconds > self.max_seconds and (self.duration is None or frames == sound.frames):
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
        lead_in = reach + _MP3_LEAD_IN * (sound.format == "MP3")
        # Both rates have a sample at the start of each period, so the clip stays in phase.
        periods = max(0, start * theirs // ours - lead_in) // theirs
        first, stop = periods * theirs, min(frames, -(-(start + count) * theirs // ours) + reach)
        self._check_amount(sound, stop - first)
        if first != sound.tell():
            sound.seek(first)
        samples: Array = sound.read(stop - first, dtype="float32", always_2d=True)
        if len(samples) < stop - first:
            raise UnfitValue(f"is cut short: it ends before sample {stop:,} of {frames:,}.")
        if self.channels == 1 < sound.channels:
            samples = samples.mean(axis=1, keepdims=True)
        if theirs != ours:
            samples = library("soxr").resample(samples, sound.samplerate, self.rate)
        return samples[start - periods * ours :][:count]


_RATE = "  Pass sample_rate= to bring all files to one rate."


@cache
def _sound_file() -> Any:
    class SoundFile(library("soundfile").SoundFile):  # type: ignore[misc]
        """It can seek, but says no: soundfile would seek after each read, and decode for that."""

        def seekable(self) -> bool:
            return False

    return SoundFile


@contextmanager
def _as_file(content: bytes) -> Iterator[Any]:
    """A descriptor where there are files in memory, since reading a `BytesIO` takes the GIL."""
    if not hasattr(os, "memfd_create") or len(content) > _MOST_COPIED:
        yield io.BytesIO(content)
        return
    # Files are used again, since new pages cost more than the copy. A forked child needs its own.
    spare = _spare_files.setdefault(os.getpid(), [])
    try:
        file = spare.pop()
    except IndexError:
        file = os.memfd_create("sound")
    try:
        if len(content) > os.pwrite(file, content, 0):
            raise MemoryError
        os.ftruncate(file, len(content))
        os.lseek(file, 0, os.SEEK_SET)
        yield file
    finally:
        spare.append(file)


@contextmanager
def _opened(content: bytes) -> Iterator[Any]:
    soundfile = library("soundfile")
    try:
        with _as_file(content) as file, _sound_file()(file, closefd=False) as sound:
            log = sound.extra_info
            sizes = [(int(told), int(found)) for told, found in _CUT_CHUNK.findall(log)]
            # Some programs count the header as data.
            is_cut = any(told > found + 64 and told not in _UNKNOWN_SIZES for told, found in sizes)
            if is_cut or _CUT_OGG.search(log):
                raise UnfitValue("is cut short.")
            yield sound
    except soundfile.LibsndfileError as error:
        if content[4:8] == b"ftyp":
            raise UnfitValue("is M4A or MP4, which is not read.\n  Convert it to FLAC.") from None
        raise UnfitValue(
            f"is damaged, or no sound that can be read: {error.error_string}"
        ) from None


class _DecodeOrSkip(SkipsUnfitRows, DecodeAudio):
    """`decode_audio` with `on_error="skip"`."""

    def settings(self) -> dict[str, Any]:
        return {"duration": self.duration, "pad": self.pad, "max_seconds": self.max_seconds}
