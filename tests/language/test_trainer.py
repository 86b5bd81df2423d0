"""`feedline.huggingface.Trainer`, and the finding `packed-attention`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import feedline as fl
from feedline.huggingface import Trainer
from tests.checks.asking import only, report
from tests.language import trainer_runs
from tests.language.tiny_models import examples, loss_one_by_one, tiny_model
from tests.language.trainer_runs import BATCHINGS, ROWS, arguments, trainer_for
from tests.ops.distribution.test_real_processes import ON_LOOPBACK

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return trainer_runs.results(tmp_path_factory.mktemp("alone"))


@pytest.mark.parametrize("how", BATCHINGS)
def test_a_killed_run_ends_as_an_unbroken_one(alone, how):
    assert alone[how]["resumed"] == [alone[how]["whole"]] * 2
    loss, tokens = loss_one_by_one(tiny_model("gpt2"), ROWS, "answer")
    assert alone[how]["loss"] == pytest.approx(loss / tokens, abs=1e-5)


def test_two_ranks_resume_and_count_each_row_once(alone, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
    torchrun += [f"--rdzv-endpoint={tmp_path}/meeting", "-m", trainer_runs.__name__, tmp_path]
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | ON_LOOPBACK, "timeout": 280}
    done = subprocess.run([sys.executable, *torchrun], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        for how, found in json.loads((tmp_path / f"{rank}.json").read_text()).items():
            assert found["resumed"] == [found["whole"]] * 2
            np.testing.assert_allclose(
                found["without dropout"], alone[how]["without dropout"], atol=1e-5
            )
            assert found["loss"] == pytest.approx(alone[how]["loss"], abs=1e-5)
            assert found["sum of labels"] == alone[how]["sum of labels"]
            assert found["labels"] == alone[how]["labels"]


@pytest.mark.parametrize("how", BATCHINGS)
def test_each_epoch_has_every_row_in_a_new_order(tmp_path, how):
    trainer, seen = trainer_for(how, tmp_path, save_strategy="no"), []
    trainer.model.register_forward_pre_hook(
        lambda _, __, batch: seen.append(batch.get("labels")), with_kwargs=True
    )
    trainer.train()
    data = BATCHINGS[how](fl.from_sequence(ROWS).shuffle(seed=0)).as_causal_lm(learn="answer")
    expected = [batch["labels"].tolist() for _ in range(3) for batch in data]
    assert [labels.tolist() for labels in seen if labels is not None] == expected


@pytest.mark.parametrize("options", [{"max_steps": 1}, {"num_train_epochs": 1}])
@pytest.mark.parametrize("how", BATCHINGS)
def test_resuming_a_finished_run_takes_no_further_step(tmp_path, how, options):
    whole, again = (
        trainer_for(how, tmp_path, lr_scheduler_type="constant", **options) for _ in "12"
    )
    assert whole.train().global_step == again.train(True).global_step
    assert trainer_runs.weights(again) == trainer_runs.weights(whole)


def test_a_checkpoint_without_a_position(tmp_path):
    trainer_for("padded", tmp_path, max_steps=1).train()
    (tmp_path / "checkpoint-1/feedline_state.json").unlink()
    with pytest.raises(fl.StateError, match="ignore_data_skip=True"):
        trainer_for("padded", tmp_path, max_steps=2).train(True)
    assert trainer_for("padded", tmp_path, max_steps=2, ignore_data_skip=True).train(True)[0] == 2


def test_a_checkpoint_of_another_batch_size(tmp_path):
    trainer_for("padded", tmp_path, max_steps=1).train()
    other = fl.from_sequence(ROWS).shuffle(seed=0).padded_batch(5).as_causal_lm(learn="answer")

    def train(model, checkpoint, **options):
        options = arguments(tmp_path, max_steps=2, save_strategy="no", **options)
        return Trainer(model, options, train_dataset=other).train(checkpoint).global_step

    said = r"batch_size was 4 and is now 5.*\n.*cannot resume with another batch size"
    with pytest.raises(fl.StateError, match=said) as caught:
        train(tiny_model("gpt2"), True)
    assert "strict=False" not in str(caught.value)
    assert train(tiny_model("gpt2"), True, ignore_data_skip=True) == 2
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-1")
    assert train(saved, None) == 2


def counting_trainer(how, folder):
    rows = fl.from_sequence([np.arange(n, n + 2 + n % 7) for n in range(30)]).shuffle(seed=0)
    options = arguments(folder, max_steps=3, gradient_accumulation_steps=1)
    return Trainer(tiny_model("gpt2"), options, train_dataset=BATCHINGS[how](rows).as_causal_lm())


@pytest.mark.parametrize("how", BATCHINGS)
def test_a_stored_position_of_version_1_resumes(tmp_path, how):
    """The samples are from the first step. Never rewrite them."""
    whole, resumed = counting_trainer(how, tmp_path), counting_trainer(how, tmp_path)
    whole.train()
    sample = (Path(__file__).parent / f"stored/trainer-1/{how}.json").read_text()
    file = tmp_path / "checkpoint-1/feedline_state.json"
    file.write_text(sample)
    resumed.train(str(file.parent))
    assert trainer_runs.weights(resumed) == trainer_runs.weights(whole)
    file.write_text(json.dumps(json.loads(sample) | {"version": 99}))
    with pytest.raises(fl.StateError, match="version"):
        resumed.train(str(file.parent))


def test_a_loader_is_taken_as_its_dataset(tmp_path):
    def outcome(wrap):
        packs = wrap(BATCHINGS["packed"](fl.from_sequence(ROWS)).as_causal_lm())
        options = arguments(tmp_path, max_steps=2, save_strategy="no")
        trainer = Trainer(tiny_model("llama"), options, train_dataset=packs, eval_dataset=packs)
        trainer.train()
        return trainer.evaluate()["eval_loss"], trainer.predict(packs).label_ids.tolist()

    assert outcome(fl.Dataset.to_torch) == outcome(lambda packs: packs)


def test_the_logged_epoch_of_packs_goes_on_after_a_resume(tmp_path):
    def logged(checkpoint):
        trainer = trainer_for("packed", tmp_path, logging_steps=1, num_train_epochs=2)
        trainer.train(checkpoint)
        return [entry["epoch"] for entry in trainer.state.log_history if "loss" in entry]

    whole = logged(None)
    assert whole == pytest.approx(np.linspace(0, 2, len(whole) + 1)[1:])
    assert logged(str(tmp_path / f"checkpoint-{len(whole) - 1}")) == whole


def test_other_tasks_and_other_datasets(tmp_path):
    config = tiny_model("gpt2").config
    config.pad_token_id = 39
    model = transformers.GPT2ForSequenceClassification(config)
    rows = [{"input_ids": np.array([n, 3]), "labels": np.int64(n % 2)} for n in range(7)]
    trainer = Trainer(
        model, arguments(tmp_path, max_steps=1), train_dataset=rows, eval_dataset=rows
    )
    trainer.train()
    ours = trainer.evaluate({"own": fl.from_sequence(rows).batch(3)})
    assert ours["eval_own_loss"] == pytest.approx(trainer.evaluate()["eval_loss"], abs=1e-6)


@pytest.mark.parametrize(
    ("data", "message"),
    [(fl.from_sequence(ROWS), "needs batches"), (fl.range(4).batch(2), "Add as_causal_lm")],
)
def test_unfit_datasets(tmp_path, data, message):
    with pytest.raises(fl.PlanError, match=message):
        Trainer(tiny_model("gpt2"), arguments(tmp_path), train_dataset=data).train()


def test_flash_attention_is_told_the_bounds_of_the_examples(tmp_path):
    packs = fl.from_sequence([[1, 2, 3], [4, 5], [6, 7]]).pack(4).batch(2).as_causal_lm()
    trainer = Trainer(tiny_model("llama"), arguments(tmp_path), train_dataset=packs)
    trainer.model.config._attn_implementation_internal = "flash_attention_2"
    (batch,) = trainer.get_train_dataloader()
    assert batch["cu_seq_lens_q"].tolist() == [0, 3, 4, 6, 8]
    assert (batch["cu_seq_lens_k"].dtype, batch["max_length_k"]) == (torch.int32, 3)


def test_trainer_refuses_a_model_that_attends_across_packs(tmp_path):
    with pytest.raises(fl.PlanError, match="Use padded_batch"):
        trainer_for("packed", tmp_path, "bloom").train()
    assert trainer_for("padded", tmp_path, "bloom", max_steps=1).train()[0] == 1


def many():
    return fl.from_sequence(examples(300)).shuffle(seed=0)


@pytest.mark.parametrize(
    ("name", "how"), [("llama", "packed"), ("gpt2", "packed"), ("bloom", "padded")]
)
def test_check_accepts_what_keeps_examples_apart(name, how):
    found = report(BATCHINGS[how](many()).as_causal_lm(learn="answer"), model=tiny_model(name))
    assert found.findings == []
    assert ("keeps the examples" in " ".join(found.sampled)) == (how == "packed")


def test_check_finds_attention_across_packs():
    packs = many().select("input_ids").pack(24).batch(3)
    text = only("packed-attention", "error", packs.as_causal_lm(), model=tiny_model("bloom"))
    assert "Use padded_batch" in text
    llama = tiny_model("llama")
    assert "add as_causal_lm()" in only("packed-attention", "warning", packs, model=llama)
    by_hand = packs.as_causal_lm().select("input_ids", "labels", "position_ids")
    assert "use_cache=False" in only("packed-attention", "error", by_hand, model=llama)


def test_the_mask_of_padded_batch_reaches_the_model(tmp_path):
    model, rows = tiny_model("llama"), [{"input_ids": [5, 6]}, {"input_ids": [7, 8, 9, 10]}]
    data = fl.from_sequence(rows).padded_batch(2, side="left", mask=True)
    model.config.use_cache = False
    alone = model(torch.tensor([[5, 6]])).logits[0].detach()
    np.testing.assert_allclose(
        fl.predict(model, data)["prediction"]["logits"][0, 2:], alone, atol=1e-4
    )
    logits = Trainer(model, arguments(tmp_path)).predict(data).predictions
    np.testing.assert_allclose(logits[0, 2:], alone, atol=1e-4)


@pytest.mark.parametrize("way", ["passes on", "reads its own", "takes a dict"])
def test_the_mask_reaches_a_wrapped_model(way):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.dropout, self.inner = torch.nn.Dropout(), tiny_model("llama")

        def forward(self, input_ids, **others):
            if way == "reads its own":
                others = {"attention_mask": others["input_ids_mask"]}
            return self.inner(input_ids, **others).logits

    class TakesDict(Wrapper):
        def forward(self, batch):
            return super().forward(**batch)

    model = TakesDict() if way == "takes a dict" else Wrapper()
    rows = [{"input_ids": [5, 6]}, {"input_ids": [7, 8, 9, 10]}]
    data = fl.from_sequence(rows).padded_batch(2, side="left", mask=True)
    alone = model.inner(torch.tensor([[5, 6]])).logits[0].detach()
    np.testing.assert_allclose(fl.predict(model, data)["prediction"][0, 2:], alone, atol=1e-4)
