import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageFile, ImageOps

import feedline as fl
from tests.ops.images.pictures import box_around, decoded, distance, encoded, noise, smooth

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000"]


def test_real_images_match_their_answers(real_data, expected):
    names = [name for name, facts in expected.items() if facts.get("format") == "image"]
    assert len(names) == sum(path.is_file() for path in (real_data / "images").rglob("*")) == 15
    for name in names:
        facts, content = expected[name], (real_data / name).read_bytes()
        image, allowed = decoded(content), 2 if facts["codec"] == "JPEG" else 0.001
        assert (image.shape, image.dtype) == ((facts["height"], facts["width"], 3), np.uint8), name
        quarter = image[: len(image) // 2, : image.shape[1] // 2]
        assert image.mean((0, 1)) == pytest.approx(facts["mean_rgb"], abs=allowed), name
        assert quarter.mean((0, 1)) == pytest.approx(
            facts["mean_rgb_top_left_quarter"], abs=allowed
        ), name
        if min(image.shape[:2]) >= 32:
            reference = Image.fromarray(image).resize((24, 16), Image.Resampling.BILINEAR)
            assert distance(decoded(content, size=(16, 24)), reference) < 3, name


def test_real_records_have_the_sizes_that_they_state(real_data):
    records = fl.read_tfrecord(real_data / "tfrecord/raccoon_test.record")
    rows = list(records.decode_image("image/encoded"))
    assert len(rows) == 40
    for row in rows:
        assert row["image/encoded"].shape == (row["image/height"], row["image/width"], 3)


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_told_by_content(format):
    picture = smooth(96, 128)
    assert distance(decoded(encoded(picture, format)), picture) < 6


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations(format, orientation):
    stored = Image.fromarray(smooth(96, 160))
    exif = stored.getexif()
    exif[0x0112], exif[0x010F], exif.endian = orientation, "maker", "<>"[orientation % 2]
    content, shown = encoded(stored, format, exif=exif), ImageOps.exif_transpose(stored)
    assert distance(decoded(content), shown) < 3
    assert distance(decoded(content, size=(20, 36)), shown.resize((36, 20))) < 3
    assert distance(decoded(content, size=24, fit="crop"), ImageOps.fit(shown, (24, 24))) < 3


def test_damaged_exif_counts_as_upright():
    picture = smooth(32, 48)
    content = encoded(picture, "JPEG", exif=b"Exif\0\0II*\0\xff\xff\0\0")
    assert distance(decoded(content), picture) < 6


def test_modes():
    grey, colour = noise(8, 9)[..., 0], noise(8, 9)
    deep = grey.astype(np.uint16) * 256 + 200
    palette = Image.fromarray(colour).quantize(16)
    for content, answer in [
        (encoded(np.dstack([grey, 255 - grey])), grey),
        (encoded(grey > 127), (grey > 127) * 255),
        (encoded(deep), grey),
        (encoded(deep, "TIFF"), grey),
        (encoded(deep.astype(np.int32), "PPM"), grey),
        (encoded(np.dstack([colour, grey])), colour),
        (cv2.imencode(".png", colour[..., ::-1].astype(np.uint16) * 256 + 200)[1], colour),
        (encoded(palette, transparency=bytes(range(16))), np.array(palette.convert("RGB"))),
    ]:
        assert (decoded(bytes(content)) == np.atleast_3d(answer)).all()
    with pytest.raises(fl.DataError, match="float values"):
        decoded(encoded(grey.astype(np.float32), "TIFF"))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("tolerant", [False, True])
@pytest.mark.parametrize("format", [*FORMATS, "progressive", "CMYK"])
def test_a_cut_image_is_an_error(format, tolerant, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", tolerant)
    picture = Image.fromarray(noise(64, 64)).convert("CMYK" if format == "CMYK" else "RGB")
    is_jpeg = format in ("JPEG", "progressive", "CMYK")
    options = {"progressive": True} if format == "progressive" else {}
    content = encoded(picture, "JPEG" if is_jpeg else format, **options)
    assert decoded(content).shape == (64, 64, 3)
    cuts = [content[: int(len(content) * share)] for share in (0, 0.001, 0.02, 0.3, 0.6, 0.97)]
    # Some tools close a cut JPEG, after which most decoders paint the rest grey.
    for cut in cuts + [content[: len(content) * 3 // 4] + b"\xff\xd9"] * is_jpeg:
        for size in (None, 8):
            with pytest.raises(fl.DataError, match="row 0 of from_arrays"):
                decoded(cut, size=size)


def test_a_changed_byte_in_a_png_is_an_error():
    content = bytearray(encoded(noise(16, 16)))
    content[-40] ^= 1
    with pytest.raises(fl.DataError, match="damaged PNG"):
        decoded(bytes(content))


def test_harmless_quirks_of_cameras_are_read():
    content = encoded(smooth(64, 64), "JPEG")
    scan = content.index(b"\xff\xda")
    for odd in [
        content + b"a trailer",
        content[:-2] + bytes(40) + content[-2:],
        content[:20] + bytes(3) + content[20:],
        content[: scan + 12] + b"\0" + content[scan + 13 :],
    ]:
        assert distance(decoded(odd), decoded(content)) < 1
    with pytest.raises(fl.DataError, match="extraneous"):
        decoded(content[:-2] + bytes(range(40)) + content[-2:])


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    """Decoding these would end in "cut or damaged", for they hold only a few pixels."""
    jpeg, png = encoded(noise(8, 8), "JPEG"), encoded(noise(8, 8))
    at = jpeg.index(b"\xff\xc0") + 5
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    for content in (
        jpeg[:at] + struct.pack(">HH", side, side) + jpeg[at + 4 :],
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:],
    ):
        with pytest.raises(fl.DataError, match="max_pixels"):
            decoded(content, size=8)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_the_pixel_limit_can_be_set(format):
    content = encoded(noise(10, 20), format)
    assert decoded(content, max_pixels=200).shape == (10, 20, 3)
    with pytest.raises(fl.DataError, match="is 10 by 20 pixels, more than max_pixels=199"):
        decoded(content, max_pixels=199)


@pytest.mark.parametrize(
    ("size", "fit", "scale"),
    [
        (224, "stretch", (256, 512)),
        (192, "stretch", (256, 512)),
        (64, "crop", (64, 128)),
        (200, "pad", (128, 256)),
        (300, "stretch", (512, 1024)),
    ],
)
def test_jpeg_is_decoded_at_a_scale_that_covers_the_size(size, fit, scale, monkeypatch):
    shapes, decode = [], simplejpeg.decode_jpeg

    def watched(*arguments, **options):
        shapes.append((pixels := decode(*arguments, **options)).shape[:2])
        return pixels

    monkeypatch.setattr(simplejpeg, "decode_jpeg", watched)
    assert decoded(encoded(smooth(512, 1024), "JPEG"), size=size, fit=fit).shape == (size, size, 3)
    assert shapes == [scale]


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
@pytest.mark.parametrize("size", [224, 192, 150, 100, 50])
@pytest.mark.parametrize("period", [2, 2.2])
def test_fine_stripes_become_flat_grey(format, size, period):
    line = 127.5 + 127 * np.cos(2 * np.pi * np.arange(512) / period)
    stripes = np.tile(line.round().astype(np.uint8), (512, 1))
    for picture in (stripes, stripes.T.copy()):
        aliased = cv2.resize(picture, (size, size), interpolation=cv2.INTER_LINEAR)
        ours = decoded(encoded(picture, format, quality=95), size=size)
        assert aliased.std() > 45
        assert ours[2:-2, 2:-2].std() < 13
        assert ours.mean() == pytest.approx(127.5, abs=1.5)


@pytest.mark.parametrize("size", [400, 300, 224, 150, 100])
def test_resizing_is_as_sharp_as_pillows(size):
    picture = np.array(Image.fromarray(noise(60, 60)).resize((512, 512)))
    reference = Image.fromarray(picture).resize((size, size), Image.Resampling.BILINEAR)
    assert distance(decoded(encoded(picture), size=size), reference) < 2.5


@pytest.mark.parametrize("orientation", [1, 2, 6])
def test_a_reduced_scale_shifts_nothing(orientation):
    """At an eighth, 401 pixels make 51, of which the last is seven eighths empty."""
    stored = Image.fromarray(noise(20, 20)).resize((401, 401))
    exif = stored.getexif()
    exif[0x0112] = orientation
    reference = ImageOps.exif_transpose(stored).resize((48, 48), Image.Resampling.BILINEAR)
    content = encoded(stored, "JPEG", exif=exif, quality=98, subsampling=0)
    assert distance(decoded(content, size=48), reference) < 5


def test_fits():
    picture = np.full((40, 120, 3), 200, np.uint8)
    picture[:, 40:80] = 50
    content = encoded(picture)
    assert decoded(content, size=(2, 12))[0, [1, 5, 10], 0].tolist() == [200, 50, 200]
    assert (decoded(content, size=10, fit="crop")[:, 1:-1] == 50).all()
    assert (decoded(content, size=80, fit="crop") == 50).all()
    padded = decoded(content, size=30, fit="pad", fill=7)
    assert box_around(padded[..., 0] != 7) == [0, 10, 30, 20]
    for fit in ("crop", "pad"):
        assert decoded(encoded(noise(1, 60_000)), size=500, fit=fit).shape == (500, 500, 3)


@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
@pytest.mark.parametrize("size", [(45, 60), (700, 600)])
def test_masks_and_boxes_follow(fit, size):
    region = np.zeros((301, 403), np.uint8)
    region[40:150, 120:220] = 3
    mask = Image.fromarray(region)
    mask.putpalette(noise(16, 16).tobytes())
    rows = {"image": [encoded(region * 80, "JPEG")], "mask": [encoded(mask)]}
    ds = fl.from_arrays({**rows, "boxes": [[[120.0, 40, 220, 150]]]}).decode_image(
        "image", size=size, fit=fit, mask="mask", boxes="boxes", box_format="xyxy"
    )
    row = ds.peek()
    assert ds.element_spec["mask"] == fl.Spec(size, "uint8")
    assert set(np.unique(row["mask"])) == {0, 3}
    assert row["boxes"][0] == pytest.approx(box_around(row["mask"]), abs=0.51)
    assert row["boxes"][0] == pytest.approx(box_around(row["image"][..., 0] > 120), abs=1)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (encoded(noise(8, 8)[..., 0], "JPEG"), "makes up classes"),
        (encoded(noise(8, 8)), "holds colours"),
        (encoded(np.full((8, 8), 300, np.uint16)), "from 0 to 255"),
        (encoded(noise(8, 9)[..., 0]), "8 high and 8 wide"),
    ],
    ids=["jpeg", "colours", "deep", "size"],
)
def test_unfit_masks(mask, message):
    with pytest.raises(fl.DataError, match=f"field 1 of row 0 .*{message}"):
        fl.from_arrays([encoded(noise(8, 8))], [mask]).decode_image(0, mask=1).peek()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda ds: ds.decode_image("imgae"), "Did you mean 'image'"),
        (lambda ds: ds.decode_image(), "needs a single field"),
        (lambda ds: ds.decode_image("name"), "load_files"),
        (lambda ds: ds.decode_image("image").decode_image("image"), "decoded already"),
        (lambda ds: ds.decode_image("image", size=(8, 8, 3)), "height, width"),
        (lambda ds: ds.decode_image("image", size=0), "at least 1"),
        (lambda ds: ds.decode_image("image", fit="crop"), "needs a size"),
        (lambda ds: ds.decode_image("image", mask="image"), "twice"),
        (lambda ds: ds.batch(2).decode_image("image", on_error="skip"), "before batch"),
    ],
)
def test_mistakes_are_refused_at_their_line(build, message):
    with pytest.raises(fl.PlanError, match=f"(?s)at test_decode.py.*{message}"):
        build(fl.from_arrays({"image": [b""], "name": ["a.jpg"]}))


def test_without_the_extra(tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/1.png").write_bytes(encoded(noise(4, 4)))
    script = """if True:
        import sys
        sys.modules.update(cv2=None, PIL=None, simplejpeg=None)  # Importing these now fails.
        import numpy as np, feedline as fl
        files = fl.read_image_folder(".")
        files.preview("files.svg")
        fl.from_arrays(np.zeros((2, 20, 20, 3), np.uint8)).preview("arrays.svg")
        for attempt in (files.decode_image, fl.image.RandomFlip, lambda: files.preview("a.png")):
            try:
                attempt()
            except fl.PlanError as error:
                print(error)
    """
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert (
        run.stdout.count("image extra: pip install opencv-python-headless pillow simplejpeg") == 3
    ), run.stderr
    assert "<image" in (tmp_path / "arrays.svg").read_text()
