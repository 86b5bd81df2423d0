"""Pairs of steps that random chains seldom draw, and proof that their checks can fail."""

import numpy as np
import pytest

import feedline as fl
from feedline._core.blocks import joined
from feedline._ops import shuffle
from feedline._ops.combining import joining
from feedline._ops.shuffle import BufferStage
from feedline._ops.streams import SplittingStage
from tests.contract.checks import check_contract


def shuffle_after_concatenate():
    rows = check_contract(lambda: fl.range(4).concatenate(fl.range(4, 9)).shuffle(seed=0))
    assert rows == check_contract(lambda: fl.range(9).shuffle(seed=0))


def shuffle_in_two_epochs():
    first, second = (check_contract(lambda: fl.range(9).shuffle(seed=0), epoch=e) for e in (0, 1))
    assert first != second


def buffer_after_unbatch():
    def build():
        return fl.from_generator(lambda: np.arange(36).reshape(4, 9)).unbatch().shuffle(5, seed=0)

    assert sorted(check_contract(build)) == list(range(36))


FAULTS = {
    "parts stay apart": (
        shuffle_after_concatenate,
        (joining, "interleaved", lambda parts, _: joined(parts)),
    ),
    "epochs are alike": (
        shuffle_in_two_epochs,
        (shuffle, "combine_each", lambda key, _: np.array([key], np.uint64)),
    ),
    "unbatch forgets its row": (
        buffer_after_unbatch,
        (SplittingStage, "state", lambda self: (0, self.mark)),
    ),
    "the buffer forgets its row": (
        buffer_after_unbatch,
        (BufferStage, "state", lambda self: (self.oldest, self.oldest_mark, self.round, 0)),
    ),
}


@pytest.mark.parametrize(("check", "fault"), FAULTS.values(), ids=FAULTS)
def test_a_check_passes_until_its_step_is_broken(check, fault, monkeypatch):
    check()
    monkeypatch.setattr(*fault)
    with pytest.raises(AssertionError):
        check()
