"""No row is dropped, and no value changed, on a guess. Each refusal has a cure that works."""

import csv
import io

import numpy as np
import pytest

import feedline as fl
from tests.formats.text_tables.reading import columns, matrix, types

PETS = "pet,age,home\nRex,3,Ayr\nTom,12,Rye\nKit,7,Ayr\nPip,1,Rye\n"
FIRMS = "firm,sales,staff\nAcme,120.5,40\nInitech,300.25,75\nHooli,80,12\n"

either_way = pytest.mark.parametrize("streaming", [False, True])


def count(path, **options):
    return len(next(iter(columns(path, **options).values())))


@either_way
@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (FIRMS + "Total,210,90\n", 4),
        (FIRMS + "Total Energy,210,90\n", 4),
        ("film,year\nHeat,1995\nUp,2009\nTotal Recall,2012\n", 3),
        ("town,sales\nAyr,5\nRye,\nTotal,5\n", 2),
        ("name,n\nAnn,3\nMax,4\nTotal,7\n", 2),
        ("name,n\nAnn,3\nBo,4\nNorth total,7\nCy,1\nDi,1\nSouth total,2\nTotal,9\n", 6),
        ("firm,since\nAcme,1.3.2024\nHooli,2.3.2024\nTotal,3.3.2024\n", 3),
        (FIRMS + "Somme,15,3\n", 4),
        (FIRMS + "Total,500.75,127\n", 3),
        (FIRMS + "TOTAL,501,\n", 3),
        (FIRMS + "Total 2024,500.75,42.3\n", 3),
        (FIRMS + "Grand total,9,9\n", 3),
        (FIRMS + "\nAll,500.75,127\nAverage,166.9,42.3\n", 3),
        (FIRMS.replace(",", ";").replace(".", ",") + "Summe;500,75;127\n", 3),
        (PETS + "Bo,,\n", 5),
        (PETS + "Sir Reginald of the Moor,,Ayr\n", 5),
        (PETS + "Created by Jo,,Ayr\n", 5),
        (PETS + "\nBo,,Ayr\n", 5),
        (PETS + "Source: the vet,,\n", 4),
        (PETS + "\nAll ages are in years,,\n", 4),
        (PETS + "\npet,age,home\nBo,2,Ayr\n", 5),
        ("size,text\n1.5,fine\n2.5,good\n,not measured at all\n", 3),
        ("note,id\n,0\nfine,1\nok,2\n", 3),
        ("column,missing\nage,3\nsize,0\n", 2),
        ("word,tag\nthe,DT\nword,NN\nis,VB\n", 3),
        ("text,label\ngood film,pos\ntext,label\nbad film,neg\n", 2),
        ("Question,Answer\nWho is it?,It is me.\nWhy?,Because.\n", 2),
        ("What is your name?,Where do you live?\nAnn,Ely\nBob,Rye\n", 2),
        ("First Name,Last Name\nAnn,Lee\nMary Jo,De Ray\nCy,Fox\n", 3),
        ("file,label\nowl.jpg,bird\ncod.jpg,fish\n", 2),
        ("name,age,size\nstring,int,int\nAnn,3,4\nBob,5,6\n", 2),
    ],
)
def test_rows_are_kept_and_other_lines_left_out(saved, text, rows, streaming):
    assert count(saved(text), streaming=streaming) == rows


@pytest.mark.parametrize(("last", "kept"), [("Total,310", 1), ("Total,{}", 0)])
def test_a_total_below_a_long_table(saved, last, kept):
    sales = [n * 7 % 500 for n in range(5000)]
    text = "firm,sales\n" + "".join(f"Firm no {n},{value}\n" for n, value in enumerate(sales))
    assert columns(saved(text + last.format(sum(sales))))["sales"] == sales + [310] * kept


DOUBTS = [
    (PETS + "Sir Reginald of the Moor,,\n", "skip_footer", {0: 5, 1: 4}),
    (PETS + "\nBo,,\n", "skip_footer", {0: 5, 1: 4}),
    ("firm,rank,sales\nAcme,1,90\nHooli,2,70\nTotal,3,50\n", "skip_footer", {0: 3, 1: 2}),
    (FIRMS + "Total,9000,800\n", "skip_footer", {0: 4, 1: 3}),
    ("a,b\n1,2\n3,4\nno signal,no signal\n", "skip_footer", {0: 3, 1: 2}),
    (PETS + "\nBy home\nhome,pets\nAyr,2\nRye,2\n", "skip_footer", {4: 4}),
    (PETS + "\nLast year,,\npet,age,home\nRex,2,Ayr\n", "skip_footer", {0: 6, 2: 4}),
    (PETS + "\npet,weight,home\nRex,20,Ayr\nTom,4,Rye\n", "skip_footer", {3: 4}),
    ("a,b,c\n1,2,3\n4,5,6\n7,8,9\n\nx,y\n" + "1,2\n" * 9, "skip_lines", {4: 9}),
    ("Wait!\tWarte!\nI see.\tAha.\nWho ran?\tWer lief?\n", "header", {False: 3, True: 2}),
    ("owl.jpg,bird\ncod.jpg,fish\nelk.jpg,deer\n", "header", {False: 3, True: 2}),
    ("a@x.org,Ann\nb@y.org,Bob\n", "header", {False: 2, True: 1}),
    ("pet,age,size\nRex,lost,lost\nTom,3,4\nKit,5,6\n", "header", {True: 3}),
    ("a,b\nerror,error\n1,2\n3,4\n", "header", {True: 3}),
    ("id,n\n#101,1\n#102,2\n#103,2\n104,3\n105,3\n", "comment", {"": 5, "#": 2}),
    ("#pet,home\nrex,ayr\ntom,rye\n", "comment", {"": 2}),
    ("#tag,good\npet,home\ntom,rye\n", "comment", {"": 2, "#": 1}),
]


@pytest.mark.parametrize("how", [{}, {"streaming": True}, {"on_error": "skip"}])
@pytest.mark.parametrize(("text", "argument", "cures"), DOUBTS)
def test_doubt_names_the_argument_that_settles_it(saved, text, argument, cures, how):
    path = saved(text)
    with pytest.raises(fl.DataError) as caught:
        fl.read_csv(path, **how)
    for value, rows in cures.items():
        assert f"{argument}={value!r}".replace("'", '"') in str(caught.value)
        assert count(path, **how, **{argument: value}) == rows


def test_doubt_about_a_later_file_is_not_skipped_as_damage(saved, small_pieces):
    paths = [saved(PETS), saved(PETS), saved(PETS + "\nBo,,\n")]
    with pytest.raises(fl.PlanError, match="skip_footer=0"):
        list(fl.read_csv(paths, on_error="skip"))


@pytest.mark.parametrize(
    ("cells", "odd"),
    [
        (["0.5", "1.5", "2..5"], "2..5"),
        (["10", "1O", "12"], "1O"),
        (["1", "2", "3", "about 4", "5"], "about 4"),
        (["1.5", "2.5", "oops", "3.5", "4.5", "ca. 6"], "oops"),
    ],
)
def test_slips_in_a_short_column_are_named(saved, cells, odd):
    path = saved("n,x\n" + "".join(f"{n},{cell}\n" for n, cell in enumerate(cells)))
    with pytest.raises(fl.DataError, match=f"has '{odd}'"):
        fl.read_csv(path)
    assert columns(path, types={"x": str})["x"] == cells


@pytest.mark.parametrize("cells", [[*map(str, range(1, 23)), "X", "Y"], ["7", "B2", "9", "C4"]])
def test_labels_among_whole_numbers_are_text(saved, cells):
    assert columns(saved("x,n\n" + "".join(f"{cell},1\n" for cell in cells)))["x"] == cells


@either_way
@pytest.mark.parametrize("before", [1, 400])
@pytest.mark.parametrize("cell", ["1234567890123456789", "98765432109876543210", "04109"])
def test_a_fraction_does_not_take_the_digits_of_identifiers(
    saved, small_pieces, cell, before, streaming
):
    cells = ["1.2E+18"] * before + [cell] + ["5"] * 100
    path = saved("id,n\n" + "".join(f"{one},1\n" for one in cells))
    with pytest.raises(fl.DataError, match=rf"(?s){cell}.*types={{'id': str}}"):
        columns(path, streaming=streaming)
    assert columns(path, types={"id": str}, streaming=streaming)["id"] == cells
    assert columns(path, types={"id": "float64"})["id"][before] == float(cell)


def test_large_and_padded_fractions_are_numbers(saved):
    assert types(saved("a,b\n6.02e23,00.5\n1234567890123456.789,01.5\n")) == ["float64"] * 2


@pytest.mark.parametrize("how", [{}, {"streaming": True}, {"on_error": "skip"}])
@pytest.mark.parametrize(
    "cell", ["1700000001", "-123456789", "1700000001.25", "1.700000001000000000e+09"]
)
def test_a_matrix_rounds_long_numbers_only_on_request(saved, any_size, cell, how):
    path = saved("1 0.5\n" * 300 + f"{cell} 0.5\n" + "1 0.5\n" * 300)
    with pytest.raises(fl.FeedlineError, match=r'(?s)Line 301 .*dtype="float64"'):
        matrix(path, **how)
    assert matrix(path, dtype="float64", **how)[300][0] == float(cell)
    assert matrix(path, dtype="float32", **how)[300][0] == np.float32(cell)


def test_a_matrix_of_large_measurements_is_float32(saved):
    cells = ["6.02e23", "1.5e10", "16777216", "4000000000", "1.234567891234e9", "inf", "0.1"]
    rows = fl.read_matrix(saved("\n".join(cells))).to_numpy()
    assert rows.dtype == np.float32
    assert rows[:, 0].tolist() == np.array(cells, np.float32).tolist()


@either_way
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize(("lines", "rows"), [(40, 200), (3000, 4), (9000, 1)])
def test_cells_of_many_lines(saved, delimiter, lines, rows, streaming):
    verse = ['One, two; "three", four', "", "# five\tsix", "7,8,9"]
    poems = [f"Poem {n}\n" + "\n".join(verse * (lines // 4)) for n in range(rows)]
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([("n", "poem"), *enumerate(poems)])
    found = columns(saved(out.getvalue()), streaming=streaming)
    assert found == {"n": list(range(rows)), "poem": poems}


@either_way
def test_names_may_differ_in_letter_case_between_files(saved, streaming):
    paths = [saved("id,Size\n1,2\n"), saved("SIZE,ID\n4,3\n")]
    assert columns(paths, streaming=streaming) == {"id": [1, 3], "Size": [2, 4]}


def test_an_argument_that_moves_no_row_leaves_a_state_valid(saved):
    path = saved(PETS)
    rows = fl.read_csv(path, streaming=True)
    iterator = iter(rows)
    next(iterator)
    resumed = fl.read_csv(path, streaming=True, skip_footer=0, encoding="cp1252")
    resumed.load_state_dict(rows.state_dict())
    assert [row["pet"] for row in resumed] == ["Tom", "Kit", "Pip"]


def test_an_argument_that_moves_rows_does_not(saved):
    path = saved("1,2\n3,4\n5,6\n")
    state = fl.read_matrix(path, streaming=True).state_dict()
    with pytest.raises(fl.StateError):
        fl.read_matrix(path, streaming=True, header=True).load_state_dict(state)


def test_a_header_that_one_file_hides_is_known_from_the_first(saved):
    paths = [saved("word,tag\nthe,DT\nis,VB\n"), saved("word,tag\nword,NN\nword,VB\n")]
    assert columns(paths)["tag"] == ["DT", "VB", "NN", "VB"]


def test_a_stray_quote_in_the_head_of_a_long_file(saved):
    path = saved('n,text\n0,"open\n' + "".join(f"{n},plain\n" for n in range(1, 30_000)))
    with pytest.raises(fl.DataError, match=r"(?s)Line 2 .*quote"):
        fl.read_csv(path)
    assert columns(path, quote="")["n"] == list(range(30_000))


@pytest.mark.parametrize(
    ("names", "row"),
    [
        (["Product Name", "Product Type"], "Red Chair{},Home Goods"),
        (["English words/sentences", "French words/sentences"], "I see {0}.,Je vois {0}."),
    ],
)
def test_names_of_two_words_above_phrases(tmp_path, names, row):
    path = tmp_path / "a.csv"
    path.write_text("\n".join([",".join(names), *map(row.format, "abcdefgh")]))
    assert list(columns(path)) == names


def test_an_open_ended_count_is_a_category(tmp_path):
    cells = ["1", "2", "3+", "0", "1", "2", "0", "0", "3+", "1", "2", "0"]
    path = tmp_path / "a.csv"
    path.write_text("children,y\n" + "".join(f"{cell},1\n" for cell in cells))
    assert columns(path)["children"] == cells
