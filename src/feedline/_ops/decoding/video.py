"""`decode_video`."""

import io
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from feedline._core.arguments import flag, whole_number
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
from feedline._ops.field_step import SkipsUnfitRows
from feedline._ops.images.geometry import Size, optional_size
from feedline._ops.named_fields import Place

_this_thread = threading.local()
_MOST_PIXELS = 8192 * 4352
_MOST_BYTES = 4 << 30
_MOST_COUNTED = 100_000
"""How many frames are decoded in order to count them."""
# Without playlists, which would make FFmpeg open the files and addresses that they name.
_CONTAINERS = (
    "mov,matroska,avi,mpeg,mpegts,mpegvideo,flv,ogg,asf,mxf,nut,dv,ivf,gif,h264,hevc,yuv4mpegpipe"
)


def decode_video(
    self: D,
    field: Place = None,
    *,
    frames: int,
    stride: int = 1,
    size: int | Sequence[int] | None = None,
    fit: str = "stretch",
    crop: str = "start",
    seed: int | None = None,
    pad: bool = False,
    on_error: str = "raise",
) -> D:
    """Replaces a field's bytes with a clip of upright uint8 RGB: (frames, height, width, 3).

    The frames are `stride` apart, and are those of a full decode, though decoding starts at the
    nearest key frame. `crop` says where the clip lies in time: at the `"start"`, in the `"center"`,
    or at `"random"`, afresh in every epoch. A shorter video is an error, unless `pad=True` repeats
    its last frame. `size` is (height, width), and `fit` is `"stretch"`, or `"crop"` the centre.

    It uses all cores. A damaged or empty file is a `DataError`. `on_error="skip"` leaves its row
    out, counts it in `ds.skipped`, and makes a stream.

    >>> videos = fl.from_arrays({"video": [b"..."]})
    >>> videos.decode_video("video", frames=8, stride=2, size=112, crop="random").element_spec
    {'video': Spec((8, 112, 112, 3), 'uint8')}
    """
    name, plan = "decode_video", self._plan
    require(here(name), "av")
    node = raising_or_skipping(plan, on_error, name, DecodeVideo, _DecodeOrSkip)(
        plan,
        one_field(field, name, "a video"),
        whole_number(frames, "frames", name, most=_MOST_COUNTED),
        whole_number(stride, "stride", name, most=_MOST_COUNTED),
        optional_size(size, fit, name, "stretch", "crop"),
        fit,
        crop,
        flag(pad, "pad", name),
        seed=crop_seed(crop, seed, name),
    )
    return self._then(node.checked())


@dataclass(frozen=True, eq=False, repr=False)
class DecodeVideo(Decoder):
    """Decodes a clip of each row's video."""

    frames: int
    stride: int
    size: Size | None
    fit: str
    crop: str
    pad: bool

    name = "decode_video"

    @property
    def fixes_size(self) -> bool:
        return self.size is not None

    def decoded_spec(self) -> Spec:
        return Spec((self.frames, *(self.size or (None, None)), 3), np.uint8)

    def decode(self, content: bytes, rng: Any) -> Array:
        with _opened(content) as video:
            if (times := video.frame_times()) is not None:
                chosen = self._chosen(len(times), rng)
                clip = self._clip(video.frames_at(times, chosen), len(chosen))
                if clip is not None:
                    return clip
            # Its packets do not tell which frames it has, or seeking has failed.
            count = sum(1 for _ in islice(video.all_frames(), _MOST_COUNTED + 1))
            if count > _MOST_COUNTED:
                raise UnfitValue(
                    f"has more than {_MOST_COUNTED:,} frames, and no times to seek by.\n"
                    "  Convert it to MP4."
                )
            chosen = self._chosen(count, rng)
            wanted, frames = set(chosen), enumerate(video.all_frames())
            clip = self._clip((frame for n, frame in frames if n in wanted), len(chosen))
            if clip is None:
                raise UnfitValue("is damaged: it gives other frames on each reading.")
            return clip

    def _chosen(self, count: int, rng: Any) -> list[int]:
        """The numbers of the clip's frames, each once, in a video that has `count`."""
        span = (self.frames - 1) * self.stride + 1
        if count == 0:
            raise UnfitValue("holds no frames.")
        if count < span and not self.pad:
            raise UnfitValue(
                f"has {count:,} frames, and {self.frames:,} with a stride of {self.stride} need "
                f"{span:,}.\n  Pass pad=True to repeat its last frame, or on_error='skip'."
            )
        start = clip_start(count - span, self.crop, rng)
        return sorted({min(n, count - 1) for n in range(start, start + span, self.stride)})

    def _clip(self, frames: Iterator[Any], count: int) -> Array | None:
        """From `count` frames, of which the last fills the rest. None if fewer come."""
        clip = None
        for row, frame in enumerate(frames):
            pixels, is_last = self._pixels(frame), row == count - 1
            if clip is None:
                if self.frames * pixels.size > _MOST_BYTES:
                    raise UnfitValue(f"would be a clip of over {_MOST_BYTES >> 30} GiB.\n{_SIZE}")
                clip = np.empty((self.frames, *pixels.shape), np.uint8)
            if pixels.shape != clip.shape[1:]:
                raise UnfitValue(f"changes its size within the clip.\n{_SIZE}")
            clip[row : None if is_last else row + 1] = pixels
            if is_last:
                return clip
        return None

    def _pixels(self, frame: Any) -> Array:
        turns = round(frame.rotation / 90) % 4
        height, width = frame.height, frame.width
        high, wide = self.size[:: -1 if turns % 2 else 1] if self.size else (height, width)
        scale = max(high / height, wide / width)
        if self.fit == "crop":
            height, width = max(high, round(height * scale)), max(wide, round(width * scale))
        else:
            height, width = high, wide
        if not hasattr(_this_thread, "reformatter"):  # Its tables cost as much as five frames.
            _this_thread.reformatter = library("av").video.reformatter.VideoReformatter()
        rgb = _this_thread.reformatter.reformat(frame, width, height, "rgb24", threads=1)
        pixels: Array = rgb.to_ndarray()
        top, left = (height - high) // 2, (width - wide) // 2
        pixels = pixels[top : top + high, left : left + wide]
        return np.rot90(pixels[::-1] if _is_mirrored(frame) else pixels, turns)


_SIZE = "  Pass a size=."


def _is_mirrored(frame: Any) -> bool:
    """As from a front camera. Its `rotation` then holds for the frame with its rows reversed."""
    with suppress(KeyError, ValueError):  # PyAV raises the second for side data that it lacks.
        # `frame.side_data` makes a cycle, which would keep the pixels until it is collected.
        side_data = library("av").sidedata.sidedata.SideDataContainer(frame)
        a, b, _, c, d = struct.unpack_from("5i", side_data["DISPLAYMATRIX"])
        return bool(a * d < b * c)
    return False


class _Video:
    """The packets of a file's main video stream. Listing them decodes nothing."""

    def __init__(self, container: Any, content: bytes) -> None:
        stream = container.streams.best("video")
        if stream is None or stream.disposition & library("av").stream.Disposition.attached_pic:
            raise UnfitValue("holds no video.")
        self.codec = codec = stream.codec_context
        if codec is None:
            raise UnfitValue("is in a codec that this build of PyAV cannot decode.")
        if codec.width * codec.height > _MOST_PIXELS:
            raise UnfitValue(f"has frames of {codec.width:,} by {codec.height:,}, beyond 8K.")
        codec.thread_count = 1  # Other rows keep the other cores busy.
        codec.options = {"max_pixels": str(_MOST_PIXELS)}
        codec.open()  # AV1's decoder keeps for good the `skip_frame` with which it was opened.
        # Only Matroska's length must be compared with all of its streams.
        is_matroska = container.format.name.startswith("matroska")
        packets = [p for p in container.demux(*([] if is_matroska else [stream])) if p.size]
        self.packets = [packet for packet in packets if packet.stream_index == stream.index]
        self._times_rise = False
        if _is_cut(container, stream, packets, content):
            raise UnfitValue("is cut short.")

    def frame_times(self) -> list[int] | None:
        """The time of each frame that a full decode gives, or None if the packets do not tell."""
        times = [packet.pts for packet in self.packets if not packet.is_discard]
        if not times or len(set(times)) < len(times) or any(p.pts is None for p in self.packets):
            return None
        in_order, first = sorted(times), self.packets[0]
        self._times_rise = times == in_order
        starts_whole = first.is_keyframe and first.pts <= in_order[0]
        return in_order if starts_whole and not self._has_made_up_times() else None

    def _has_made_up_times(self) -> bool:
        """Frames may be stored out of order. If their times are not, as in AVI, those are wrong."""
        return self._times_rise and bool(self.codec.has_b_frames)

    def frames_at(self, times: list[int], chosen: list[int]) -> Iterator[Any]:
        """The frames with these numbers. It ends early if one does not come whole."""
        wanted = [times[number] for number in chosen]
        # Other codecs may have packets that are no frames, which shows only if all are decoded.
        expected = wanted if self.codec.has_b_frames else times[chosen[0] : chosen[-1] + 1]
        keys = (n for n, p in enumerate(self.packets) if p.is_keyframe and p.pts <= wanted[0])
        key, *later = self.packets[max(keys, default=0) :]
        # Frames that are shown before the key frame may depend on earlier ones.
        packets = [key, *(packet for packet in later if packet.pts > key.pts)]
        needed, kept = set(expected), set(wanted)
        frames = (frame for frame in self._decoded(packets, needed) if frame.pts in needed)
        with suppress(UnfitValue, library("av").FFmpegError):
            for time, frame in zip(expected, frames, strict=False):
                if frame.pts != time or self._has_made_up_times():
                    return
                if time in kept:
                    yield frame

    def all_frames(self) -> Iterator[Any]:
        self.codec.flush_buffers()
        return self._decoded(self.packets, None)

    def _decoded(self, packets: list[Any], needed: set[int] | None) -> Iterator[Any]:
        """Frames at times that are not `needed` are left out, where no other depends on them."""
        for packet in [*packets, None]:
            is_spare = packet is not None and needed is not None and packet.pts not in needed
            self.codec.skip_frame = "NONREF" if is_spare else "DEFAULT"
            for frame in self.codec.decode(packet):
                if frame.is_corrupt:
                    raise UnfitValue("is damaged: a frame cannot be decoded.")
                yield frame


def _is_cut(container: Any, stream: Any, packets: list[Any], content: bytes) -> bool:
    """Whether the packets end before the header says, which each format does in its own way."""
    kind = container.format.name.partition(",")[0]
    if kind == "mov":
        return len(packets) < len(stream.index_entries)
    if kind == "avi" and packets:  # Its count includes empty frames, so the bytes must lack too.
        at = size = 0
        while content.startswith(b"RIFF", at):
            at += 8 + (size := int.from_bytes(content[at + 4 : at + 8], "little"))
        is_piped = size == 0xFFFF_FFFF
        return at > len(content) and not is_piped and (packets[-1].dts or 0) + 1 < stream.frames
    if kind == "matroska":
        timed = (packet for packet in packets if packet.pts is not None)
        end = max((float(p.time_base) * (p.pts + (p.duration or 0)) for p in timed), default=0)
        return bool(end + 0.5 < (container.duration or 0) / 1e6)
    return False


@contextmanager
def _opened(content: bytes) -> Iterator[_Video]:
    av = library("av")
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    if content[4:8] == b"ftyp":  # MP4's header tells all, so no frame need be decoded to probe it.
        options |= {"probesize": "32", "skip_frame": "all"}
    try:
        stream = io.BytesIO(content)
        with av.open(stream, options=options, metadata_errors="ignore") as container:
            yield _Video(container, content)
    except (av.FFmpegError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UnfitValue(f"is damaged, or no video that can be read: {reason}.") from None


class _DecodeOrSkip(SkipsUnfitRows, DecodeVideo):
    """`decode_video` with `on_error="skip"`."""

    def settings(self) -> dict[str, Any]:
        return {"frames": self.frames, "stride": self.stride, "pad": self.pad}
