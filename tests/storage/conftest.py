import pytest

from tests.storage.web_server import web_server


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """An empty cache folder, to which even the smallest data goes."""
    folder = tmp_path_factory.mktemp("own-cache")
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(folder))
    monkeypatch.setenv("FEEDLINE_MEMORY_BYTES", "0")
    return folder


@pytest.fixture(params=["memory", "disk"])
def either_place(request):
    if request.param == "disk":
        request.getfixturevalue("cache")


@pytest.fixture(params=[None, True], ids=["indexed", "streaming"])
def streaming(request):
    return request.param


@pytest.fixture
def web():
    with web_server() as server:
        yield server
