"""Every depth and layout arrives exactly, or is refused with a cure that works."""

import struct
import zlib
from functools import partial

import cv2
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import feedline as fl
from tests.ops.images.pictures import AVIF, decoded, distance, encoded, noise, smooth

CLASSES = np.zeros((32, 48), np.uint8)
CLASSES[3:20, 9:31], CLASSES[12:27, 22:43] = 9, 2


def from_opencv(pixels, ending, *options):
    if pixels.ndim == 3 and pixels.shape[2] > 1:
        pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    return cv2.imencode(ending, pixels, options)[1].tobytes()


def mask_of(content, shape=CLASSES.shape, **options):
    rows = fl.from_arrays([encoded(np.zeros(shape, np.uint8))], [content])
    return rows.decode_image(0, mask=1, **options).peek()[1]


def with_palette(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(bytes(palette))
    return image


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("ending", [".png", ".tif", ".pnm"])
@pytest.mark.parametrize(("low", "high"), [(0, 1023), (0, 4095), (0, 16383), (29_000, 31_000)])
def test_deep_images_do_not_turn_black_or_flat(ending, channels, low, high):
    channels = min(channels, 3) if ending == ".pnm" else channels
    pixels = np.random.default_rng(0).integers(low, high, (6, 7, channels), np.uint16)
    content = from_opencv(pixels, ending)
    with pytest.raises(fl.DataError, match="(?s)has 16 bits.*dtype='uint16'"):
        decoded(content)
    for dtype in ("uint16", np.float32):
        image = decoded(content, channels=channels, dtype=dtype)
        assert image.dtype == dtype
        assert np.array_equal(image, pixels)
    assert np.array_equal(decoded(content, channels=channels, dtype="uint8"), pixels >> 8)


def test_deep_images_that_8_bits_can_show_are_read():
    dark = noise(5, 5)[..., 0] // 8
    for pixels in (dark * np.uint16(257), dark * np.uint16(256), np.full((5, 5), 40_001, "u2")):
        assert np.array_equal(decoded(encoded(pixels))[..., 1], pixels >> 8)
    declared = b"P5 3 1 # twelve bits\n4095\n" + np.array([0, 2048, 4095], ">u2").tobytes()
    assert decoded(declared)[0, :, 0].tolist() == [0, 128, 255]
    assert decoded(declared, channels=1, dtype="uint16").ravel().tolist() == [0, 2048, 4095]


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize(
    ("stored", "cure"),
    [
        ("int8", "float32"),
        ("int16", "float32"),
        ("int32", "float64"),
        ("float32", "float32"),
        ("float64", "float64"),
    ],
)
def test_signed_and_float_tiffs(stored, cure, channels):
    pixels = np.random.default_rng(0).uniform(-100, 100, (5, 6, channels)).astype(stored)
    content = from_opencv(pixels, ".tif", cv2.IMWRITE_TIFF_COMPRESSION, 1)
    for dtype in (None, "uint8", "uint16"):
        with pytest.raises(fl.DataError, match=f"(?s)holds {stored}.*dtype='{cure}'"):
            decoded(content, dtype=dtype)
    assert np.array_equal(decoded(content, channels=channels, dtype=cure), pixels)
    with pytest.raises(fl.DataError, match="max_pixels=29"):
        decoded(content, dtype=cure, max_pixels=29)


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize("fit", ["stretch", "pad"])
def test_channels_and_dtypes_are_as_the_spec_says(format, channels, dtype, fit):
    picture = Image.fromarray(smooth(64, 64))
    rows = fl.from_arrays([encoded(picture, format, quality=95)] * 2)
    images = rows.decode_image(size=24, fit=fit, channels=channels, dtype=dtype)
    batch = images.augment(None, fl.image.RandomFlip(probability=1)).batch(2).peek()
    assert (
        images.element_spec
        == fl.Spec(batch.shape[1:], batch.dtype)
        == fl.Spec((24, 24, channels), dtype)
    )
    wanted = picture.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels]).resize((24, 24))
    assert distance(batch[1, :, ::-1], np.atleast_3d(wanted)) < 3


@pytest.mark.parametrize(
    "options", [{"channels": 2}, {"channels": True}, {"dtype": "int8"}, {"dtype": "x"}]
)
def test_other_channels_and_dtypes_are_refused(options):
    with pytest.raises(fl.PlanError, match=f"needs {next(iter(options))}"):
        decoded(b"", **options)


ALPHA = (CLASSES > 0) * np.uint8(255)
WHITE = np.full_like(ALPHA, 255)


@pytest.mark.parametrize(
    "content",
    [
        encoded(np.dstack([WHITE, ALPHA])),
        encoded(np.dstack([WHITE, WHITE, WHITE, ALPHA]), "TIFF"),
        encoded(with_palette(ALPHA // 255, [255] * 6), transparency=0),
        from_opencv(np.dstack([WHITE, WHITE, WHITE, ALPHA]) * np.uint16(257), ".png"),
    ],
    ids=["grey", "tiff", "palette", "deep"],
)
def test_a_picture_in_alpha_alone(content):
    with pytest.raises(fl.DataError, match="(?s)alpha.*channels=4"):
        decoded(content)
    assert np.array_equal(decoded(content, channels=4)[..., 3], ALPHA)
    assert (decoded(content, channels=3) == 255).all()


def test_other_alpha_is_dropped():
    dot = WHITE.copy()
    dot[5, 5] = 254
    for grey, alpha in [(dot, ALPHA), (WHITE, WHITE // 2)]:
        assert np.array_equal(decoded(encoded(np.dstack([grey, alpha])))[..., 2], grey)


def test_a_black_and_white_palette_in_a_bmp():
    content = encoded(with_palette(ALPHA // 255, [0, 0, 0, 255, 255, 255]), "BMP")
    assert np.array_equal(decoded(content)[..., 0], ALPHA)
    assert np.array_equal(mask_of(content), ALPHA // 255)


@pytest.mark.parametrize("kind", ["text", "packed", "international", "both"])
def test_metadata_in_a_png(kind):
    exif, notes = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112] = 8
    text = f"\nexif\n{len(exif.tobytes())}\n{exif.tobytes().hex()}\n"
    add = notes.add_text if kind in ("text", "packed") else notes.add_itxt
    add("Raw profile type exif", text, zip=kind in ("packed", "both"))
    notes.add_text("workflow", "{}" * 10**6, zip=True)
    content = encoded(noise(4, 6), pnginfo=notes, icc_profile=bytes(2 << 20))
    assert np.array_equal(decoded(content), np.rot90(noise(4, 6)))


@pytest.mark.parametrize(
    "content",
    [
        from_opencv(np.dstack([CLASSES] * 3).astype("u2"), ".png"),
        from_opencv(np.dstack([CLASSES] * 3).astype("u2"), ".tif"),
        from_opencv(np.dstack([CLASSES] * 3).astype("u2"), ".ppm"),
        from_opencv(CLASSES.astype("i1"), ".tif"),
        b"P5 48 32 9\n" + CLASSES.tobytes(),
        b"P5 48 32 300\n" + CLASSES.astype(">u2").tobytes(),
        encoded(CLASSES.astype("f4"), "TIFF"),
        encoded(255 - CLASSES, "TIFF", tiffinfo={262: 0}),
        encoded(CLASSES, "WEBP", lossless=True, exif=b"Exif\0\0II*\0\0\0\0\0"),
        encoded(CLASSES, "JPEG2000"),
        encoded(CLASSES, "GIF", optimize=False),
        encoded(with_palette(CLASSES, noise(16, 16)), "GIF", optimize=False),
        encoded(with_palette(CLASSES, noise(4, 4)), bits=4),
    ],
    ids=range(13),
)
def test_masks_keep_their_stored_numbers(content):
    assert np.array_equal(mask_of(content), CLASSES)


def test_a_mask_of_two_bits():
    def chunk(content):
        return (len(content) - 4).to_bytes(4) + content + zlib.crc32(content).to_bytes(4)

    header = b"IHDR" + struct.pack(">IIB4x", 4, 1, 2)
    chunks = (header, b"IDAT" + zlib.compress(bytes([0, 0b11_00_10_01])), b"IEND")
    content = b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))
    assert mask_of(content, (1, 4)).tolist() == [[3, 0, 2, 1]]
    assert decoded(content)[0, :, 0].tolist() == [255, 0, 170, 85]


@pytest.mark.parametrize(
    "content",
    [
        encoded(CLASSES, "JPEG"),
        encoded(CLASSES, "TIFF", compression="jpeg"),
        encoded(np.dstack([CLASSES] * 3 + [WHITE // 2]), "WEBP"),
        encoded(CLASSES, "JPEG2000", irreversible=True),
        from_opencv(CLASSES, ".jp2"),
        encoded(CLASSES, "GIF"),
        encoded(with_palette(CLASSES, noise(16, 16)), "GIF"),
        encoded(np.dstack([WHITE * 0, ALPHA])),
    ],
    ids=range(8),
)
def test_masks_that_their_format_alters(content):
    with pytest.raises(fl.DataError, match="(?s)field 1 .*exact_masks=False"):
        mask_of(content)
    assert mask_of(content, exact_masks=False).max() < 16


def test_a_mask_of_many_classes_can_be_decoded_on_its_own():
    instances = CLASSES * np.uint16(1000)
    rows = fl.from_arrays([encoded(noise(32, 48))], [encoded(instances)])
    with pytest.raises(fl.DataError, match=r"decode_image\(channels=1, dtype='uint16'\)"):
        rows.decode_image(0, mask=1).peek()
    both = rows.decode_image(0).decode_image(1, channels=1, dtype="uint16")
    small = both.augment(0, fl.image.Resize((16, 24)), mask=1).peek()[1]
    assert np.array_equal(small[..., 0], instances[1::2, 1::2])


def pages(*pictures, format="TIFF", **options):
    first, *more = map(Image.fromarray, pictures)
    return encoded(first, format, save_all=True, append_images=more, **options)


@pytest.mark.parametrize("options", [{}, {"big_tiff": True}, {"compression": "tiff_lzw"}])
@pytest.mark.parametrize("later", [[(32, 48)], [(48, 31)], [(8, 12), (32, 48)], [(64, 96)]])
def test_a_tiff_stack_does_not_pass_for_its_first_page(later, options):
    stack = pages(CLASSES, *(np.ones(shape, np.uint8) for shape in later), **options)
    for read in (lambda **more: decoded(stack, **more)[..., 0], partial(mask_of, stack)):
        with pytest.raises(fl.DataError, match="(?s)several pages.*first_page=True"):
            read()
        assert np.array_equal(read(first_page=True), CLASSES)


def test_pyramids_thumbnails_and_animations_are_one_picture():
    picture = noise(33, 47)
    contents = [
        pages(picture, picture[::2, ::2], picture[::4, ::4]),
        pages(picture, picture[:30], tiffinfo={254: 1}),
        pages(picture, 255 - picture, format="PNG"),
        pages(picture, 255 - picture, format="WEBP", lossless=True),
    ]
    for content in contents:
        assert np.array_equal(decoded(content), picture)


def test_a_tiff_whose_pages_are_cut_off_or_go_round():
    content = bytearray(encoded(CLASSES, "TIFF"))
    link = 10 + 12 * content[8]
    content[link : link + 4] = content[4:8]
    assert np.array_equal(decoded(bytes(content))[..., 0], CLASSES)
    content[link : link + 4] = struct.pack("<I", len(content) + 8)
    with pytest.raises(fl.DataError, match="(?s)ends before one of its pages.*first_page=True"):
        decoded(bytes(content))
    assert np.array_equal(decoded(bytes(content), first_page=True)[..., 0], CLASSES)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", AVIF])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1)])
def test_a_mask_without_the_orientation_of_its_image(format, orientation, turns):
    exif, shown = Image.Exif(), np.rot90(CLASSES, turns)
    exif[0x0112] = orientation

    def mask(content, **options):
        rows = fl.from_arrays([encoded(CLASSES, format, exif=exif.tobytes())], [content])
        return rows.decode_image(0, mask=1, **options).peek()[1]

    with pytest.raises(fl.DataError, match="(?s)EXIF.*turn_masks=True"):
        mask(encoded(CLASSES), on_error="skip")
    assert np.array_equal(mask(encoded(CLASSES), turn_masks=True), shown)
    assert np.array_equal(mask(encoded(CLASSES, exif=exif)), shown)
    assert np.array_equal(mask(encoded(CLASSES, "TIFF", exif=exif), turn_masks=True), shown)
    # After a quarter turn, its size tells that it is upright.
    assert np.array_equal(mask(encoded(shown), turn_masks=False if turns == 2 else None), shown)
