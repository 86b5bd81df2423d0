"""examples/fine_tune.py, on a tiny model."""

import json
import re
import runpy
from pathlib import Path

import pytest
import tokenizers
import transformers

from tests.language.tiny_models import tiny_model


@pytest.mark.slow
def test_it_learns_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = ["?", "<end>", *map(str, range(20))]
    numbers = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "?")
    (
        tokeniser := tokenizers.Tokenizer(numbers)
    ).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokeniser, eos_token="<end>")
    fast.save_pretrained("model")
    tiny_model("llama").save_pretrained("model")
    sums = [(a, b, c) for a in range(7) for b in range(7) for c in range(7)]
    rows = [{"question": f"{a} + {b} + {c}", "answer": str(a + b + c)} for a, b, c in sums]
    Path("sums.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def losses(steps):
        arguments = ["sums.jsonl", "--model=model", f"--steps={steps}"]
        monkeypatch.setattr("sys.argv", ["fine_tune.py", *arguments])
        runpy.run_path(str(Path(__file__).parents[2] / "examples/fine_tune.py"))
        return re.findall(r"(?:first|steps): ([\d.]+)|resuming from (\S+)", capsys.readouterr().out)

    (before, _), (after, _) = losses(5)
    _, (_, checkpoint), (later, _) = losses(10)
    assert float(before) > float(after) > float(later)
    assert Path(checkpoint).name == "checkpoint-5"
