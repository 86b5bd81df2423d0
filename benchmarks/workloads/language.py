"""Batches for a language model: from a file of tokens, and from text."""

from functools import partial
from itertools import chain
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import feedline as fl
from benchmarks.harness import Contender, Epoch, Target, Workload, scalable
from benchmarks.peers import by_index

BATCH, LENGTH = 32, 1024
TEXTS_AT_ONCE, PACKS, END = 1000, 8, 1


def write_tokens(count: int, folder: Path) -> None:
    tokens = np.random.default_rng(0).integers(0, 50_257, 1_000_003, dtype=np.uint16)
    with open(folder / "train.bin", "wb") as file:
        for start in range(0, count, len(tokens)):
            file.write(tokens[: count - start])


def numpy_loop(how: str, folder: Path) -> Epoch:
    tokens = np.memmap(folder / "train.bin", np.uint16, "r").view(np.ndarray)
    runs, steps = sliding_window_view(tokens, LENGTH + 1)[::LENGTH], np.arange(LENGTH + 1)

    def load(rows: Any) -> Any:
        batch = runs[rows] if how == "rows" else tokens.take(LENGTH * rows[:, None] + steps)
        return batch[:, :-1].astype(np.int64), batch[:, 1:].astype(np.int64)

    return by_index.numpy_loop(lambda: (len(runs), load), BATCH, folder)


def from_tokens(folder: Path) -> Epoch:
    runs = fl.read_tokens(folder / "train.bin", dtype="uint16", length=LENGTH + 1, step=LENGTH)
    batches = runs.shuffle(seed=0).batch(BATCH).as_causal_lm(shift=True)
    return lambda: batches


def token_file(scale: float) -> Workload:
    count = int(100_000_000 * scale)
    contenders = [
        Contender("Feedline", from_tokens, False, 1.2, goal=2),
        Contender("Feedline, twins", from_tokens, False, None, {"FEEDLINE_NO_NATIVE": "1"}),
        Contender("NumPy loop, rows of a strided view", partial(numpy_loop, "rows")),
        Contender("NumPy loop, take of tokens", partial(numpy_loop, "tokens")),
    ]
    name = f"{count:,} tokens in a file, to inputs and targets of {BATCH} x {LENGTH:,}"
    return Workload(name, contenders, partial(write_tokens, count), seconds=4)


def texts(count: int) -> list[str]:
    """Passages of 20 to 300 words from Python's manual."""
    words, rng = " ".join(topics.values()).split(), np.random.default_rng(0)
    spans = zip(rng.integers(0, len(words) - 300, count), rng.integers(20, 300, count), strict=True)
    return [" ".join(words[start : start + size]) for start, size in spans]


def train_tokeniser(folder: Path) -> None:
    """Of GPT-2's kind, which ends each text with a token of its own."""
    from tokenizers import ByteLevelBPETokenizer, processors

    tokeniser = ByteLevelBPETokenizer()
    special = ["<pad>", "<end>"]
    tokeniser.train_from_iterator(
        topics.values(), 8000, show_progress=False, special_tokens=special
    )
    ending = processors.TemplateProcessing(single="$A <end>", special_tokens=[("<end>", END)])
    tokeniser.post_processor = ending
    tokeniser.save(str(folder / "tokeniser.json"))


def tokenising(folder: Path) -> Any:
    from transformers import PreTrainedTokenizerFast

    tokeniser = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokeniser.json"))
    return lambda texts: {"input_ids": tokeniser(texts, return_attention_mask=False)["input_ids"]}


def tokeniser_alone(count: int, folder: Path) -> Epoch:
    tokenise, rows = tokenising(folder), texts(count)
    return lambda: (tokenise(rows[i : i + TEXTS_AT_ONCE]) for i in range(0, count, TEXTS_AT_ONCE))


def with_datasets(count: int, folder: Path) -> Epoch:
    """As transformers' own example does it, in one pass and in memory, but it keeps every token."""
    import datasets

    datasets.disable_progress_bars()
    tokenise, table = tokenising(folder), datasets.Dataset.from_dict({"text": texts(count)})

    def packs(texts: list[str]) -> Any:
        tokens = np.fromiter(chain.from_iterable(tokenise(texts)["input_ids"]), np.int64)
        return {"input_ids": np.pad(tokens, (0, -len(tokens) % LENGTH)).reshape(-1, LENGTH)}

    def epoch() -> Any:
        options = {"input_columns": "text", "remove_columns": "text", "new_fingerprint": "packs"}
        packed = table.map(packs, batched=True, batch_size=TEXTS_AT_ONCE, **options)
        return packed.shuffle(seed=0).with_format("numpy").iter(PACKS)

    return epoch


def from_texts(count: int, folder: Path) -> Epoch:
    rows = fl.from_arrays(texts(count)).shuffle(seed=0)
    examples = rows.map(tokenising(folder), batch_size=TEXTS_AT_ONCE)
    batches = examples.pack(LENGTH).batch(PACKS).as_causal_lm()
    return lambda: batches


def texts_and_sum(batch: Any) -> list[float]:
    tokens = np.concatenate(list(batch["input_ids"]))
    return [int((tokens == END).sum()), float(tokens.sum())]


def packed_text(scale: float) -> Workload:
    count = int(6_000 * scale)
    contender = partial(Contender, imports=("transformers.tokenization_utils_tokenizers",))
    contenders = [
        contender("Feedline", partial(from_texts, count), False, Target(0.9, "Tokeniser")),
        contender("datasets", partial(with_datasets, count)),
        contender("Tokeniser alone", partial(tokeniser_alone, count), is_limit=True),
    ]
    name = f"{count:,} texts, tokenised and packed into {LENGTH:,}"
    return Workload(name, contenders, train_tokeniser, texts_and_sum, seconds=15)


WORKLOADS = [scalable(token_file), scalable(packed_text)]
