"""Runs of `Trainer`, for one process or as a script under torchrun."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

import feedline as fl
from feedline.huggingface import Trainer
from tests.language.tiny_models import examples, tiny_model

ROWS = examples(37)
BATCHINGS = {
    "padded": lambda rows: rows.padded_batch(4),  # The last has one row, for two ranks.
    "packed": lambda rows: rows.pack(24, buffer_packs=4).batch(3),
}


class Killed(BaseException):
    pass


class Kill(transformers.TrainerCallback):
    """Between two batches of a step."""

    def __init__(self, step):
        self.step = step

    def on_substep_end(self, args, state, control, **_):
        if state.global_step >= self.step:
            raise Killed


def arguments(folder, **options):
    usual = {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "save_steps": 1}
    usual |= {"num_train_epochs": 3, "gradient_accumulation_steps": 2, "optim": "sgd"}
    return transformers.TrainingArguments(folder, learning_rate=0.05, **usual | options)


def trainer_for(how, folder, name="gpt2", callbacks=(), **options):
    """GPT-2 has dropout."""
    rows = fl.from_sequence(ROWS)
    train, held = (
        BATCHINGS[how](r).as_causal_lm(learn="answer") for r in (rows.shuffle(seed=0), rows)
    )

    def counts(predictions):
        assert len(predictions.predictions) == len(predictions.label_ids)
        return {"sum of labels": predictions.label_ids.clip(0).sum()}

    return Trainer(
        tiny_model(name),
        arguments(folder, **options),
        train_dataset=train,
        eval_dataset=held,
        compute_metrics=counts,
        callbacks=list(callbacks),
    )


def weights(trainer):
    return torch.cat([p.detach().reshape(-1) for p in trainer.model.parameters()]).tolist()


def results(folder):
    found = {}
    for how in BATCHINGS:
        whole = trainer_for(how, folder / f"{how}-whole")
        metrics = whole.evaluate()
        whole.train()
        steps, resumed = whole.state.global_step, []
        killed = trainer_for(
            how, folder / how, callbacks=[Kill(-(-steps // 3) + 1)], save_total_limit=1
        )
        try:
            killed.train()
        except Killed:
            killed.accelerator.wait_for_everyone()
            # The second is at the end of the first epoch, or just after it.
            for checkpoint in (True, str(folder / f"{how}-whole/checkpoint-{-(-steps // 3)}")):
                again = trainer_for(how, folder / how, save_strategy="no")
                again.train(resume_from_checkpoint=checkpoint)
                resumed.append(weights(again))
        without_dropout = trainer_for(how, folder / how, "llama", save_strategy="no")
        without_dropout.train()
        found[how] = {
            "whole": weights(whole),
            "resumed": resumed,
            "without dropout": weights(without_dropout),
            "loss": metrics["eval_loss"],
            "sum of labels": metrics["eval_sum of labels"],
            "labels": np.asarray(whole.predict(whole.eval_dataset).label_ids).tolist(),
        }
    return found


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(results(folder)))
