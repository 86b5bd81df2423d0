"""Batches that a user's code makes, whose rows need not lie on the first axis."""

import numpy as np
import pytest

import feedline as fl
from tests.checks.asking import assert_clean, only

torch = pytest.importorskip("torch")
nn, DataLoader = torch.nn, torch.utils.data.DataLoader

SIZE = 16
LENGTHS = {
    "varying": lambda rng: rng.integers(6, 60),
    "fixed": lambda rng: 10,
    "as many as rows": lambda rng: SIZE,
    "at most as many": lambda rng: rng.integers(9, SIZE + 1),
}


class Reader(nn.Module):
    def __init__(self, tags, batch_first=False):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 4), nn.Linear(4, 3)
        self.rnn, self.tags = nn.GRU(4, 4, batch_first=batch_first), tags

    def forward(self, ids):
        steps, last = self.rnn(self.table(ids))
        return self.head(steps).transpose(1, 2) if self.tags else self.head(last[0])


def sentences(lengths, tags):
    """Train and validation. Each sentence has the same first and last token."""
    rng = np.random.default_rng(0)
    texts = [np.array([1, *rng.integers(3, 50, LENGTHS[lengths](rng) - 2), 2]) for _ in range(300)]
    rows = [(text, rng.integers(0, 3, text.shape if tags else None)) for text in texts]
    return rows[:200], rows[200:]


def padded(rows, batch_first=False):
    def field(values):
        tensors = [torch.as_tensor(value) for value in values]
        if not tensors[0].ndim:
            return torch.stack(tensors)
        return nn.utils.rnn.pad_sequence(tensors, batch_first)

    return tuple(map(field, zip(*rows, strict=True)))


def groups(rows):
    return [rows[start : start + SIZE] for start in range(0, len(rows), SIZE)]


TIME_FIRST = {
    "loader": lambda rows: DataLoader(rows, SIZE, collate_fn=padded),
    "batch sampler": lambda rows: DataLoader(
        rows,
        batch_sampler=groups(range(len(rows))),
        collate_fn=padded,
    ),
    "collate": lambda rows: fl.from_sequence(rows).batch(SIZE, collate=padded),
    "map": lambda rows: fl.from_sequence(rows).padded_batch(SIZE).map(lambda x, y: (x.T, y.T)),
    "generator": lambda rows: lambda: (padded(group) for group in groups(rows)),
}


@pytest.mark.parametrize("tags", [False, True])
@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("maker", TIME_FIRST)
def test_time_first_is_no_mistake(maker, lengths, tags):
    parts = map(TIME_FIRST[maker], sentences(lengths, tags))
    found = assert_clean(*parts, model=Reader(tags), loss=nn.CrossEntropyLoss())
    assert "The model takes a batch of train." in found.sampled


def test_parts_may_differ_in_batch_size_and_the_report_says_what_it_left():
    parts = [
        DataLoader(rows, size, collate_fn=padded, drop_last=True)
        for rows, size in zip(sentences("fixed", True), (16, 32), strict=True)
    ]
    assert any(line.startswith("Single rows of train") for line in assert_clean(*parts).not_checked)


@pytest.mark.parametrize("lengths", ["varying", "fixed"])
@pytest.mark.parametrize("loader", [DataLoader, None])
def test_rows_first_into_a_layer_that_takes_time_first_is_found(loader, lengths):
    def collate(rows):
        return padded(rows, batch_first=True)

    rows = sentences(lengths, True)[0]
    if loader:
        train = loader(rows, SIZE, collate_fn=collate)
    else:
        train = fl.from_sequence(rows).batch(SIZE, collate=collate)
    only("swapped-axes", "warning", train, model=Reader(True), loss=nn.CrossEntropyLoss())
    assert_clean(train, model=Reader(True, batch_first=True), loss=nn.CrossEntropyLoss())


def test_boxes_of_a_whole_batch_may_be_as_many_as_its_images():
    rng = np.random.default_rng(0)
    counts = [[1] * 4, [0, 3, 1, 2], [2] * 4, [1, 0, 1, 1], [2, 0, 1, 1], [5] * 4]
    rows = [(rng.normal(size=(3, 8, 8)), rng.random((n, 5))) for batch in counts for n in batch]

    def collate(rows):
        images, boxes = zip(*rows, strict=True)
        return np.stack(images), np.concatenate(boxes)

    assert_clean(DataLoader(rows, 4, collate_fn=collate))


@pytest.mark.parametrize("bad", [1, 7])
def test_one_batch_that_lacks_a_label_is_still_an_error(bad):
    x, y = np.random.default_rng(0).normal(size=(80, 6)), np.arange(80) % 3
    numbered = fl.from_arrays(x, y, np.arange(80)).batch(10)
    short = numbered.map(lambda x, y, number: (x, y[:-1] if number[0] == 10 * bad else y))
    assert "(9,)" in only("unreadable-data", "error", short)
