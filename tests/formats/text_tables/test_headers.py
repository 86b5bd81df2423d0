import numpy as np
import pytest

import feedline as fl
from tests.formats.text_tables.reading import columns, matrix


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        ("1,2\n3,4\n", ["column_0", "column_1"], 2),
        ("1,2", ["column_0", "column_1"], 1),
        ("a,b\n", ["a", "b"], 0),
        ("a,a,,a_1\n1,2,3,4\n", ["a", "a_2", "column_2", "a_1"], 1),
        (",x\n0,1.5\n1,2.5\n", ["column_0", "x"], 2),
        (",0,1\n0,7,8\n1,9,3\n", ["column_0", "0", "1"], 2),
        ("0,1,2\n0.5,1.5,2.5\n", ["0", "1", "2"], 1),
        ("0,1,2\n3,4,5\n", ["column_0", "column_1", "column_2"], 2),
        ("land,2019,2020\nPeru,3.5,4\nChad,1,2\n", ["land", "2019", "2020"], 2),
        ("land,1/22/20,1/23/20\nPeru,3,4\nChad,1,2\n", ["land", "1/22/20", "1/23/20"], 2),
        ("id,0,1,2\n7,5,5,5\n8,1,2,1\n", ["id", "0", "1", "2"], 2),
        ('"x" "y"\n"1" 5 6\n"2" 7 8\n', ["column_0", "x", "y"], 2),
        ("text,label\ngood film,pos\nbad film,neg\n", ["text", "label"], 2),
        ("ham\tsee you\nspam\twin now\nham\tok\n", ["column_0", "column_1"], 3),
        ("?,1,x\n2,3,y\n4,5,z\n", ["column_0", "column_1", "column_2"], 3),
        ("ann,,\nbob,1,2\ncy,3,4\n", ["column_0", "column_1", "column_2"], 3),
        ("My measurements\n\n1,2\n3,4\n", ["column_0", "column_1"], 2),
        ("colour,n\n#ff0000,1\n#00ff00,2\nred,3\n", ["colour", "n"], 3),
        ("colour,n\n#ff0000,1\n#00ff00,2\n", ["colour", "n"], 2),
        ("#,name\n1,ann\n2,bob\n", ["#", "name"], 2),
        ("#id,name\n1,ann\n2,bob\n", ["id", "name"], 2),
        ("city\nNew York\nOslo\nSan Jose\n", ["city"], 3),
        ("full name\nAnn Lee\nBob Ray\nCy Young\nDi Fox\nEd Poe\nFlo Rida\n", ["full name"], 6),
        ("when\n2024-01-01 10:00\n2024-01-01 11:00\n", ["when"], 2),
        ("price\n1,5\n2\n3,25\n", ["price"], 3),
        ("id,tags\n1,a|b|c\n2,a|b|d\n3,e|f|g\n", ["id", "tags"], 3),
        ("emotion,pixels\n" + "0,12 13 14 15\n" * 5, ["emotion", "pixels"], 5),
        ("1 2 3 4,cat\n5 6 7 8,dog\n", ["column_0", "column_1"], 2),
        ("id,v\n" + "1,5;6;7;8\n" * 5, ["id", "v"], 5),
        ('a\n""\n1\n', ["a"], 2),
        ('""\n1\n2\n', ["column_0"], 3),
        ("sep=,\n1,2,3\n", ["column_0", "column_1", "column_2"], 1),
        ("a,b\n-,-\n1,2\n", ["a", "b"], 1),
        ("name,city\nann,Oslo\nbob,Bern\nsome very long name indeed,\n", ["name", "city"], 3),
        ("x,y\nNA,1\n#N/A,2\n3,4\n", ["x", "y"], 3),
        ("name,n\nann,1\nbob,2\ncy,\n", ["name", "n"], 3),
        ("id,text\n1,fine\n2,Total\n", ["id", "text"], 2),
    ],
)
def test_names_and_rows(saved, text, names, rows):
    table = fl.read_csv(saved(text))
    assert (list(table.element_spec), len(table)) == (names, rows)


@pytest.mark.parametrize(
    ("text", "message", "cure", "rows"),
    [
        ("1.5,abc,3\n4,5,6\n7,8,9\n", "line 1, column 2, has 'abc'", {"header": False}, 3),
        ("0,1\n0.5,0.25\n0.7,0.1\n", "header=True", {"header": True}, 2),
        ("a,b\nfoo,bar\n1,2\n3,4\n5,6\n", r"skip_lines=\[2\]", {"skip_lines": [2]}, 3),
        ("a,b\n1,2,3\n4,5,6\n", "2 names, but line 2 has 3", {"names": ["a", "b", "c"]}, 2),
        ("x\n1,5\n2,5\n", 'decimal=","', {"decimal": ","}, 2),
        ("x\n1,5\n2,5\n", 'delimiter=","', {"delimiter": ","}, 2),
        ("a;b\n1,234;5\n2,500;6\n", "'1,234' on line 2", {"decimal": "."}, 2),
        ("a;b\n1.234;5\n2.500;6\n", "decimals or thousands", {"decimal": ","}, 2),
        ("a;b\n1,5;2.5\n3,5;4.5\n", "decimal comma, unlike", {"decimal": ","}, 2),
        ("2 3\n1 2 3\n4 5 6\n", r"skip_lines=\[1\]", {"skip_lines": 1}, 2),
        ('a,b\n"x,1\ny,2\n', 'quote=""', {"quote": ""}, 2),
    ],
)
def test_doubt_is_refused_and_can_be_settled(saved, text, message, cure, rows):
    with pytest.raises(fl.DataError, match=message):
        fl.read_csv(saved(text))
    assert len(fl.read_csv(saved(text), **cure)) == rows


def test_every_guess_can_be_overridden(saved):
    path = saved("a,b\n1,2\n#3,4\nTotal,6\n")
    assert columns(path) == {"a": [1], "b": [2]}
    assert columns(path, comment="", skip_footer=0)["a"] == ["1", "#3", "Total"]
    assert columns(path, names=["x", "y"]) == {"x": [1], "y": [2]}
    assert columns(saved("a,b\nc,d\n"), header=False)["column_0"] == ["a", "c"]
    assert columns(saved("1,2\n3,4\n"), header=True) == {"1": [3], "2": [4]}
    assert columns(saved("a:b\n'x:y':2\n% no\n"), delimiter=":", quote="'", comment="%") == {
        "a": ["x:y"],
        "b": [2],
    }
    assert columns(saved("t\na, b\nc\n"), delimiter="\n") == {"t": ["a, b", "c"]}
    assert matrix(saved("1\n2\n3\n4\n5\n"), skip_lines=[2], skip_footer=2) == [[1], [3]]


def test_prose_between_tabs_may_start_with_a_quotation(saved):
    table = columns(saved('label\ttext\n1\t"Hi" she said\n0\tplain\n1\t"unclosed\n'))
    assert table["text"] == ['"Hi" she said', "plain", '"unclosed']


def test_quotes_keep_blanks_and_a_quote_within_a_cell_is_text(saved):
    assert columns(saved('a,b\n" x ",5" disk\n y ,"z"\n')) == {
        "a": [" x ", "y"],
        "b": ['5" disk', "z"],
    }


def test_counting_numbers_are_data(tmp_path):
    values = np.arange(135 * 4).reshape(4, 135)
    np.savetxt(tmp_path / "x.txt", values, "%d", ",")
    assert matrix(tmp_path / "x.txt") == values.tolist()


def test_explain_shows_guesses_and_lines_left_out(saved):
    text = "Prices\n\nitem;price\ntée;2,5\n\n# checked\ncake;3\n\nSource: us\n"
    explained = " ".join(fl.read_csv(saved(text.encode("cp1252"))).explain().split())
    for fact in (
        "separated by semicolons, header on line 3, encoding cp1252, decimal comma",
        "above the data: line 1 ('Prices')",
        "as empty: lines 5, 8",
        "as comments: line 6 ('# checked')",
        "as a footer: line 9 ('Source: us')",
    ):
        assert fact in explained


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": "ab"},
        {"decimal": ";"},
        {"encoding": "klingon"},
        {"header": 0},
        {"names": "ab"},
        {"names": ["a", "a"]},
        {"skip_lines": -1},
        {"skip_lines": [0]},
        {"skip_footer": 1.5},
        {"missing": [None]},
        {"quote": "''"},
        {"comment": 3},
        {"schema": {"a": fl.Spec((None, None), "int64")}},
    ],
)
def test_bad_arguments(saved, options):
    with pytest.raises(fl.PlanError, match=rf"read_csv at test_headers.py.* {next(iter(options))}"):
        fl.read_csv(saved("a,b\n1,2\n"), **options)


def test_a_header_over_nothing_but_text_is_shown_as_a_guess(saved):
    path = saved("english,french\ndog,chien\nhorse,cheval\n")
    assert "Line 1, 'english,french', was taken as the header" in fl.read_csv(path).explain()
    assert "taken as the header" not in fl.read_csv(path, header=True).explain()
    assert "taken as the header" not in fl.read_csv(saved("pet,legs\ncat,4\nhen,2\n")).explain()


def test_names_do_not_replace_a_first_row_of_text_on_a_guess(saved):
    path, names = saved("cat,chat\ndog,chien\nhorse,cheval\n"), ["english", "french"]
    with pytest.raises(fl.DataError, match=r"(?s)ambiguous: line 1.*header=False"):
        fl.read_csv(path, names=names)
    assert len(fl.read_csv(path, names=names, header=False)) == 3
    assert len(fl.read_csv(saved("English,French\ndog,chien\ncat,chat\n"), names=names)) == 2


@pytest.mark.parametrize(
    "text",
    [
        "cat\ndog\nhorse\n",
        "cat,chat\ndog,chien\nhorse,cheval\n",
        "Oslo\nBern\nNew York\nRome\n",
        "person\nbicycle\ncar\ntraffic light\n",
        "a\naardvark\nabacus\nabbey\nable\nabout\n",
        "a\nb\nc\nd\n",
        "i\nme\nmy\nwe\nour\n",
        "English\nFrench\nGerman\nDutch\n",
        "great_tit\nblue_jay\nwren\nbarn_owl\n",
    ],
)
def test_a_list_of_words_does_not_lose_its_first(saved, text):
    path = saved(text)
    for options in ({}, {"on_error": "skip"}):
        with pytest.raises(fl.DataError, match=r"(?s)ambiguous: line 1.*header=False"):
            fl.read_csv(path, **options)
    assert len(fl.read_csv(path, header=False)) == text.count("\n")


@pytest.mark.parametrize(
    ("text", "options", "name", "rows"),
    [
        ("animal\ndog\nhorse\n", {}, "animal", 2),
        ("Cities\nOslo\nBern\n", {}, "Cities", 2),
        ("Surname\nLee\nRay\n", {}, "Surname", 2),
        ("Home Town\nOslo\nBern\nNew York\n", {}, "Home Town", 3),
        ("x\nfoo\nbar\n", {}, "x", 2),
        ("cultivar\nGala\nFuji\n", {}, "cultivar", 2),
        ("apple_cultivar\ngala\nfuji\n", {}, "apple_cultivar", 2),
        ("cultivar\ngala\nfuji\ngala\nfuji\n", {}, "cultivar", 4),
        ("cultivar\nambrosia\nbraeburn\nfuji\ngala\njazz\n", {}, "cultivar", 5),
        ("cultivar\ngala\nfuji\n", {"columns": ["cultivar"]}, "cultivar", 2),
        ("cultivar\ngala\nfuji\n", {"types": {"cultivar": str}}, "cultivar", 2),
        ("Cultivar\nGala\nFuji\n", {"names": ["cultivar"]}, "cultivar", 2),
        ("Our offices\n\ncity\nOslo\nBern\n", {}, "city", 2),
        ("```csv\ncity\nOslo\nBern\n```\n", {}, "city", 2),
    ],
)
def test_a_header_above_single_words_is_recognised(saved, text, options, name, rows):
    table = fl.read_csv(saved(text), **options)
    assert (list(table.element_spec), len(table)) == ([name], rows)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("0,1\n0.5,0.25\n0.7,0.1\n", {}),
        ("x\n1,5\n2,5\n", {}),
        ("a,b\nc,d\n", {"names": ["p", "q"]}),
    ],
)
def test_a_doubtful_first_line_is_no_damage_to_skip(saved, text, options):
    paths = [saved(text), saved("5,6\n7,8\n")]
    with pytest.raises(fl.DataError, match="ambiguous: line"):
        fl.read_csv(paths, on_error="skip", **options)
