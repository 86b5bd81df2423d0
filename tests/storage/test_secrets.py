"""Credentials and control characters stay out of all that Feedline shows or stores."""

import io
import json
import os
import pickle
import traceback
import zipfile
from contextlib import suppress

import numpy as np
import pytest

import feedline as fl
from feedline._core.origin import warn
from feedline._storage.files import without_credentials
from feedline.cli import main
from feedline.errors import printable, redacted
from tests.storage.samples import FORMATS, ids_in

SECRET = "n0tf0ryourEyes1234"
URLS = [
    "http://ann:{secret}@{host}/{name}",
    "http://{secret}@{host}/{name}",
    "http://{host}/{name}?X-Goog-Credential=me/2024/{secret}&X-Goog-Signature={secret}",
    "http://{host}/{name}?sv=2024&sig=a%2B{secret}%3D",
    "http://{host}/{name}?key={secret}",
    "http://{host}/{name}?{secret}",
    "zip://{name}::http://ann:{secret}@{host}/all.zip?token={secret}",
]


def serve(web, tmp_path, suffix, form, secret=SECRET):
    FORMATS[suffix][1](path := tmp_path / f"a.{suffix}", np.arange(20))
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as packing:
        packing.write(path, path.name)
    web.files |= {path.name: path.read_bytes(), "all.zip": archive.getvalue()}
    return form.format(secret=secret, host=web.host, name=path.name)


def failure(action):
    with pytest.raises(fl.FeedlineError) as caught:
        action()
    return "".join(traceback.format_exception(caught.value)) + repr(caught.value)


@pytest.mark.parametrize(
    ("suffix", "form"), [("csv", form) for form in URLS] + [(s, URLS[2]) for s in FORMATS]
)
def test_a_working_url_leaves_its_secret_nowhere(web, tmp_path, cache, capsys, suffix, form):
    url = serve(web, tmp_path, suffix, form)
    rows = FORMATS[suffix][0](url).batch(5)
    assert ids_in(rows.to_numpy()) == list(range(20))
    assert (main(["inspect", url]), main(["inspect", "--json", url])) == (0, 0)
    assert main(["verify", url]) == 0
    stored = [str(p) + str(p.read_bytes()) for p in cache.rglob("*") if p.is_file()]
    shown = [rows.explain(), repr(rows), json.dumps(rows.state_dict()), *capsys.readouterr()]
    assert SECRET not in "".join(shown + stored)
    assert f"a.{suffix}" in shown[0]


@pytest.mark.parametrize("form", URLS)
@pytest.mark.parametrize("status", [403, 404, 500])
def test_a_refusal_gives_its_status_and_no_secret(web, tmp_path, form, status):
    url = serve(web, tmp_path, "npy", form)
    stream = fl.read_numpy(url, streaming=True)
    web.refusal = status
    messages = [failure(lambda: fl.read_numpy(url))]
    if not url.startswith("zip"):  # That archive has been read whole.
        messages.append(failure(stream.to_numpy))
    for message in messages:
        assert SECRET not in message
        assert f"answered {status}" in message or (status == 404 and "file or folder" in message)


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("http://{host}/a", {"headers": {"X-Api-Key": f"{SECRET}\n"}}),
        ("http://{host}/a", {"headers": {"Cookie": f"id={SECRET}"}}),
        ("nowhere://ann:{secret}@{host}/a", None),
        ("nowhere://ann:p@ss/{secret}@{host}/a", None),
        ("nowhere://{host}/a?token={secret}", None),
    ],
)
def test_a_failed_request_shows_no_secret(web, url, options):
    web.refusal, url = 401, url.format(secret=SECRET, host=web.host)
    assert SECRET not in failure(lambda: fl.read_csv(url, storage_options=options))


@pytest.mark.parametrize("start", ["--storage-options=", "storage_options="])
@pytest.mark.parametrize("gap", ["", " "])
def test_a_wrong_call_of_the_command_shows_no_secret(capsys, start, gap):
    with suppress(SystemExit):
        assert main(["inspect", f"{start}{{'key':{gap}'{SECRET}'}}", __file__]) == 2
    assert SECRET not in capsys.readouterr().err


@pytest.mark.parametrize("form", URLS)
def test_a_state_fits_a_new_signature_and_a_local_copy(web, tmp_path, streaming, form):
    first = fl.read_numpy(serve(web, tmp_path, "npy", form), streaming=streaming).batch(8)
    next(iter(first))
    for path in (serve(web, tmp_path, "npy", form, SECRET[::-1]), tmp_path / "a.npy"):
        second = fl.read_numpy(path, streaming=streaming).batch(8)
        second.load_state_dict(first.state_dict())
        assert np.concatenate(list(second)).tolist() == list(range(8, 20))


@pytest.mark.parametrize(
    "saved",
    ["a.npy?sig=1", "aws4_request&Signature=1", "0.npy?t=1, ..., 9.npy?t=2 (digest 0123)"],
)
def test_a_state_that_was_saved_with_a_signature_still_fits(saved):
    now = {"list of files": "a.npy", "size in bytes": "9"}
    assert without_credentials({**now, "list of files": saved}, now) == now
    assert without_credentials({**now, "list of files": "year=1/b.npy"}, now) != now


def test_a_new_signature_needs_no_new_download_and_another_query_does(web, cache):
    for number in (1, 2):
        np.save(content := io.BytesIO(), [number])
        for signature in "ab":
            web.files[name := f"get?table={number}&X-Amz-Signature={signature}"] = (
                content.getvalue()
            )
            assert fl.read_numpy(f"http://{web.host}/{name}").to_numpy().tolist() == [number]
    assert len(list(cache.glob("*/*/content"))) == 2


@pytest.mark.skipif(os.name == "nt", reason="has no modes")
def test_entries_are_private_in_a_folder_that_is_not(cache, tmp_path):
    cache.chmod(0o777)
    np.savez_compressed(tmp_path / "a.npz", x=[1])
    fl.read_numpy(tmp_path / "a.npz")
    assert [path.stat().st_mode & 0o777 for path in cache.iterdir()] == [0o700]


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/part-?.csv and s3://bucket/a?/year=2024/b",
        "hf://datasets/me/data@main/a.csv, abfs://box@account/a, github://me:data@main/a",
        "http://[::1]:80/a@b http://host:8080/a@b zip://a.csv::http://host/a@b",
        "https://host/get?id=7&format=csv: is it there? Write to ann@example.org.",
        "Größe, 大きさ, 👩\u200d💻 and a second\n  line",
    ],
)
def test_harmless_text_stays(text):
    assert printable(text) == text


def test_the_text_around_a_secret_stays():
    text = "'https://h/a?id=1&sig=x/y=' and ftp://ann:x@y@h/b?t=1: gone."
    assert redacted(text) == "'https://h/a?id=1&sig=***' and ftp://ann:***@h/b?t=***: gone."
    assert redacted(redacted(text)) == redacted(text)


@pytest.mark.parametrize("mark", ["\x1b[2J", "\r", "\x07", "\x9b", "\u202e", "\t"])
def test_control_characters_are_spelt_out(tmp_path, capsys, mark):
    np.savez(path := tmp_path / f"a{mark}.npz", **{f"x{mark}": [1]})
    rows = fl.read_numpy(path)
    assert list(rows.peek()) == [f"x{mark}"]
    main(["inspect", str(path)])
    path.write_bytes(b"damaged")
    main(["verify", str(path)])
    with pytest.warns(fl.FeedlineWarning) as warnings:
        warn(f"of {path}")
    error = fl.DataError(f"in {path}")
    error.add_note(f"and {path}")
    texts = [rows.explain(), repr(rows), failure(lambda: fl.read_numpy(path))]
    texts += [capsys.readouterr().out, str(warnings[0].message)]
    for text in (*texts, *traceback.format_exception(pickle.loads(pickle.dumps(error)))):
        assert mark not in text
        assert ascii(mark)[1:-1] in text


def test_a_line_break_in_a_name_adds_no_line():
    plain, broken = (fl.from_arrays({name: [1]}) for name in ("ab", "a\nb"))
    assert broken.explain().count("\n") == plain.explain().count("\n")
    assert "\n" not in repr(broken)


@pytest.mark.parametrize(
    "url",
    [
        "http://ann:correct hush horse@host/a.csv",
        "http://hush99@host/a.csv",
        "https://hush99:@host/a.csv",
        "https://hush99:x-oauth-basic@host/a.csv",
        "https://host/a.csv?hush99",
    ],
)
def test_short_tokens_and_passwords_with_spaces_are_hidden(url):
    message = str(fl.DataError(f"{url} cannot be read."))
    assert "hush" not in message
    assert "host/a.csv" in message


def test_text_after_a_port_is_no_password():
    text = "http://host:8080 is down. Ask ann@example.org, or try http://host/a@b.csv"
    assert str(fl.DataError(text)) == text
