"""What `preview` draws: marks on a page, their forms as SVG and PNG, and the tiles of rows."""

import base64
import html
import io
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from feedline._core.spec import describe
from feedline._core.structure import Array, Path
from feedline._inspect.explain import table
from feedline._inspect.rows import name_of, shortened, spelt_out
from feedline._ops.extras import library

_LINE_HEIGHT = 16
_LETTER_WIDTH = 7.3
_INK, _FAINT, _RULE = "#1a1a1a", "#666666", "#cccccc"
_FONT_SIZE = 12
_FONTS = ("DejaVuSansMono.ttf", "Menlo.ttc", "consola.ttf")
_MARGIN = 10
_PNG_SCALE = 2
Row = dict[Path, Any]
"""An element's fields."""

_WIDEST_TABLE = 140
_MOST_NUMBERS = 8
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e6a000", "#56b4e9", "#7a4fbf", "#808000")
_BOX_COLOUR = "#00ff40"
_PAGE_WIDTH = 920
_GAP, _TILE_GAP = 4, 16
_MOST_CAPTIONS = 4
_MOST_LINES = 16
_MOST_POINTS = 1000
_MOST_CLASSES = 64
_SIDE = 160
_MOST_FRAMES = 5
_PLOT_WIDTH, _PLOT_HEIGHT = 200, 96


class _Text(NamedTuple):
    """One line of text in a drawing."""

    x: float
    y: float
    """Of the line's top."""
    text: str
    colour: str = _INK


class _Line(NamedTuple):
    """A line through several points."""

    points: list[tuple[float, float]]
    colour: str


class _Picture(NamedTuple):
    """An image, shown at `width` by `height`."""

    x: float
    y: float
    pixels: Array
    """uint8 RGB."""
    width: int
    height: int


@dataclass
class Drawing:
    """Marks on a page that grows to hold them."""

    marks: list[_Text | _Line | _Picture] = field(default_factory=list)
    width: float = 0
    height: float = 0

    def write(self, text: str, x: float, y: float, colour: str = _INK) -> None:
        self.marks.append(_Text(x, y, text := spelt_out(text), colour))
        self._grow_to(x + _LETTER_WIDTH * len(text), y + _LINE_HEIGHT)

    def line(self, points: list[tuple[float, float]], colour: str) -> None:
        self.marks.append(_Line(points, colour))
        self._grow_to(max(x for x, _ in points), max(y for _, y in points))

    def frame(self, left: float, top: float, right: float, bottom: float, colour: str) -> None:
        corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
        self.line([*corners, corners[0]], colour)

    def paste(self, picture: _Picture) -> None:
        self.marks.append(picture)
        self._grow_to(picture.x + picture.width, picture.y + picture.height)

    def _grow_to(self, x: float, y: float) -> None:
        self.width, self.height = max(self.width, x), max(self.height, y)

    @property
    def size(self) -> tuple[int, int]:
        return round(self.width) + 2 * _MARGIN, round(self.height) + 2 * _MARGIN


def as_svg(drawing: Drawing) -> str:
    width, height = drawing.size
    corner = f"{-_MARGIN} {-_MARGIN}"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="{corner} {width} {height}" font-family="monospace" '
            f'font-size="{_FONT_SIZE}">',
            f'<rect x="{-_MARGIN}" y="{-_MARGIN}" width="{width}" height="{height}" fill="white"/>',
            *map(_svg_mark, drawing.marks),
            "</svg>",
        ]
    )


def _svg_mark(mark: _Text | _Line | _Picture) -> str:
    if isinstance(mark, _Text):
        place = f'x="{mark.x:.1f}" y="{mark.y + _FONT_SIZE:.1f}"'
        return f'<text {place} fill="{mark.colour}">{html.escape(mark.text)}</text>'
    if isinstance(mark, _Line):
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in mark.points)
        return f'<polyline points="{points}" fill="none" stroke="{mark.colour}"/>'
    content = base64.b64encode(_png_of(mark.pixels)).decode()
    sharp = ' style="image-rendering:pixelated"' if mark.pixels.shape[1] < mark.width else ""
    return (
        f'<image x="{mark.x:.1f}" y="{mark.y:.1f}" width="{mark.width}" height="{mark.height}" '
        f'preserveAspectRatio="none"{sharp} href="data:image/png;base64,{content}"/>'
    )


def _png_of(pixels: Array) -> bytes:
    height, width, _ = pixels.shape
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # Each names its filter: none.
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows.tobytes()),
        b"IEND",
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def as_png(drawing: Drawing) -> bytes:
    """Through Pillow, at twice the size, for sharp text and lines."""
    images = library("PIL.Image")

    def point(x: float, y: float) -> tuple[int, int]:
        return round((x + _MARGIN) * _PNG_SCALE), round((y + _MARGIN) * _PNG_SCALE)

    page = images.new("RGB", [side * _PNG_SCALE for side in drawing.size], "white")
    pen, font = library("PIL.ImageDraw").Draw(page), _font()
    for mark in drawing.marks:
        if isinstance(mark, _Text):
            pen.text(point(mark.x, mark.y), mark.text, mark.colour, font)
        elif isinstance(mark, _Line):
            pen.line([point(*xy) for xy in mark.points], mark.colour, _PNG_SCALE)
        else:
            size = (mark.width * _PNG_SCALE, mark.height * _PNG_SCALE)
            how = "NEAREST" if mark.pixels.shape[1] < mark.width else "BILINEAR"
            shown = images.fromarray(mark.pixels).resize(size, images.Resampling[how])
            page.paste(shown, point(mark.x, mark.y))
    content = io.BytesIO()
    page.save(content, "PNG")
    return content.getvalue()


def _font() -> object:
    fonts = library("PIL.ImageFont")
    for name in _FONTS:
        try:
            return fonts.truetype(name, _FONT_SIZE * _PNG_SCALE)
        except OSError:
            continue
    return fonts.load_default(_FONT_SIZE * _PNG_SCALE)


def _value_text(value: Any) -> str:
    if isinstance(value, bytes):
        return repr(value) if len(value) <= 24 else f"{len(value):,} bytes"
    if isinstance(value, np.floating):
        return f"{value:.6g}"
    if isinstance(value, np.ndarray) and value.ndim == 1:
        more = f", ... ({len(value):,})" if len(value) > _MOST_NUMBERS else ""
        shown = value[: _MOST_NUMBERS // 2 if more else None]
        numbers = (f"{v:.4g}" if value.dtype.kind == "f" else _value_text(v) for v in shown)
        return f"[{', '.join(numbers)}{more}]"
    return describe(value) if len(getattr(value, "shape", ())) else str(value)


def cells(rows: Sequence[Row]) -> list[list[str]]:
    """By column, each under its name."""
    paths = dict.fromkeys(path for row in rows for path in row)
    columns = [
        [name_of(path), *(_value_text(row[path]) if path in row else "" for row in rows)]
        for path in paths
    ]
    return [[shortened(cell) for cell in column] for column in columns]


def _bands(columns: list[list[str]]) -> list[list[tuple[int, list[str]]]]:
    """The columns with their indents. A wide table continues below."""
    bands: list[list[tuple[int, list[str]]]] = [[]]
    indent = 0
    for column in columns:
        width = max(map(len, column))
        if indent and indent + width > _WIDEST_TABLE:
            bands.append([])
            indent = 0
        bands[-1].append((indent, column))
        indent += width + 2
    return bands


def table_text(columns: list[list[str]]) -> str:
    bands = (zip(*(column for _, column in band), strict=True) for band in _bands(columns))
    return "\n\n".join("\n".join(table(list(rows))) for rows in bands)


def draw_table(drawing: Drawing, columns: list[list[str]]) -> None:
    for band in _bands(columns):
        top = drawing.height + _LINE_HEIGHT / 2
        for indent, (name, *column) in band:
            drawing.write(name, indent * _LETTER_WIDTH, top, _FAINT)
            for number, cell in enumerate(column, 1):
                drawing.write(cell, indent * _LETTER_WIDTH, top + 4 + number * _LINE_HEIGHT)
        right = (band[-1][0] + max(map(len, band[-1][1]))) * _LETTER_WIDTH
        drawing.line([(0, top + _LINE_HEIGHT + 1), (right, top + _LINE_HEIGHT + 1)], _RULE)


@dataclass
class Panels:
    """Draws these fields of these rows as a grid of tiles, with the other fields as captions."""

    rows: Sequence[Row]
    paths: Sequence[Path]

    width = height = _SIDE

    def remarks(self) -> list[str]:
        return []

    def draw_one(self, drawing: Drawing, number: int, path: Path, x: float, y: float) -> None:
        raise NotImplementedError

    def draw(self, drawing: Drawing) -> None:
        for remark in self.remarks():
            drawing.write(remark, 0, drawing.height, _FAINT)
        step = len(self.paths) * (self.width + _GAP) + _TILE_GAP
        across, letters = max(1, _PAGE_WIDTH // step), int((step - _TILE_GAP) / _LETTER_WIDTH)
        for first in range(0, len(self.rows), across):
            top = drawing.height + _TILE_GAP / 2
            for number in range(first, min(first + across, len(self.rows))):
                left = (number - first) * step
                for place, path in enumerate(self.paths):
                    self.draw_one(drawing, number, path, left + place * (self.width + _GAP), top)
                for line, text in enumerate(self._captions(self.rows[number], letters)):
                    drawing.write(text, left, top + self.height + 2 + line * _LINE_HEIGHT)

    def _captions(self, row: Row, letters: int) -> list[str]:
        captions = []
        # Labels first, for there may be room for only some.
        others = sorted((p for p in row if p not in self.paths), key=lambda p: "label" not in p)
        for path in others[:_MOST_CAPTIONS]:
            name = shortened(name_of(path), letters // 2, keep_end=True)
            prefix = f"{name}: " if len(others) > 1 or isinstance(path[-1], str) else ""
            text = _value_text(row[path])
            captions.append(prefix + shortened(text, letters - len(prefix), keep_end="/" in text))
        return captions + ["..."] * (len(others) > _MOST_CAPTIONS)


def _is_clip(value: Array) -> bool:
    """Frames of a video, or slices of a volume."""
    is_volume = value.ndim == 3 and len(value) > 4 and min(value.shape[1:]) >= 16
    return is_volume or (
        value.ndim == 4 and not {1, 3, 4}.isdisjoint(np.take(value.shape, [0, 1, 3]))
    )


def as_image(value: Array) -> Array | None:
    """With channels last, if the shape can be that of an image. Of a clip, some frames in a row."""
    if _is_clip(value):
        has_channels_first = value.ndim == 4 and {1, 3}.isdisjoint(value.shape[1::2])
        frames = value.swapaxes(0, 1) if has_channels_first and len(value) in (1, 3) else value
        chosen = np.linspace(0, len(frames) - 1, min(len(frames), _MOST_FRAMES)).round().astype(int)
        images = [image for n in chosen if (image := _with_channels_last(frames[n])) is not None]
        return np.concatenate(images, axis=1) if images else None
    return _with_channels_last(value)


def _with_channels_last(value: Array) -> Array | None:
    if value.ndim == 2:
        return value[..., None]
    if value.ndim == 3 and value.shape[2] in (1, 3, 4):
        return value
    return np.moveaxis(value, 0, 2) if value.ndim == 3 and len(value) in (1, 3, 4) else None


@dataclass
class ImagePanels(Panels):
    """Draws images and masks, and boxes on the first image."""

    corners: Sequence[Array] = ()
    """Each row's boxes, in pixels of the first field."""

    def __post_init__(self) -> None:
        self._ranges = {path: _range([row[path] for row in self.rows]) for path in self.paths}
        self._clips = [path for path in self.paths if _is_clip(self.rows[0][path])]
        self.width = _SIDE * _MOST_FRAMES // len(self.paths) if self._clips else _SIDE

    def _is_mask(self, path: Path) -> bool:
        value, (low, high) = self.rows[0][path], self._ranges[path]
        image = as_image(value)
        if value.dtype.kind not in "iu" or image is None or image.shape[2] > 1:
            return False
        return path != self.paths[0] or 0 <= low <= high < 8

    def remarks(self) -> list[str]:
        remarks = []
        for path, (low, high) in self._ranges.items():
            how = ", stretched from black to white" * (self.rows[0][path].dtype != np.uint8)
            how = ", a colour for each number" if self._shows_classes(path) else how
            bad = sum(int((~np.isfinite(row[path])).sum()) for row in self.rows)
            how += f"; {bad:,} values are not finite, in magenta" * bool(bad)
            how += f"; up to {_MOST_FRAMES} frames, from first to last" * (path in self._clips)
            remarks.append(f"{name_of(path)}: from {low:.4g} to {high:.4g}{how}")
        return remarks

    def _shows_classes(self, path: Path) -> bool:
        return self._is_mask(path) and len(np.unique(self.rows[0][path])) <= _MOST_CLASSES

    def draw_one(self, drawing: Drawing, number: int, path: Path, x: float, y: float) -> None:
        image = as_image(self.rows[number][path])
        assert image is not None
        scale = min(_SIDE / image.shape[0], self.width / image.shape[1])
        height, width = (max(1, round(side * scale)) for side in image.shape[:2])
        y += _SIDE - height
        drawing.paste(_Picture(x, y, _reduced(self._rgb(image, path), scale), width, height))
        if self.corners and path == self.paths[0]:
            boxes = self.corners[number][~np.isnan(self.corners[number]).any(axis=1)]
            for box in (boxes * scale).clip(0, [width, height] * 2) + np.array([x, y] * 2):
                left, top, right, bottom = box.tolist()
                drawing.frame(left, top, right, bottom, _BOX_COLOUR)

    def _rgb(self, image: Array, path: Path) -> Array:
        if self._shows_classes(path):
            palette = np.array([list(bytes.fromhex(c[1:])) for c in _COLOURS], np.uint8)
            classes = image[..., 0].astype(np.int64)
            return np.where(classes[..., None] == 0, 0, palette[(classes - 1) % len(palette)])
        rgb = np.broadcast_to(image[..., :3], (*image.shape[:2], 3))
        if rgb.dtype == np.uint8:
            return rgb
        (low, high), finite = self._ranges[path], np.isfinite(rgb).all(axis=2, keepdims=True)
        levels = (np.where(finite, rgb, low).astype(np.float64) - low) * 255 / (high - low or 1)
        return np.where(finite, levels.round(), [255, 0, 255]).astype(np.uint8)


def _reduced(pixels: Array, scale: float) -> Array:
    """Averages a large image down, which keeps a notebook small."""
    factor = int(0.5 / scale)
    for axis in (0, 1) if factor > 1 else ():
        starts = np.arange(0, pixels.shape[axis], factor)
        sizes = np.diff(starts, append=pixels.shape[axis]).reshape((-1, 1, 1)[: 3 - axis])
        pixels = np.add.reduceat(pixels, starts, axis, np.uint32) // sizes
    return np.ascontiguousarray(pixels, np.uint8)


def _range(values: Sequence[Array]) -> tuple[float, float]:
    finite = [kept for value in values if (kept := value[np.isfinite(value)]).size]
    if not finite:
        return 0, 0
    return min(float(v.min()) for v in finite), max(float(v.max()) for v in finite)


def is_sound_by_channel(value: Array) -> bool:
    """(channels, samples), as PyTorch has it."""
    return value.ndim == 2 and len(value) <= 2 and value.shape[1] >= _MOST_POINTS


class SeriesPanels(Panels):
    """Draws lines. A row's panels share their vertical scale, so targets continue their inputs."""

    width, height = _PLOT_WIDTH, _PLOT_HEIGHT + _LINE_HEIGHT

    def remarks(self) -> list[str]:
        values = (row[path] for row in self.rows for path in self.paths)
        widest = max((v[:1].size for v in values if not is_sound_by_channel(v)), default=0)
        remark = f"The first {_MOST_LINES} of {widest:,} columns are drawn."
        return [remark] if widest > _MOST_LINES else []

    def draw_one(self, drawing: Drawing, number: int, path: Path, x: float, y: float) -> None:
        row = self.rows[number]
        low, high = _range([_lines(row[p]) for p in self.paths])
        own = "{:.4g} to {:.4g}".format(*_range([_lines(row[path])]))
        name = f"{shortened(name_of(path), 9)}: " if len(self.paths) > 1 else ""
        drawing.write(shortened(name + own, int(_PLOT_WIDTH / _LETTER_WIDTH)), x, y, _FAINT)
        top = y + _LINE_HEIGHT
        drawing.frame(x, top, x + _PLOT_WIDTH, top + _PLOT_HEIGHT, _RULE)
        for values, colour in zip(_lines(row[path]).T, cycle(_COLOURS), strict=False):
            steps = _steps_to_draw(values)
            xs = x + 3 + (_PLOT_WIDTH - 6) * (steps + 0.5) / len(values)
            shares = (values[steps] - low) / (high - low) if high > low else values[steps] * 0 + 0.5
            points = np.column_stack([xs, top + 3 + (_PLOT_HEIGHT - 6) * (1 - shares)])
            # A missing value is a gap in its line, and a value on its own is a dash.
            for run in np.split(points, np.flatnonzero(np.isnan(shares))):
                run = run[~np.isnan(run[:, 1])]
                run = run + np.array([[-2, 0], [2, 0]]) if len(run) == 1 else run
                if len(run):
                    drawing.line(list(map(tuple, run.tolist())), colour)


def _lines(value: Array) -> Array:
    value = value.T if is_sound_by_channel(value) else value
    lines = (value if value.ndim == 2 else value[:, None])[:, :_MOST_LINES].astype(np.float64)
    return np.where(np.isfinite(lines), lines, np.nan) if len(lines) else np.empty((0, 0))


def _steps_to_draw(values: Array) -> Array:
    """All steps of a short series. Of a long one, each stretch's extremes, so that spikes show."""
    steps = np.arange(len(values))
    if len(values) <= _MOST_POINTS:
        return steps
    stretches = np.array_split(steps, _MOST_POINTS // 2)
    return np.unique([s[pick(values[s])] for s in stretches for pick in (np.argmin, np.argmax)])
