"""`hf://` paths, through huggingface_hub, against a stand-in for the Hub on loopback."""

import io
import json

import numpy as np
import pytest

import feedline as fl

ROOT = "datasets/me/data"


@pytest.fixture
def commit(web, monkeypatch):
    """A function that moves the branch to a new commit, with these arrays as its files."""
    import huggingface_hub.constants

    address = f"http://{web.host}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_OFFLINE": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    assert huggingface_hub.hf_hub_url("me/data", "a", endpoint=address).startswith(address)

    def make(sha, arrays):
        files = {}
        for number, array in enumerate(arrays):
            np.save(content := io.BytesIO(), array)
            files[f"{number}.npy"] = content.getvalue()
        tree = [
            {"type": "file", "path": name, "size": len(content), "oid": web.tag_of(content)}
            for name, content in files.items()
        ]
        about = json.dumps({"id": "me/data", "sha": sha}).encode()
        web.put(f"api/{ROOT}", about)
        for revision in ("main", sha):
            web.put(f"api/{ROOT}/revision/{revision}", about)
            web.put(f"api/{ROOT}/tree/{revision}", json.dumps(tree).encode())
            for name, content in files.items():
                web.put(f"{ROOT}/resolve/{revision}/{name}", content)

    return make


def test_ranges_come_from_one_commit_without_further_questions(web, cache, commit):
    def read():
        options = {"endpoint": f"http://{web.host}", "token": False}
        rows = fl.read_numpy(f"hf://{ROOT}/*.npy", storage_options=options)
        return rows.shuffle_chunks(1 << 20, seed=0).batch(100)

    numbers = np.arange(200_000).reshape(2, -1, 50)
    commit("a" * 40, numbers)
    batches = read()
    commit("b" * 40, -numbers)
    web.requests.clear()
    web.sent = 0
    assert np.array_equal(np.sort(batches.to_numpy(), None), numbers.reshape(-1))
    assert web.sent < 1.05 * numbers.nbytes
    assert not [path for _, path, _ in web.requests if path.startswith("/api")]
    assert read().to_numpy().max() == 0
    with pytest.raises(fl.DataError, match="hf://datasets/me/data/..npy has changed"):
        batches.to_numpy()
