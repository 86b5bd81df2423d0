import io
import struct
import tracemalloc

import numpy as np
import pytest
import soundfile
import soxr

import feedline as fl
from tests.contract.checks import check_contract
from tests.ops.decoding.recordings import all_samples, in_folder, rows, sound

FORMATS = {
    "wav": {},
    "float wav": {"subtype": "FLOAT"},
    "aiff": {"format": "AIFF"},
    "flac": {"format": "FLAC"},
    "vorbis": {"format": "OGG"},
    "opus": {"format": "OGG", "subtype": "OPUS"},
    "mp3": {"format": "MP3"},
}


@pytest.fixture(params=FORMATS)
def options(request):
    return FORMATS[request.param]


def decoded(content, **options):
    return rows(content).decode_audio("data", **options).peek()["data"]


def place_of(clip, whole):
    heads = np.lib.stride_tricks.sliding_window_view(whole[: len(whole) - len(clip) + 32], 32)
    near = np.argsort(np.abs(heads - clip[:32]).max(axis=1))[:20]
    return min(near, key=lambda start: np.abs(whole[start : start + len(clip)] - clip).max())


def test_a_whole_file_is_what_the_library_decodes(options):
    samples = decoded(content := sound(**options))
    assert samples.dtype == np.float32
    np.testing.assert_allclose(samples, all_samples(content), atol=1e-6)


@pytest.mark.parametrize("rate", [None, 16_000, 22_050, 7_001])
def test_a_random_clip_is_a_part_of_the_whole_at_that_rate(options, rate):
    whole = all_samples(content := sound(3, 48_000, **options))
    whole = soxr.resample(whole, 48_000, rate) if rate else whole
    asked = {"sample_rate": rate, "duration": 0.25, "crop": "random", "seed": 0}
    starts = set()
    for row in rows(*[content] * 4).decode_audio("data", **asked):
        starts.add(start := place_of(clip := row["data"], whole))
        assert len(clip) == round((rate or 48_000) / 4)
        np.testing.assert_allclose(clip, whole[start : start + len(clip)], atol=2e-4)
    assert len(starts) == 4


@pytest.mark.parametrize(("subtype", "level"), [("VORBIS", 0), ("OPUS", 0.1)])
def test_clips_are_in_place_in_every_page_of_ogg(subtype, level):
    time = np.arange(10 * 16_000) / 16_000
    rising = 0.4 * np.sin(2 * np.pi * 300 * time * (1 + time / 3))
    noise = np.random.default_rng(0).normal(0, level, len(time))
    soundfile.write(file := io.BytesIO(), rising + noise, 16_000, subtype, format="OGG")
    whole = all_samples(file.getvalue())
    asked = {"duration": 0.05, "crop": "random", "seed": 0}
    for row in rows(*[file.getvalue()] * 40).decode_audio("data", **asked):
        start = place_of(clip := row["data"], whole)
        np.testing.assert_allclose(clip, whole[start : start + len(clip)], atol=1e-4)


@pytest.mark.parametrize(("theirs", "ours"), [(8000, 44_100), (44_100, 16_000)])
def test_a_whole_file_is_resampled_as_by_the_library(theirs, ours):
    content = sound(0.7013, theirs)
    expected = soxr.resample(all_samples(content), theirs, ours)
    np.testing.assert_allclose(decoded(content, sample_rate=ours), expected, atol=1e-6)


def test_the_start_and_the_centre():
    whole = all_samples(content := sound())
    assert np.array_equal(decoded(content, duration=0.5), whole[:8000])
    assert np.array_equal(decoded(content, duration=0.5, crop="center"), whole[4000:12_000])


def test_random_clips_reach_both_ends_and_change_with_the_epoch():
    soundfile.write(file := io.BytesIO(), np.arange(5.0), 1000, format="WAV", subtype="FLOAT")
    clips = rows(*[file.getvalue()] * 40).decode_audio(
        "data", duration=0.003, crop="random", seed=0
    )
    first, second = ([row["data"][0] for row in clips] for _ in range(2))
    assert set(first) == {0, 1, 2}
    assert first != second


def test_only_the_clip_is_decoded(monkeypatch):
    counts, read = [], soundfile.SoundFile.read
    monkeypatch.setattr(
        soundfile.SoundFile, "read", lambda f, n, **more: counts.append(n) or read(f, n, **more)
    )
    decoded(sound(10, format="FLAC"), sample_rate=16_000, duration=1, crop="random")
    assert counts == [16_000]


def test_channels_are_averaged_or_kept():
    both, one = all_samples(stereo := sound(channels=2)), all_samples(mono := sound())
    np.testing.assert_allclose(decoded(stereo), both.mean(axis=1))
    assert np.array_equal(decoded(stereo, channels=2), both)
    assert np.array_equal(decoded(mono, channels=2), np.stack([one, one], axis=1))
    with pytest.raises(fl.DataError, match="has 6 channels, not 2"):
        decoded(sound(channels=6), channels=2)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_mixed_rates_need_a_sample_rate(tmp_path, on_error):
    files = in_folder(tmp_path, a=sound(), b=sound(rate=8000))
    with pytest.raises(fl.DataError, match=r"(?s)/b has 8,000 samples.*16,000.*sample_rate="):
        list(files.decode_audio("data", on_error=on_error))
    assert [len(row["data"]) for row in files.decode_audio("data", sample_rate=8000)] == [8000] * 2


def test_a_short_file_is_an_error_or_is_padded(tmp_path):
    files = in_folder(tmp_path, long=sound(), short=(content := sound(0.5)))
    with pytest.raises(fl.DataError, match=r"(?s)/short lasts 0.5 seconds.*pad=True"):
        list(files.decode_audio("data", duration=1))
    padded = files.decode_audio("data", duration=1, crop="random", pad=True).to_numpy()["data"]
    assert np.array_equal(padded[1], np.pad(all_samples(content), (0, 8000)))


def test_a_cut_file_is_an_error(tmp_path, options):
    content = sound(3, **options)
    files = in_folder(tmp_path, cut=content[: len(content) * 2 // 3])
    with pytest.raises(fl.DataError, match=r"/cut .*(cut short|damaged)"):
        list(files.decode_audio("data", sample_rate=16_000))


def test_a_wav_that_was_written_to_a_pipe_is_whole():
    content = bytearray(whole := sound())
    content[4:8] = content[40:44] = struct.pack("<I", 0xFFFF_FFFF)
    assert np.array_equal(decoded(bytes(content)), all_samples(whole))


def test_an_mp3_without_its_length_is_read_to_the_end():
    samples = np.pad(np.random.default_rng(0).uniform(-0.5, 0.5, 16_000), (16_000, 0))
    soundfile.write(file := io.BytesIO(), samples, 16_000, format="MP3")
    content = file.getvalue()
    content = content[content.index(b"\xff\xf3", content.index(b"LAME") + 36) :]
    whole = all_samples(content)
    assert len(whole) < soundfile.info(io.BytesIO(content)).frames
    np.testing.assert_allclose(decoded(content), whole, atol=1e-6)


def written(samples, rate=16_000, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, **options)
    return file.getvalue()


def loud_then_silent(rate=16_000):
    return np.pad(np.random.default_rng(0).uniform(-0.5, 0.5, rate // 2), (0, rate))


def without_length(content):
    """As an encoder writes it to a pipe."""
    if content.startswith(b"fLaC"):
        return content[:21] + bytes([content[21] & 0xF0, 0, 0, 0, 0]) + content[26:]
    return content[content.index(content[:2], content.index(b"LAME") + 36) :]


@pytest.mark.parametrize("rate", [8000, 22_050, 44_100])
@pytest.mark.parametrize("format", ["FLAC", "MP3"])
def test_a_file_that_does_not_tell_its_length_is_read_whole(format, rate):
    """libsndfile guesses an MP3's length from its first frame, which here is a large one."""
    content = without_length(written(loud_then_silent(rate), rate, format=format))
    samples = decoded(content)
    assert 1.5 * rate <= len(samples) < 1.5 * rate + 2400
    start = (len(samples) - rate) // 2
    centre = decoded(content, duration=1, crop="center")
    np.testing.assert_allclose(centre, samples[start : start + rate], atol=1e-6)
    with pytest.raises(fl.DataError, match="max_seconds"):
        decoded(content, max_seconds=1)
    if format == "MP3":
        tag = b"ID3\4\0\0\0\0\1\0" + b"Info".ljust(128, b"\0")
        assert np.array_equal(decoded(tag + content + b"TAG".ljust(128)), samples)


@pytest.mark.parametrize("kind", ["flac", "vorbis", "opus", "mp3", "piped flac", "piped mp3"])
def test_no_cut_gives_a_short_or_padded_clip(kind):
    content = written(loud_then_silent()[::-1], **FORMATS[kind.removeprefix("piped ")])
    content = without_length(content) if "piped" in kind else content
    for asked in ({}, {"duration": 2, "pad": True}, {"duration": 0.1, "crop": "center"}):
        whole = decoded(content, **asked)
        for size in (len(content) * 3 // 5, len(content) * 9 // 10, len(content) - 9):
            try:
                clip = decoded(content[:size], **asked)
            except fl.DataError:
                continue
            assert "crop" in asked
            assert np.array_equal(clip, whole)


@pytest.mark.parametrize("kind", ["vorbis", "opus", "mp3"])
def test_joined_recordings_are_an_error(tmp_path, kind):
    first, second = sound(1, **FORMATS[kind]), sound(2, 48_000, **FORMATS[kind])
    files = in_folder(tmp_path, joined=first + second)
    for asked in ({}, {"duration": 2, "pad": True}):
        with pytest.raises(fl.DataError, match="several recordings"):
            files.decode_audio("data", **asked).peek()
    with pytest.raises(fl.DataError, match="several recordings"):
        decoded(first + (without_length(first) if kind == "mp3" else first))


def test_zeros_after_an_ogg_file_are_no_second_recording():
    content = sound(2, **FORMATS["vorbis"])
    assert np.array_equal(
        decoded(content + bytes(70_000), duration=1), decoded(content, duration=1)
    )


def test_a_long_tag_after_an_mp3_is_no_second_recording():
    content, picture = sound(format="MP3"), np.random.default_rng(0).bytes(500_000)
    assert np.array_equal(decoded(content + b"APETAGEX" + picture), decoded(content))


@pytest.mark.parametrize("named", [False, True])
def test_a_clip_is_taken_from_a_file_without_reading_it_all(tmp_path, named):
    files = in_folder(tmp_path, a=(content := sound(60)))
    files = files.select("path").load_files("path") if named else files
    field = "path" if named else "data"
    clips = files.decode_audio(field, sample_rate=16_000, duration=0.1, crop="center")
    assert np.array_equal(clips.peek()[field], all_samples(content)[479_200:480_800])
    tracemalloc.start()
    list(clips)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(content) / 4


def test_bad_files_are_named_or_counted(tmp_path):
    bad = {"a": b"", "b": b"no sound", "c": sound(0), "d": b"\0\0\0 ftypM4A " + bytes(99)}
    files = in_folder(tmp_path, **bad, e=sound(0.1), f=sound())
    for row, words in enumerate(["is empty", "is damaged", "holds no samples", "is M4A", "lasts"]):
        with pytest.raises(fl.DataError, match=f"/{'abcde'[row]} {words}"):
            files.skip(row).decode_audio("data", sample_rate=8000, duration=0.5).peek()
    kept = files.decode_audio("data", duration=0.5, on_error="skip")
    with pytest.warns(fl.FeedlineWarning, match="5"):
        assert [row["path"][-1] for row in kept] == ["f"]
    assert kept.skipped == 5


def test_damage_never_gives_another_kind_of_error(options):
    content, rng = sound(0.3, **options), np.random.default_rng(0)
    for _ in range(40):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[rng.integers(0, 200, 3)] = rng.integers(0, 256, 3)
        try:
            samples = decoded(damaged.tobytes(), sample_rate=8000, max_seconds=5)
        except fl.DataError:
            continue
        assert 0 < len(samples) <= 40_000


def test_the_limit_is_on_what_is_decoded():
    content = sound(3)
    with pytest.raises(fl.DataError, match="lasts 3 seconds, and max_seconds is 2"):
        decoded(content, max_seconds=2)
    assert len(decoded(content, duration=2, max_seconds=2, sample_rate=8000)) == 16_000


def test_whole_sounds_batch_as_ragged_or_padded():
    sounds = rows(sound(0.01), sound(0.02)).decode_audio("data")
    assert sounds.batch(2).peek()["data"].lengths.tolist() == [160, 320]
    assert sounds.padded_batch(2).peek()["data"].shape == (2, 320)
    after = rows(sound(0.01), sound(0.02)).batch(2).decode_audio("data")
    assert after.peek()["data"].lengths.tolist() == [160, 320]


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"crop": "random"}, "needs a duration"),
        ({"duration": 16_000}, "a number of samples"),
        ({"duration": 1, "crop": "middle"}, "'start' or 'center' or 'random'"),
        ({"sample_rate": 16}, "sample_rate"),
    ],
)
def test_wrong_arguments(asked, words):
    with pytest.raises(fl.PlanError, match=words):
        rows(sound()).decode_audio("data", **asked)


def test_names_instead_of_contents_point_to_load_files():
    with pytest.raises(fl.PlanError, match="with load_files"):
        rows("a.wav").decode_audio("data")


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
@pytest.mark.parametrize("form", ["indexed", "stream", "skipping", "after batch", "whole"])
def test_the_contract(form):
    contents = [sound(0.02 + n / 100, seed=n) for n in range(7)]
    asked = {"duration": 0.01, "crop": "random", "seed": 1}

    def build():
        source = rows(*contents).shuffle(seed=0)
        if form == "whole":
            return source.decode_audio("data", sample_rate=8000).batch(2)
        if form == "after batch":
            return source.batch(2).decode_audio("data", **asked)
        if form == "skipping":
            source = rows(*contents[:3], b"bad", *contents[3:])
            return source.decode_audio("data", on_error="skip", **asked).batch(2)
        source = source.filter(lambda row: row["n"] != 2) if form == "stream" else source
        return source.decode_audio("data", **asked).batch(2)

    assert len(check_contract(build)) >= 3


def test_a_codec_that_cannot_seek():
    content = sound(10, 8000, subtype="GSM610")
    whole = all_samples(content)
    assert np.array_equal(decoded(content), whole)
    start = (len(whole) - 800) // 2
    assert np.array_equal(decoded(content, duration=0.1, crop="center"), whole[start:][:800])


@pytest.mark.parametrize("join", [fl.Dataset.concatenate, lambda *parts, **o: fl.mix(parts, **o)])
def test_sets_of_different_rates_are_not_joined(join):
    def parts(**options):
        return [rows(sound(0.1, rate)).decode_audio("data", **options) for rate in (8000, 16_000)]

    with pytest.raises(fl.PlanError, match=r"(?s)rates: 8,000 in .* 16,000 in .*sample_rate="):
        join(*parts())
    assert {len(row["data"]) for row in join(*parts(sample_rate=8000))} == {800}
    assert len(join(*parts(), check_names=False).peek()["data"]) in (800, 1600)
