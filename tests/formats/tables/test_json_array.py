import gzip
import json

import pandas as pd
import pytest

import feedline as fl
from feedline._formats.arrow.jsonl import as_lines
from tests.contract.checks import check_contract

TEXTS = ["plain", 'a "quoted", word', "ends in \\", '\\"],[{', "é\n😀", "\\\\\\"]
RECORDS = [{"n": n, "t": text, "l": [n] * n, "o": {"k": n}} for n, text in enumerate(TEXTS)]
BOTH = pytest.mark.parametrize("streaming", [False, True])


@pytest.mark.parametrize("size", [1, 2, 3, 7, 1000])
def test_pieces_may_end_anywhere(size):
    data = json.dumps(RECORDS, indent=1).encode() + b"\n\n"
    lines = b"".join(as_lines((data[i : i + size] for i in range(0, len(data), size)), "t"))
    assert list(map(json.loads, lines.splitlines())) == RECORDS


@BOTH
@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS).encode(),
        json.dumps(RECORDS, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(RECORDS, indent="\t").encode("utf-16"),
        gzip.compress(json.dumps(RECORDS).encode(), mtime=0),
    ],
    ids=["flat", "windows", "utf-16", "gzip"],
)
def test_an_array_gives_its_records(tmp_path, content, streaming):
    (path := tmp_path / "t.json").write_bytes(content)
    rows = fl.read_jsonl(path, streaming=streaming)
    assert [{**row, "l": row["l"].tolist()} for row in rows] == RECORDS


@BOTH
def test_a_long_array_resumes(tmp_path, streaming):
    (path := tmp_path / "t.json").write_text(
        json.dumps([{"n": n} for n in range(20_000)], indent=4)
    )
    assert fl.read_jsonl(path, streaming=streaming).to_numpy()["n"].tolist() == [*range(20_000)]
    check_contract(lambda: fl.read_jsonl(path, streaming=streaming).batch(7000))


@BOTH
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"a": 1}, {"a": 2}', "cut short"),
        ('[{"a": 1}]\n[{"a": 2}]\n', "goes on after"),
        ('[\n{"a": 1},\n\n{"a": }]', "record 2 of"),
        ('[{"a": 1}, 5]', "record 2 of"),
        ('[{"a": 1} {"a": 2}]', "record 1 of"),
        ("[]", "no record"),
        ('// exported today\n[{"a": 1}]', "no comments or code fences"),
        ('```json\n[{"a": 1}]\n```', "no comments or code fences"),
    ],
)
def test_a_damaged_array(tmp_path, content, message, streaming):
    (path := tmp_path / "t.json").write_text(content)
    with pytest.raises(fl.DataError, match=message):
        list(fl.read_jsonl(path, streaming=streaming))


@BOTH
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
@pytest.mark.parametrize("index", [None, ["ann", "bob", "cy"]])
def test_a_whole_frame_does_not_pass_for_one_record(tmp_path, orient, index, streaming):
    frame, path = pd.DataFrame({"a": [1, 2, 3], "b": [0.5, 1, 2]}, index), tmp_path / "t.json"
    frame.to_json(path, orient=orient)
    with pytest.raises(fl.DataError, match='(?s)whole table.*orient="records".*types='):
        fl.read_jsonl(path, streaming=streaming)
    kept = dict.fromkeys(json.loads(path.read_text()), object)
    assert len(list(fl.read_jsonl(path, streaming=streaming, types=kept))) == 1
    frame.to_json(path, orient="records")
    assert fl.read_jsonl(path, streaming=streaming).to_numpy()["a"].tolist() == [1, 2, 3]


def test_records_of_objects_are_no_frames(tmp_path):
    line = '{"from": {"x": 1, "y": 2}, "to": {"x": 3, "y": 4}}\n'
    for name, text in {
        "a": line,
        "b": line,
        "c": line * 2,
        "d": '{"id": 1, "at": {"x": 1}}',
    }.items():
        (tmp_path / name).write_text(text)
    lengths = [
        len(fl.read_jsonl([tmp_path / name for name in names])) for names in ("ab", "c", "d")
    ]
    assert lengths == [2, 2, 1]
