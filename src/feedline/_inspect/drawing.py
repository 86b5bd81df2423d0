"""A drawing as a list of marks, and its two forms: SVG, which needs no library, and PNG."""

import base64
import html
import io
import struct
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from feedline._core.structure import Array
from feedline._ops.extras import library

LINE_HEIGHT = 16
LETTER_WIDTH = 7.3
INK, FAINT, RULE = "#1a1a1a", "#666666", "#cccccc"
_FONT_SIZE = 12
_FONTS = ("DejaVuSansMono.ttf", "Menlo.ttc", "consola.ttf")
_MARGIN = 10
_PNG_SCALE = 2


class Text(NamedTuple):
    """One line of text in a drawing."""

    x: float
    y: float
    """Of the line's top."""
    text: str
    colour: str = INK


class Line(NamedTuple):
    """A line through several points."""

    points: list[tuple[float, float]]
    colour: str


class Picture(NamedTuple):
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

    marks: list[Text | Line | Picture] = field(default_factory=list)
    width: float = 0
    height: float = 0

    def write(self, text: str, x: float, y: float, colour: str = INK) -> None:
        self.marks.append(Text(x, y, printable(text), colour))
        self._grow_to(x + LETTER_WIDTH * len(printable(text)), y + LINE_HEIGHT)

    def line(self, points: list[tuple[float, float]], colour: str) -> None:
        self.marks.append(Line(points, colour))
        self._grow_to(max(x for x, _ in points), max(y for _, y in points))

    def frame(self, left: float, top: float, right: float, bottom: float, colour: str) -> None:
        corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
        self.line([*corners, corners[0]], colour)

    def paste(self, picture: Picture) -> None:
        self.marks.append(picture)
        self._grow_to(picture.x + picture.width, picture.y + picture.height)

    def _grow_to(self, x: float, y: float) -> None:
        self.width, self.height = max(self.width, x), max(self.height, y)

    @property
    def size(self) -> tuple[int, int]:
        return round(self.width) + 2 * _MARGIN, round(self.height) + 2 * _MARGIN


def printable(text: str) -> str:
    """XML refuses control characters, and one that reverses text would garble its neighbours."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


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


def _svg_mark(mark: Text | Line | Picture) -> str:
    if isinstance(mark, Text):
        place = f'x="{mark.x:.1f}" y="{mark.y + _FONT_SIZE:.1f}"'
        return f'<text {place} fill="{mark.colour}">{html.escape(mark.text)}</text>'
    if isinstance(mark, Line):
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
        if isinstance(mark, Text):
            pen.text(point(mark.x, mark.y), mark.text, mark.colour, font)
        elif isinstance(mark, Line):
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
