"""Fine-tunes a language model on the answers to questions, in packs. Run it again to resume.

Each line of the file is JSON with a "question" and an "answer", as in GSM8K.
"""

import argparse
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import feedline as fl
from feedline.huggingface import Trainer

GSM8K = Path(__file__).parents[2] / "shared/data/other/gsm8k_test.jsonl"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", default=GSM8K)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--output", default="fine-tuned", help="the folder for checkpoints")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--save-steps", type=int, default=5)
options = parser.parse_args()

train, validation = fl.read_jsonl(options.file).split(validation=0.02)
tokeniser = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model)


def tokenise(rows):
    """Gets many rows at once. Only the question may start with a special token."""
    questions = tokeniser([text + "\n" for text in rows["question"]]).input_ids
    ended = [text + tokeniser.eos_token for text in rows["answer"]]
    pairs = list(zip(questions, tokeniser(ended, add_special_tokens=False).input_ids, strict=True))
    return {
        "input_ids": [question + answer for question, answer in pairs],
        "is_answer": [[False] * len(question) + [True] * len(answer) for question, answer in pairs],
    }


def batches(rows):
    examples = rows.map(tokenise, batch_size=1000)
    return examples.pack(512).batch(1).as_causal_lm(learn="is_answer")


train, validation = batches(train.shuffle(seed=0)), batches(validation)
fl.check(train, validation, model=model)

arguments = TrainingArguments(
    options.output,
    max_steps=options.steps,
    gradient_accumulation_steps=2,
    save_steps=options.save_steps,
    save_total_limit=1,
)
trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=validation)
print(f"loss on held-out answers at first: {trainer.evaluate()['eval_loss']:.3f}")
if checkpoint := get_last_checkpoint(options.output):
    print(f"resuming from {checkpoint}")
trainer.train(resume_from_checkpoint=checkpoint)
print(f"after {trainer.state.global_step} steps: {trainer.evaluate()['eval_loss']:.3f}")
