import io
from types import SimpleNamespace

import av
import numpy as np
import pytest

import feedline as fl
from feedline._ops.decoding import video as decoding
from tests.contract.checks import check_contract
from tests.ops.decoding.recordings import all_frames, in_folder, rows, sound, video

KINDS = {
    "H.264": {},
    "open groups of frames": {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"},
    "no B frames": {"bf": "0"},
    "a varying rate": {"times": tuple(n + n * n // 9 for n in range(40))},
    "an edit list": {"first": -4},
    "HEVC": {"codec": "libx265", "shape": (64, 64), "x265-params": "log-level=none:pools=none"},
    "AV1": {"codec": "libsvtav1", "shape": (64, 64), "preset": "12"},
    "fragments": {"movflags": "frag_keyframe+empty_moov"},
    "Matroska": {"format": "matroska"},
    "VP8": {"format": "webm", "codec": "libvpx"},
    "VP9": {"format": "webm", "codec": "libvpx-vp9"},
    "AVI with B frames": {"format": "avi", "bf": "2", "b_strategy": "0"},
    "MPEG-4 in AVI": {"format": "avi", "codec": "mpeg4", "bf": "2"},
    "a transport stream": {"format": "mpegts"},
    "a bare stream": {"format": "h264"},
    "a bare MPEG-2 stream": {"format": "mpeg2video", "codec": "mpeg2video"},
}


def decoded(content, **options):
    return rows(content).decode_video("data", **options).peek()["data"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_clip_has_the_frames_of_a_full_decode(kind, monkeypatch):
    whole = all_frames(content := video(**KINDS[kind]))
    spares = set()
    for start in range(len(whole) - 6):
        monkeypatch.setattr(decoding, "clip_start", lambda n, *_, at=start: spares.add(n) or at)
        assert np.array_equal(decoded(content, frames=3, stride=3), whole[start : start + 7 : 3])
    assert spares == {len(whole) - 7}


def test_the_start_the_centre_and_random_places():
    whole = all_frames(content := video())
    assert np.array_equal(decoded(content, frames=4), whole[:4])
    assert np.array_equal(decoded(content, frames=4, crop="center"), whole[18:22])
    clips = rows(*[content] * 20).decode_video("data", frames=38, crop="random", seed=0)
    starts = [[n for n in range(3) if np.array_equal(r["data"], whole[n:][:38])] for r in clips]
    assert {start for (start,) in starts} == {0, 1, 2}


@pytest.mark.parametrize(
    "kind", ["H.264", "open groups of frames", "HEVC", "AV1", "VP9", "Matroska"]
)
def test_decoding_starts_near_the_clip(monkeypatch, kind):
    frames, every = [], decoding._Video._decoded
    monkeypatch.setattr(
        decoding._Video, "_decoded", lambda *given: (frames.append(f) or f for f in every(*given))
    )
    decoded(video(150, **KINDS[kind]), frames=4, crop="center")
    assert 4 <= len(frames) <= 14


def test_sizes():
    content = video()
    small = all_frames(content, width=24, height=16)[:2]
    assert np.array_equal(decoded(content, frames=2, size=(16, 24)), small)
    assert np.array_equal(decoded(content, frames=2, size=16, fit="crop"), small[:, :, 4:20])


@pytest.mark.parametrize("turn", [90, -90, 180])
def test_a_video_from_a_phone_is_upright(turn):
    upright = np.rot90(all_frames(content := video(turn=turn))[:2], turn // 90, (1, 2))
    assert np.array_equal(decoded(content, frames=2), upright)
    assert decoded(content, frames=2, size=(20, 10)).shape == (2, 20, 10, 3)


@pytest.mark.parametrize("turn", [0, 90, -90, 180])
def test_a_video_from_a_front_camera_is_mirrored_and_upright(turn):
    turned = np.rot90(all_frames(content := video(turn=turn, mirrored=True)), turn // 90, (1, 2))
    assert np.array_equal(decoded(content, frames=2), turned[:2, :, ::-1])


@pytest.mark.parametrize(("stride", "chosen"), [(2, [0, 2, 4, 4]), (3, [0, 3, 4, 4])])
def test_a_short_video_is_an_error_or_is_padded(tmp_path, stride, chosen):
    files = in_folder(tmp_path, short=(content := video(5)))
    with pytest.raises(fl.DataError, match=r"(?s)/short has 5 frames, and 4 with.*pad=True"):
        files.decode_video("data", frames=4, stride=stride).peek()
    padded = decoded(content, frames=4, stride=stride, pad=True)
    assert np.array_equal(padded, all_frames(content)[chosen])


def copy_packets(content, file, format, **options):
    with av.open(io.BytesIO(content)) as old, av.open(file, "w", format, options=options) as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in filter(lambda packet: packet.size, old.demux()):
            packet.stream = stream
            new.mux(packet)


@pytest.mark.parametrize("piped", [False, True])
def test_a_whole_avi_whose_header_counts_more_frames(piped):
    content, file = video(10, codec="mpeg4"), io.BytesIO()
    copy_packets(content, SimpleNamespace(write=file.write) if piped else file, "avi")
    assert np.array_equal(decoded(file.getvalue(), frames=10), all_frames(content))


@pytest.mark.parametrize("kind", ["H.264", "index first", "Matroska", "MPEG-4 in AVI"])
def test_a_cut_file_is_an_error(tmp_path, kind):
    content = video(150, **KINDS.get(kind, {}))
    if kind == "index first":
        copy_packets(content, tmp_path / "cut", "mp4", movflags="faststart")
        content = (tmp_path / "cut").read_bytes()
    assert len(decoded(content, frames=2)) == 2
    files = in_folder(tmp_path, cut=content[: len(content) * 2 // 3])
    with pytest.raises(fl.DataError, match=r"/cut is (cut short|damaged)"):
        files.decode_video("data", frames=2).peek()


def test_a_damaged_frame_is_not_hidden():
    content = bytearray(video())
    start = content.index(b"mdat") + 1200
    content[start : start + 300] = bytes(range(100, 250)) * 2
    with pytest.raises(fl.DataError, match="damaged"):
        decoded(bytes(content), frames=40)


def test_damage_never_gives_another_kind_of_error():
    rng = np.random.default_rng(0)
    for content in [video(12), video(12, "matroska"), video(12, "avi", "mpeg4")] * 40:
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[rng.integers(0, len(content), 12)] = rng.integers(0, 256, 12)
        try:
            clip = decoded(damaged.tobytes(), frames=3, size=8, crop="center")
        except fl.DataError:
            continue
        assert clip.shape == (3, 8, 8, 3)


def test_bad_files_are_named_or_counted(tmp_path):
    (tmp_path / "z").write_bytes(video())
    playlist = f"ffconcat version 1.0\nfile '{tmp_path}/z'\n".encode()
    files = in_folder(tmp_path, a=b"", b=b"no video" * 99, c=sound(format="OGG"), d=playlist)
    for row, words in enumerate(["is empty", "is damaged", "holds no video", "is damaged"]):
        with pytest.raises(fl.DataError, match=f"/{'abcd'[row]} {words}"):
            files.skip(row).decode_video("data", frames=2).peek()
    kept = files.decode_video("data", frames=2, crop="random", on_error="skip")
    with pytest.warns(fl.FeedlineWarning):
        assert [row["path"][-1] for row in kept] == ["z"]
    assert kept.skipped == 4


def test_the_limits(monkeypatch):
    with pytest.raises(fl.DataError, match="a clip of over 4 GiB"):
        decoded(video(), frames=100_000, size=224, pad=True)
    monkeypatch.setattr(decoding, "_MOST_COUNTED", 20)
    with pytest.raises(fl.DataError, match="no times to seek by"):
        decoded(video(format="h264"), frames=1)
    monkeypatch.setattr(decoding, "_MOST_PIXELS", 1000)
    with pytest.raises(fl.DataError, match="frames of 48 by 32"):
        decoded(video(), frames=1)


@pytest.mark.parametrize("size", [None, 8])
def test_the_contract(size):
    def build():
        videos = rows(*(video(count) for count in (5, 12, 40))).shuffle(seed=0)
        return videos.decode_video("data", frames=2, size=size, crop="random", seed=0).batch(2)

    assert len(check_contract(build)) == 2
