import csv
import gzip
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from tests.contract.checks import check_contract
from tests.formats.text_tables.reading import columns


def people(start, stop):
    rows = (
        f'{n},"né {n}\nsecond line, long enough",{n / 4 if n % 7 else ""}\n'
        for n in range(start, stop)
    )
    return "Title\n\nid,name,size\n" + "".join(rows) + "\nSource: us\n"


@pytest.fixture
def paths(saved):
    return [
        saved(people(0, 40).encode("utf-8-sig")),
        saved(gzip.compress(people(40, 80).encode())),
        saved(people(80, 110).encode("utf-16")),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_read_csv(paths, small_pieces, streaming):
    rows = check_contract(lambda: fl.read_csv(paths, streaming=streaming), every=13)
    assert [row["id"] for row in rows] == list(range(110))


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_shuffled_batches_of_some_columns(paths, small_pieces, streaming):
    def build():
        table = fl.read_csv(paths, streaming=streaming)
        return table.select("name", "id").shuffle(20, seed=1).batch(16)

    ids = [n for batch in check_contract(build, every=2) for n in batch["id"]]
    assert sorted(ids) == list(range(110)) != ids


@pytest.mark.parametrize("streaming", [False, True])
def test_read_matrix(saved, small_pieces, streaming):
    path = saved("".join(f"{n:20} {n / 2:20}\n" for n in range(50)))
    rows = check_contract(lambda: fl.read_matrix(path, streaming=streaming), every=6)
    assert [row.tolist() for row in rows] == [[n, n / 2] for n in range(50)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
def test_resuming_among_skipped_lines(saved, small_pieces):
    path = saved("".join(f"{n:30},{'x' if n % 5 == 4 else n:>30}\n" for n in range(40)))
    rows = check_contract(lambda: fl.read_matrix(path, on_error="skip"))
    assert [row[0] for row in rows] == [n for n in range(40) if n % 5 != 4]


def test_the_cache_gives_the_same_and_depends_on_the_arguments(paths, monkeypatch):
    in_memory = fl.read_csv(paths)
    expected = columns(paths)
    monkeypatch.setenv("FEEDLINE_MEMORY_BYTES", "0")
    assert columns(paths) == columns(paths) == expected
    assert fl.read_csv(paths)._plan.notes() == in_memory._plan.notes()
    assert columns(paths, types={"id": str})["id"][:2] == ["0", "1"]
    assert columns(paths, missing=[1])["id"][:2] == [0, None]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_state_does_not_fit_other_arguments(saved, streaming):
    path = saved("a\n1\n2\n3\n")
    state = fl.read_csv(path, streaming=streaming).state_dict()
    with pytest.raises(fl.StateError):
        fl.read_csv(path, streaming=streaming, skip_lines=[2]).load_state_dict(state)


CELLS = st.text(st.sampled_from(list('ab1 ,;\t"\r\n#é\ufeff')), max_size=12)


@pytest.mark.slow
@settings(max_examples=120)
@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=12), st.sampled_from(",;\t"), st.data()
)
def test_whatever_the_csv_module_writes_comes_back(saved, small_pieces, cells, delimiter, data):
    quoting = data.draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    if quoting == csv.QUOTE_MINIMAL:  # Blanks outside quotes are padding.
        cells = [(a.strip(" \t"), b.strip(" \t")) for a, b in cells]
    rows = [(a, str(n), b) for n, (a, b) in enumerate(cells * 20)]
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, quoting=quoting).writerows([("a", "n", "b"), *rows])
    table = columns(saved(out.getvalue()), schema=dict.fromkeys("anb", str))
    assert [tuple(c or "" for c in row) for row in zip(*table.values(), strict=True)] == rows


@pytest.mark.parametrize("memory", ["0", "100000000"])
@pytest.mark.parametrize("fields", [None, ("f3", "i1"), ("t", *(f"f{n}" for n in range(8, 2, -1)))])
def test_wide_tables(saved, monkeypatch, memory, fields):
    monkeypatch.setenv("FEEDLINE_MEMORY_BYTES", memory)
    table = {"t": [f"row {row}" for row in range(12)]}
    for n in range(10):
        table[f"i{n}"] = [100 * row + n for row in range(12)]
        table[f"f{n}"] = [row + n / 16 for row in range(12)]
    rows = [list(table), *zip(*table.values(), strict=True)]
    path = saved("".join(",".join(map(str, row)) + "\n" for row in rows))
    whole = fl.read_csv(path)
    chosen = whole.select(*fields) if fields else whole
    for batch in check_contract(lambda: chosen.shuffle(seed=0).batch(5)):
        order = [int(value) for value in batch["f3"]]
        assert list(batch) == list(fields or table)
        assert all(batch[name].tolist() == [table[name][row] for row in order] for name in batch)
    assert whole.windows(2).peek()["i3"].tolist() == [3, 103]
