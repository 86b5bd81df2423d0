import base64
import io
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from tests.ops.images.pictures import encoded, noise


def marks(preview, tag):
    return ElementTree.fromstring(preview._repr_html_()).findall(f".//{{*}}{tag}")


def texts(preview):
    return [mark.text for mark in marks(preview, "text")]


def pictures(preview):
    contents = [base64.b64decode(m.get("href").partition(",")[2]) for m in marks(preview, "image")]
    return [np.array(Image.open(io.BytesIO(content))) for content in contents]


def lines(preview, colour="#0072b2"):
    chosen = [m.get("points") for m in marks(preview, "polyline") if m.get("stroke") == colour]
    return [np.array([xy.split(",") for xy in points.split()], float) for points in chosen]


def test_it_shows_what_comes_next_and_moves_nothing():
    images = np.stack([noise(8, 9, seed) for seed in range(12)])
    ds = fl.from_arrays({"image": images, "label": np.arange(12)}).shuffle(seed=0).batch(4)
    ds.set_epoch(3)
    state, preview = ds.state_dict(), ds.preview(count=6)
    assert ds.state_dict() == state
    order = np.concatenate([batch["label"] for batch in ds])[:6]
    assert np.array_equal(pictures(preview), images[order])
    assert texts(preview)[-6:] == [f"label: {label}" for label in order]


def test_encoded_images_and_class_names(tmp_path):
    for name, content in {"cat": encoded(noise(5, 5)), "dog": b"cut"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.png").write_bytes(content)
    preview = fl.read_image_folder(tmp_path).preview()
    assert (pictures(preview)[0] == noise(5, 5)).all()
    assert {"label: 0 (cat)", "label: 1 (dog)", "damaged: image"} <= set(texts(preview))


@pytest.mark.parametrize(("dtype", "format"), [("uint16", "PNG"), ("float32", "TIFF")])
def test_encoded_scans_are_stretched_to_their_range(dtype, format):
    levels = np.arange(256).reshape(16, 16)
    preview = fl.from_arrays([encoded((levels * 3).astype(dtype), format)]).preview()
    assert (pictures(preview)[0][..., 0] == levels).all()


def test_floats_channels_first_and_masks():
    image = noise(8, 9)
    image[0, :2] = [[0] * 3, [255] * 3]
    scaled = image.transpose(2, 0, 1)[None] / 127.5 - 1
    scaled[0, 0, 3, 3], image[3, 3] = np.nan, [255, 0, 255]
    preview = fl.from_arrays(scaled, np.arange(72).reshape(1, 8, 9) % 3).preview()
    shown, mask = pictures(preview)
    assert (shown == image).all()
    assert len(np.unique(mask.reshape(-1, 3), axis=0)) == 3
    assert any("from -1 to 1" in text and "not finite" in text for text in texts(preview))


def test_boxes_are_drawn_where_they_are():
    ds = fl.from_arrays(noise(80, 80)[None], [[[0.25, 0.5, 0.75, 1.0], [0, 0, 0, 0]]])
    preview = ds.preview(boxes=1, box_format="rel_xyxy")
    (frame,), (picture,) = lines(preview, "#00ff40"), marks(preview, "image")
    frame -= [float(picture.get("x")), float(picture.get("y"))]
    assert [*frame.min(0), *frame.max(0)] == [40, 80, 120, 160]


def test_series_have_gaps_and_keep_their_spikes():
    inputs, targets = lines(fl.range(20).windows(5, horizon=3).preview(count=1))
    assert (len(inputs), len(targets)) == (5, 3)
    assert (np.diff(np.concatenate([inputs, targets])[:, 1]) < 0).all()
    series = np.zeros((1, 50_000))
    series[0, 20_001], series[0, 40_003] = np.nan, 9
    before, after = lines(fl.from_arrays(series).preview())
    assert (np.ptp(before[:, 1]), np.ptp(after[:, 1])) == (0, 90)
    assert len(before) + len(after) <= 1000


def test_the_users_text_is_escaped(tmp_path):
    text = '<script>"&"'
    for extra in ({}, {"image": noise(8, 8)[None]}):
        ds = fl.from_arrays({"<b>": [text], "odd": ["\0\ud800"], **extra})
        preview = ds.preview(tmp_path / "a.html")
        for page in (preview._repr_html_(), (tmp_path / "a.html").read_text()):
            assert "<script" not in page
            assert "<b>" not in page
        assert any("<script>" in shown for shown in texts(preview))


@pytest.mark.parametrize(
    "build",
    [
        lambda: fl.range(3).repeat().filter(lambda x: x).batch(2).batch(2),
        lambda: fl.range(4).batch(2).map(np.sum),
        lambda: fl.from_arrays(fl.Ragged(np.ones(20), [0, 20, 20])).batch(2),
        lambda: fl.from_arrays(np.full((2, 20), np.nan)),
        lambda: fl.from_arrays(np.ones((2, 40, 30))).batch(2),
        lambda: fl.from_arrays(np.ones((2, 700, 3, 3), bool)),
        lambda: fl.from_arrays(np.ones((2, 5, 5, 5, 5))),
        lambda: fl.from_arrays({f"column {i}": [None, "é"] for i in range(40)}),
        lambda: fl.from_arrays(np.array(["2020-01-01"], "datetime64[D]"), [b"\xff" * 99]),
        lambda: fl.from_sequence([noise(900, 1300), noise(3, 3)]),
    ],
)
def test_any_dataset_can_be_written_in_each_form(build, tmp_path):
    build().preview(tmp_path / "a.svg")
    build().preview(tmp_path / "a.PNG")
    svg, png = ElementTree.parse(tmp_path / "a.svg").getroot(), Image.open(tmp_path / "a.PNG")
    assert png.size == (2 * int(svg.get("width")), 2 * int(svg.get("height")))
    assert png.width < 2400
    assert np.array(png).std() > 0


def test_kind_overrules_the_guess():
    ds = fl.from_arrays(np.arange(800.0).reshape(2, 20, 20))
    counts = [
        (len(pictures(preview)), bool(lines(preview)))
        for preview in (ds.preview(kind=kind) for kind in (None, "series", "table"))
    ]
    assert counts == [(2, False), (0, True), (0, False)]


def test_mistakes():
    for attempt, message in [
        (lambda: fl.range(3).preview(5), "count="),
        (lambda: fl.range(3).preview("a.jpg"), ".png, .svg or .html"),
        (lambda: fl.range(3).preview(kind="images"), "value is int64"),
        (lambda: fl.range(0).preview(), "no element"),
    ]:
        with pytest.raises(fl.PlanError, match=message):
            attempt()


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2), (3, 0, 1, 2)])
def test_a_clip_shows_frames_from_first_to_last(axes):
    clip = np.stack([noise(8, 10, seed) for seed in range(9)])
    (shown,) = pictures(fl.from_arrays(clip.transpose(axes)[None], [1]).preview())
    assert np.array_equal(shown, np.concatenate(clip[::2], axis=1))


def test_a_volume_shows_slices_beside_its_mask():
    volume = np.arange(9.0)[:, None, None] * np.ones((16, 20))
    shown, mask = pictures(fl.from_arrays(volume[None], (volume[None] > 3).astype(int)).preview())
    assert shown[0, ::20, 0].tolist() == [0, 64, 128, 191, 255]
    assert mask[0, ::20].any(axis=1).tolist() == [False, False, True, True, True]


@pytest.mark.parametrize("shape", [(16_000,), (16_000, 1), (1, 16_000)])
def test_a_sound_is_a_line_that_keeps_its_peak(shape):
    sound = np.zeros(16_000, np.float32)
    sound[12_001] = 1
    (line,) = lines(fl.from_arrays(sound.reshape(1, *shape), [0]).preview())
    x, y = line.T
    assert (x[y.argmin()] - x.min()) / np.ptp(x) == pytest.approx(0.75, abs=0.01)


def test_encoded_masks_get_colours_and_mixed_labels_names(tmp_path):
    for name in ("photos/cat/1", "photos/dog/2", "masks/1", "masks/2"):
        (path := tmp_path / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(noise(9, 9) if "photos" in name else noise(9, 9)[..., 0] % 2))
    rows = fl.read_image_folder(tmp_path / "photos", masks=tmp_path / "masks")
    assert np.unique(pictures(rows.preview())[1][..., 2]).tolist() == [0, 0xB2]
    pairs = rows.decode_image("image").as_supervised("label", features="image")
    mixed = pairs.batch(2).mixup(9, seed=0)
    assert f"{mixed.peek()[1][0, 1]:.0%} dog" in texts(mixed.preview(count=1))[-1]
