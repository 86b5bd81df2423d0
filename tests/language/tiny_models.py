"""Tiny random language models, and the loss of examples that are taken one by one."""

import numpy as np
import torch
import transformers

torch.set_num_threads(1)

VOCABULARY = 40
_SIZES = {"vocab_size": VOCABULARY, "initializer_range": 0.3, "eos_token_id": 1, "bos_token_id": 1}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, **_SIZES
    ),
    "gpt2": lambda: transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, **_SIZES),
    "bloom": lambda: transformers.BloomConfig(hidden_size=16, n_layer=1, n_head=2, **_SIZES),
}


def tiny_model(name, **options):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[name](), **options).eval()


def examples(count):
    """Token 0 is a real one, and the second half of each example is its answer."""
    rng = np.random.default_rng(0)
    tokens = [rng.integers(0, VOCABULARY, n) % (n + 20) for n in rng.integers(1, 15, count)]
    for row in tokens[::3]:
        row[-1] = 0
    return [{"input_ids": row, "answer": np.arange(len(row)) >= len(row) // 2} for row in tokens]


def loss_one_by_one(model, rows, learn=None):
    """The summed loss, and the number of tokens that it is of."""
    losses = []
    for row in rows:
        ids = torch.as_tensor(row["input_ids"])
        with torch.no_grad():
            logits = model(input_ids=ids[None]).logits[0]
        each = torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none")
        losses += each[row[learn][1:]].tolist() if learn else each.tolist()
    return sum(losses), len(losses)
