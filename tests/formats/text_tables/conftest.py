import itertools

import pytest

from feedline._formats.text_tables import sources, text_file


@pytest.fixture
def saved(tmp_path):
    """Writes text or bytes to a new file, and gives its path."""
    numbers = itertools.count()

    def save(content, name=None):
        path = tmp_path / (name or f"table{next(numbers)}.csv")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def small_pieces(monkeypatch):
    """Makes a file of a few kilobytes take the way of a large one."""
    monkeypatch.setattr(text_file, "PIECE_BYTES", 700)
    monkeypatch.setattr(text_file, "TAIL_BYTES", 200)
    monkeypatch.setattr(text_file, "_HEAD_BYTES", 500)
    monkeypatch.setattr(sources, "GUESS_BYTES", 1)
    monkeypatch.setattr(sources, "SAMPLE_BYTES", 1)


@pytest.fixture(params=["whole", "in pieces"])
def any_size(request):
    if request.param == "in pieces":
        request.getfixturevalue("small_pieces")
