"""`read_tokens`."""

import gzip
import pickle
import struct
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from tests.contract.checks import check_contract, values
from tests.storage.web_server import web_server

TOKENS = np.arange(100, 123, dtype="<u2")
DOCUMENTS = [[[1, 2, 3]], [], [[4], [5, 0]], [[65535]]]
"""Each is a list of sequences."""


def megatron(stem, documents=DOCUMENTS, dtype="<u2", code=8):
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    sizes = np.array(list(map(len, sequences)), "<i4")
    offsets = (np.cumsum(sizes, dtype="<i8") - sizes) * np.dtype(dtype).itemsize
    bounds = np.cumsum([0, *map(len, documents)], dtype="<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, len(sizes), len(bounds))
    stem.with_suffix(".idx").write_bytes(b"".join(map(bytes, (header, sizes, offsets, bounds))))
    stem.with_suffix(".bin").write_bytes(b"".join(map(bytes, sequences)))
    return stem.with_suffix(".bin")


def llm_c(path, tokens=TOKENS, magic=(20240520, 1)):
    path.write_bytes(struct.pack("<3i", *magic, len(tokens)).ljust(1024, b"\0") + bytes(tokens))
    return path


def bare(path, tokens=TOKENS):
    tokens.tofile(path)
    return path


def runs(tokens, length, step):
    return [list(tokens[i : i + length]) for i in range(0, len(tokens) - length + 1, step)]


def test_megatrons_documents(tmp_path, kernels):
    megatron(tmp_path / "a")
    path = megatron(tmp_path / "b", [[[7, 8]]])
    rows = check_contract(lambda: fl.read_tokens(tmp_path))
    assert list(map(values, rows)) == [[1, 2, 3], [], [4, 5, 0], [65535], [7, 8]]
    assert rows[0].dtype == np.uint16
    assert fl.read_tokens(tmp_path).subset([4, 0]).to_numpy().to_list() == [[7, 8], [1, 2, 3]]
    assert values(fl.read_tokens(path, length=1).to_numpy()) == [[7], [8]]


def test_a_real_pair_of_megatrons(real_data):
    path = real_data / "tokens/ag_news_prompt_targets_document.bin"
    documents = list(fl.read_tokens(path))
    assert len(documents) == 100
    assert np.concatenate(documents).tolist() == np.fromfile(path, "<i4").tolist()
    sizes = np.fromfile(path.with_suffix(".idx"), "<i4", 100, offset=34)
    assert list(map(len, documents)) == sizes.tolist()


@pytest.mark.parametrize("step", [None, 1, 4, 7])
def test_runs_stay_within_their_files(tmp_path, step):
    paths = [llm_c(tmp_path / "a.bin"), bare(tmp_path / "b", TOKENS[:3]), bare(tmp_path / "c.npy")]
    rows = check_contract(
        lambda: fl.read_tokens(paths, dtype="uint16", length=5, step=step), every=3
    )
    assert list(map(values, rows)) == 2 * runs(TOKENS, 5, step or 5)


@pytest.mark.parametrize("pattern", ["", "*"])
@pytest.mark.parametrize(
    ("data", "others"),
    [
        ("a.tokens b.tokens", ""),
        ("part.000 part.001", ""),
        ("a.bin b.npy", "meta.pkl tokenizer.model vocab.bpe gpt2_tokenizer.bin a.bin.json"),
        ("a.ds", "a.ds.index a.ds.metadata a.ds.loss"),
    ],
)
def test_a_folder_gives_tokens_of_any_name_and_no_side_file(tmp_path, data, others, pattern):
    for name in f"{data} {others}".split():
        bare(tmp_path / name)
    rows = fl.read_tokens(tmp_path / pattern, dtype="uint16", length=len(TOKENS))
    assert len(rows) == len(data.split())
    assert ("Left out, as not data" in rows.explain()) == bool(others)


@pytest.mark.parametrize(
    ("names", "message"), [("a.bin b.dat", "a.bin beside b.dat"), ("a.pt", "holds only a.pt")]
)
def test_files_that_may_be_no_tokens_are_read_only_as_a_list(tmp_path, names, message):
    paths, options = [bare(tmp_path / n) for n in names.split()], {"dtype": "u2", "length": 23}
    with pytest.raises(fl.PlanError, match=f"(?s){message}.*pass the files as a list"):
        fl.read_tokens(tmp_path, **options)
    assert len(fl.read_tokens(paths, **options)) == len(paths)


def test_wide_tokens_and_compression(tmp_path):
    wide = TOKENS.astype("<u4") + 100_000
    content = llm_c(tmp_path / "a.bin", wide, (20240801, 7)).read_bytes()
    (tmp_path / "b.bin.gz").write_bytes(gzip.compress(content))
    for name in ("a.bin", "b.bin.gz"):
        rows = fl.read_tokens(tmp_path / name, length=10)
        assert values(rows.to_numpy()) == runs(wide, 10, 10)
        assert "Leaves out 3 tokens" in rows.explain()


def test_tokens_that_start_as_gzip_does(tmp_path):
    path = bare(tmp_path / "a.bin", np.array([0x8B1F, 8, 0, 0], "<u2"))
    assert values(fl.read_tokens(path, dtype="uint16", length=4).peek()) == [0x8B1F, 8, 0, 0]


def test_other_files_do_not_pass_for_bare_tokens(tmp_path):
    np.savez(tmp_path / "a.npz", TOKENS)
    pq.write_table(pa.table({"ids": TOKENS}), tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text('{"text": "Où est le début de la réponse?"}\n' * 99, "utf-8")
    for name, message in [("a.npz", "zip archive"), ("a.parquet", "Parquet"), ("a.jsonl", "text")]:
        with pytest.raises(fl.DataError, match=f"not a file of tokens: it is .*{message}"):
            fl.read_tokens(tmp_path / name, dtype="uint16", length=2)
    assert bytes(fl.read_tokens(tmp_path / "a.jsonl", dtype="uint8", length=2).peek()) == b'{"'


@pytest.mark.parametrize(
    ("most", "written", "given"),
    [(50, "uint32", "uint16"), (200_000, "uint32", "uint16"), (50_000, "uint16", "int16")],
)
def test_a_plainly_wrong_dtype_is_refused(tmp_path, most, written, given):
    tokens = np.random.default_rng(0).integers(0, most, 3000)
    path = bare(tmp_path / "a.bin", tokens.astype(written))
    with pytest.raises(fl.PlanError, match=f'perhaps "{written}"'):
        fl.read_tokens(path, dtype=given, length=8)
    assert values(fl.read_tokens(path, dtype=written, length=8).peek()) == tokens[:8].tolist()


def test_unusual_bare_tokens_are_read(tmp_path):
    for tokens in (
        np.array([-100] * 9 + [*range(40)], "int32"),
        np.array([*range(40)] + [0] * 3000, "uint16"),
        np.array([1, 0, 2, 0] * 99, "uint16"),
        np.full(3000, 0x4141, "uint16"),
    ):
        rows = fl.read_tokens(bare(tmp_path / "a.bin", tokens), dtype=tokens.dtype, length=8)
        assert values(rows.peek()) == tokens[:8].tolist()


def test_a_split_keeps_overlapping_runs_apart(tmp_path):
    path = bare(tmp_path / "a.bin", np.arange(1000, dtype="<u2"))
    train, test = fl.read_tokens(path, dtype="uint16", length=9, step=2).split(test=0.2)
    assert not np.isin(test.to_numpy(), train.to_numpy()).any()
    assert len(train) + len(test) > 480


@pytest.mark.parametrize("change", [-1, -2, 2])
def test_a_file_of_another_size_is_an_error(tmp_path, change):
    for path in (megatron(tmp_path / "a"), llm_c(tmp_path / "b.bin")):
        with path.open("r+b") as file:
            file.truncate(path.stat().st_size + change)
        with pytest.raises(fl.DataError, match="cut short" if change < 0 else "too long"):
            fl.read_tokens(path, length=2)


def test_a_cut_within_a_bare_token(tmp_path):
    with pytest.raises(fl.DataError, match="cut short"):
        fl.read_tokens(bare(tmp_path / "a.bin"), dtype="uint32", length=2)


def test_every_damaged_index_is_an_error_or_gives_tokens_of_the_file(tmp_path):
    path = megatron(tmp_path / "a")
    index = path.with_suffix(".idx")
    whole = index.read_bytes()
    for size in range(len(whole)):
        index.write_bytes(whole[:size])
        with pytest.raises(fl.DataError, match=r"a\.idx"):
            fl.read_tokens(path)
        index.write_bytes(whole[:size] + b"\xf1" + whole[size + 1 :])
        with pytest.raises(fl.DataError, match=r"a\.idx"):
            list(fl.read_tokens(path))


def test_what_cannot_be_told_is_asked_for(tmp_path):
    np.save(tmp_path / "c.npy", TOKENS[None])
    for path, options, message in [
        (bare(tmp_path / "a.bin"), {"length": 2}, "Pass dtype="),
        (tmp_path / "a.bin", {"dtype": "uint16"}, "Pass length="),
        (tmp_path / "a.bin", {"dtype": "uint16", "length": 24}, "longest file has 23"),
        (tmp_path / "a.bin", {"dtype": "float32", "length": 2}, "of integers"),
        (tmp_path / "a.bin", {"step": 2}, "Add length="),
        (megatron(tmp_path / "b"), {"dtype": "int32"}, "holds uint16"),
        (tmp_path / "b.idx", {"dtype": "uint16", "length": 2}, "Pass the .bin"),
        (tmp_path / "c.npy", {"dtype": "uint16", "length": 2}, "read_numpy"),
        ([tmp_path / "b.bin", megatron(tmp_path / "d", [[[1]]], "<i4", 4)], {}, "one tokeniser"),
    ]:
        with pytest.raises(fl.FeedlineError, match=message):
            fl.read_tokens(path, **options)


@pytest.mark.parametrize("dtype", ["<u2", ">i4", "<i8"])
def test_tokens_that_numpy_saved(tmp_path, dtype):
    np.save(path := tmp_path / "a.npy", TOKENS.astype(dtype))
    batches = fl.read_tokens(tmp_path, length=4, step=3).batch(9)
    expected = runs(TOKENS, 4, 3)
    assert values(batches.peek()) == expected
    assert values(batches.as_causal_lm(shift=True).peek()[1]) == [run[1:] for run in expected]
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(fl.DataError, match="cut short"):
        fl.read_tokens(path, length=4)


def test_a_huge_file_is_not_loaded(tmp_path):
    with (path := tmp_path / "a.bin").open("wb") as file:
        file.truncate(20 << 30)  # It is sparse.
    tracemalloc.start()
    try:
        batches = fl.read_tokens(path, dtype="uint16", length=1025, step=1024).shuffle().batch(32)
        assert batches.as_causal_lm(shift=True).peek()[0].shape == (32, 1024)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("options", [{}, {"length": 100, "step": 99}])
def test_remote_files_are_read_by_ranges(tmp_path, options):
    tokens = np.random.default_rng(0).integers(0, 65536, (2000, 1, 2000))
    path = megatron(tmp_path / "a", tokens)
    local = fl.read_tokens(path, **options)
    with web_server() as web:
        remote = fl.read_tokens(web.put_files([path, path.with_suffix(".idx")])[0], **options)
        assert values(remote.skip(1000).peek()) == values(local.skip(1000).peek())
        assert web.sent < path.stat().st_size / 4
        assert remote.state_dict() == local.state_dict()
        remote = pickle.loads(pickle.dumps(remote))
        here, there = (rows.shuffle_chunks(2 << 20, seed=0).take(300) for rows in (local, remote))
        assert values(here.to_numpy()) == values(there.to_numpy())
        here, there = (rows.shuffle(seed=0).take(300) for rows in (local, remote))
        assert values(here.to_numpy()) == values(there.to_numpy())
