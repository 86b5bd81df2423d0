"""The examples on files train, validate and resume. They share this process, and so its PyTorch."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
RESUMABLE = ["flowers_mixup.py", "segmentation.py", "spoken_words.py", "table_of_files.py"]


@pytest.fixture
def one_thread():
    """PyTorch's threads spin while they wait, which on a busy machine costs more than the work."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.slow
@pytest.mark.usefixtures("one_thread")
@pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
@pytest.mark.parametrize("name", RESUMABLE)
def test_a_resumed_run_ends_with_the_same_weights(name, tmp_path, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        model = runpy.run_path(str(EXAMPLES / name), run_name="__main__")["model"]
        return [weights.tolist() for weights in model.parameters()], capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    unbroken, printed = run("--checkpoint", "unbroken.pt")
    assert re.search(r"accuracy (9\d|100)\.\d%\n$", printed), printed
    assert run("--stop-after", "17")[0] != unbroken
    resumed, printed = run()
    assert re.match(r"Resuming from \w+\.pt\.\nepoch [12]", printed), printed
    assert resumed == unbroken
