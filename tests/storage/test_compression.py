import gzip
import io
import sys
import zipfile
import zlib

import numpy as np
import pytest

import feedline as fl
from feedline._storage import compression
from feedline._storage.compression import compression_of, open_unpacked, skip_to
from feedline._storage.paths import resolve_paths
from tests.storage.samples import PACKERS

CONTENT = np.random.default_rng(0).integers(0, 4, 300_000, np.uint8).tobytes() + bytes(2 << 20)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "data.bin").write_bytes(content)
        return resolve_paths(tmp_path / "data.bin", "read")[0]

    return save


def unpacked(file):
    with open_unpacked(file) as stream:
        return stream.read()


@pytest.mark.parametrize("kind", PACKERS)
def test_told_by_content(saved, kind):
    file = saved(PACKERS[kind](CONTENT))
    assert compression_of(file) == kind
    assert unpacked(file) == CONTENT
    with open_unpacked(file) as stream:
        skip_to(stream, 123_456)
        assert (stream.read(9), stream.tell()) == (CONTENT[123_456:][:9], 123_465)
    assert unpacked(saved(PACKERS[kind](b""))) == b""


@pytest.mark.parametrize("kind", sorted(PACKERS.keys() - {"zip"}))
def test_every_member_is_read_and_a_damaged_one_is_not_the_end(saved, kind):
    first, second = PACKERS[kind](CONTENT), PACKERS[kind](b"more")
    assert unpacked(saved(first + second)) == CONTENT + b"more"
    with pytest.raises(fl.DataError, match="data.bin is damaged"):
        unpacked(saved(first + b"?" + second[1:]))


@pytest.mark.parametrize("kind", PACKERS)
def test_every_cut_is_an_error(saved, kind):
    packed = PACKERS[kind](CONTENT[:400])
    for size in range(10, len(packed)):
        with pytest.raises(fl.DataError, match="data.bin is (cut short|damaged)"):
            unpacked(saved(packed[:size]))


@pytest.mark.parametrize("kind", sorted(PACKERS.keys() - {"zstd"}))
def test_a_flipped_bit_is_an_error(saved, kind):
    packed = bytearray(PACKERS[kind](CONTENT))
    packed[len(packed) // 2] ^= 4
    with pytest.raises(fl.DataError, match="data.bin is"):
        unpacked(saved(packed))


def test_what_precedes_a_cut_can_be_read_and_the_error_stays(saved):
    with open_unpacked(saved(gzip.compress(CONTENT[:9999])[:-4])) as stream:
        assert stream.read1(1 << 20) == CONTENT[:9999]
        for _ in range(2):
            with pytest.raises(fl.DataError, match="cut short"):
                stream.read1(1)


@pytest.mark.parametrize("text", [b"x^2,y\n1,2\n", b"x^2,y\n" + b"1,2\n" * 2000, b"BZh9,a\n", b""])
def test_text_is_not_mistaken_for_compressed_data(saved, text):
    assert compression_of(saved(text)) is None


@pytest.mark.parametrize("level", range(10))
def test_zlib_at_every_level(saved, level):
    for content in (CONTENT[:50], CONTENT[:50_000]):
        assert unpacked(saved(zlib.compress(content, level))) == content


def test_a_bomb_is_refused_early_unless_allowed(saved, monkeypatch):
    monkeypatch.setattr(compression, "UNPACK_ALLOWANCE", 1 << 20)
    member = PACKERS["bz2"](bytes(10 << 20))
    with open_unpacked(saved(member * 100)) as stream:
        with pytest.raises(fl.DataError, match="more than 500 times its size"):
            skip_to(stream, 1 << 40)
        assert stream.tell() < 10 << 20
    monkeypatch.setenv("FEEDLINE_MAX_UNPACK_RATIO", "1000000")
    assert len(unpacked(saved(member))) == 10 << 20


def test_a_zip_of_several_files_says_how_to_name_one(tmp_path):
    np.save(tmp_path / "a.npy", [1, 2])
    with zipfile.ZipFile(tmp_path / "both.zip", "w") as archive:
        archive.write(tmp_path / "a.npy", "a.npy")
        archive.writestr("b.txt", "b")
    with pytest.raises(fl.DataError, match=r"2 files \(a.npy, b.txt\)(.|\n)*zip://NAME::"):
        unpacked(resolve_paths(tmp_path / "both.zip", "read")[0])
    assert fl.read_numpy(f"zip://a.npy::{tmp_path}/both.zip").to_numpy().tolist() == [1, 2]


def test_members_of_two_archives_share_no_cache_entry(tmp_path, cache):
    for value in (1, 2):
        np.save(tmp_path / "a.npy", np.where(np.arange(9000) == 2000, value, 0))
        for name in (f"{value}.zip", "replaced.zip"):
            with zipfile.ZipFile(tmp_path / name, "w") as archive:
                archive.write(tmp_path / "a.npy", "a.npy")
            assert fl.read_numpy(f"zip://a.npy::{tmp_path / name}").to_numpy().sum() == value


@pytest.mark.parametrize("kind", PACKERS)
def test_a_sparse_array_is_no_bomb(saved, monkeypatch, streaming, kind):
    masks = np.zeros((8, 1 << 20), bool)
    masks[5, 77] = True
    np.save(content := io.BytesIO(), masks)
    if kind == "zip":
        np.savez_compressed(content := io.BytesIO(), x=masks)
    file = saved(content.getvalue() if kind == "zip" else PACKERS[kind](content.getvalue()))
    monkeypatch.setattr(compression, "UNPACK_ALLOWANCE", 1 << 20)
    found = fl.read_numpy(file.path, streaming=streaming).to_numpy()
    assert np.array_equal(found["x"] if kind == "zip" else found, masks)


def test_gzip_is_never_a_bomb(saved, monkeypatch):
    monkeypatch.setattr(compression, "UNPACK_ALLOWANCE", 0)
    assert len(unpacked(saved(gzip.compress(bytes(20 << 20))))) == 20 << 20


def test_zstd_with_a_long_window(saved, monkeypatch):
    zstandard = pytest.importorskip("zstandard")
    settings = zstandard.ZstdCompressionParameters(window_log=28, write_checksum=True)
    packer = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    long, usual = packer.compress(CONTENT) + packer.flush(), PACKERS["zstd"](CONTENT[:99_999])
    assert unpacked(saved(usual + long + usual)) == CONTENT[:99_999] + CONTENT + CONTENT[:99_999]
    for damaged in (long[:-1], long[:5000], long + b"more"):
        with pytest.raises(fl.DataError, match="is (cut short|damaged)"):
            unpacked(saved(damaged))
    monkeypatch.setitem(sys.modules, "zstandard", None)
    with pytest.raises(fl.DataError, match="pip install zstandard"):
        unpacked(saved(long))
