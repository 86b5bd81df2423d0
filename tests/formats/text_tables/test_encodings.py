# ruff: noqa: RUF001
"""Text comes out as it was written, or an error asks for its encoding."""

import pytest

import feedline as fl
from feedline._formats.text_tables.encoding import unicode_encoding
from tests.formats.text_tables.reading import columns, matrix


def table_of(words, rows):
    cells = [words[row % len(words)] for row in range(rows)]
    return cells, "name;n\r\n" + "".join(f"{cell};{n * 37}\r\n" for n, cell in enumerate(cells))


@pytest.mark.parametrize("rows", [5, 20_000])
@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1252", "Köln,Müller,Straße,Zürich,Bonn"),
        ("cp1252", "Besançon,Hélène,Orléans,Noël,Paris"),
        ("cp1252", "Málaga,Muñoz,Córdoba,José,España"),
        ("cp1252", "São Paulo,Conceição,João,Brasília,Recife"),
        ("cp1252", "20 °C,5 €,£3,12 m³,4 µg"),
        ("cp1252", "it’s,“so”,a – b,wait…,plain"),
        ("cp1250", "Łódź,Kraków,Gdańsk,Wrocław,Częstochowa"),
        ("cp1251", "Москва,Омск,Сочи,Иван Петров,Казань"),
        ("cp1253", "Αθήνα,Πάτρα,Νίκος,Μαρία,Λάρισα"),
        ("cp949", "서울,부산,대구,인천,광주"),
        ("gbk", "北京,上海,广州,中国,天津"),
        ("utf-16", "東京,大阪,京都,Köln,Omsk"),
    ],
)
def test_usual_encodings_are_recognised(saved, encoding, words, rows):
    cells, text = table_of(words.split(","), rows)
    assert columns(saved(text.encode(encoding)))["name"] == cells


@pytest.mark.parametrize("rows", [1, 2, 5, 50])
@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1254", "Işık,Ertuğrul,Gülşen,Ömer,Kılıç"),
        ("cp1254", "Aydın,Ali,Can"),
        ("cp1250", "Paweł,Anna,Jan"),
        ("cp1250", "Dvořák,Černý,Novák"),
        ("cp1257", "Rīga,Liepāja,Jūrmala"),
        ("cp932", "東京,大阪,さくら"),
        ("cp1252", "Guðrún,Þór,Reykjavík"),
    ],
)
def test_doubtful_text_is_right_or_asked_about(saved, encoding, words, rows):
    cells, text = table_of(words.split(","), rows)
    path = saved(text.encode(encoding))
    try:
        found = columns(path)
    except fl.DataError as error:
        found = columns(path, encoding=encoding) if "encoding=" in str(error) else {}
    assert found["name"] == cells


def test_files_of_two_encodings_that_were_joined(saved):
    path = saved("a,n\nKöln,1\nMünchen,2\n".encode("cp1252") + "Zürich,3\n".encode())
    with pytest.raises(fl.DataError, match="encoding="):
        fl.read_csv(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("is_given", [False, True])
def test_a_byte_order_mark_is_no_part_of_a_name(saved, encoding, is_given):
    path = saved("\ufeffa,b\n1,2\n".encode(encoding))
    assert columns(path, encoding=encoding if is_given else None) == {"a": [1], "b": [2]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_the_form_of_unicode(encoding):
    assert unicode_encoding('{"a": "Köln", "b": 2}\n'.encode(encoding)) == encoding


def test_the_header_of_a_matrix_may_have_any_encoding(saved):
    assert matrix(saved("ağırlık,yaş\n1,2\n".encode("cp1254"))) == [[1, 2]]


def test_a_code_page_with_enough_text_is_recognised(saved):
    sentence = (
        "Москва столица России и самый большой город страны где живут миллионы людей которые "
        "каждый день ездят на работу через весь город потому что так устроена жизнь большого "
        "человека когда время идет очень быстро но дела никогда не заканчиваются даже вечером"
    )
    words = sentence.split()
    text = "слово;номер\n" + "".join(f"{word};{n}\n" for n, word in enumerate(words))
    assert columns(saved(text.encode("cp1251")))["слово"] == words


def test_a_code_page_that_shows_late(saved, small_pieces):
    text = "city,n\n" + "Oslo,1\n" * 500 + "Köln,2\n"
    assert columns(saved(text.encode("cp1252")))["city"][-1] == "Köln"
