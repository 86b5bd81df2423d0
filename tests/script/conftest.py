from importlib.util import find_spec

import pytest

from tests.script.running import Server

collect_ignore = ["scripts"]


def _served(*modules, **environment):
    for module in modules:
        if find_spec(module.partition(".")[0]) is None:
            pytest.skip(f"{module} is absent")
    server = Server(modules, environment)
    yield server
    server.close()


@pytest.fixture(scope="module")
def with_tensorflow():
    yield from _served("tensorflow", "keras", KERAS_BACKEND="tensorflow")


@pytest.fixture(scope="module")
def with_torch():
    # An optimizer imports the compiler, which takes as long as torch itself.
    yield from _served("torch", "torch._dynamo")


@pytest.fixture(scope="module")
def with_trainers():
    yield from _served(
        "lightning", "transformers.trainer", "transformers.models.bert.modeling_bert"
    )


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
