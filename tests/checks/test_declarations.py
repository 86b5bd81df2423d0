"""What a check declares is all that the loop needs to know of it."""

import numpy as np
import pytest

import feedline as fl
from feedline._checks import registry, values
from feedline._checks.context import declare, each_part
from feedline._checks.scan import Accumulator, input_fields
from tests.checks.asking import X, Y, only, report, rows


class Markers(Accumulator):
    def __init__(self):
        self.where = None

    def add(self, rows):
        for _, column in input_fields(rows.columns):
            if self.where is None and len(marked := np.argwhere(column == 1.25)):
                self.where = rows.locate(int(marked[0, 0]))


def register(monkeypatch, **declared):
    """A new check, and the list of the parts that it has been given."""
    seen = []

    @declare(each_part, finds=["marker"], reads=[Markers], **declared)
    def check_markers(context, part):
        seen.append(part.name)
        if where := part.scan[Markers].where:
            context.report.add("marker", False, f"1.25 is in {where}.", "Use NaN.")

    monkeypatch.setattr(registry, "AFTER_READING", (*registry.AFTER_READING, check_markers))
    monkeypatch.setattr(registry, "CODES", (*registry.CODES, "marker"))
    return seen


def marked():
    x = X[:300].copy()
    x[7, 2] = 1.25
    return rows(x, Y[:300]), rows(X[300:], Y[300:])


def test_a_new_check_gets_the_rows_that_it_asks_for(monkeypatch):
    seen = register(monkeypatch)
    assert only("marker", "warning", *marked()).startswith("1.25 is in row 7 of from_arrays")
    assert seen == ["train", "validation"]


def test_a_check_that_reads_rows_is_not_given_a_part_without_any(monkeypatch):
    seen = register(monkeypatch)
    report(*marked(), time_budget=0)
    assert seen == []


@pytest.mark.parametrize(
    ("declared", "parts"),
    [
        ({"silenced_by": ["non-finite"]}, []),
        ({"silenced_by": [values.check_finite]}, ["validation"]),
        ({"silenced_by": ["split-leak"]}, ["train", "validation"]),
        ({"silences_later_parts": ["marker"]}, ["train"]),
    ],
)
def test_what_silences_a_check(monkeypatch, declared, parts):
    seen = register(monkeypatch, if_silenced="Markers.", **declared)
    x = X[:300].copy()
    x[7, :2] = np.nan, 1.25
    found = report(rows(x, Y[:300]), rows(X[300:], Y[300:]), ignore=["non-finite"])
    assert seen == parts
    assert ("Markers." in found.not_checked) == (len(parts) < 2)


@pytest.mark.parametrize("one", registry.AFTER_READING, ids=lambda one: one.run.__name__)
def test_no_check_leans_on_what_another_reads(monkeypatch, one):
    monkeypatch.setattr(registry, "AFTER_READING", (one,))
    parts = fl.from_arrays(X, Y + 1).split(validation=0.2)
    found = report(parts, model=lambda x: np.asarray(x)[:, :3], epochs=2, steps_per_epoch=5)
    assert {finding.code for finding in found.findings} <= set(one.finds)


def test_each_code_is_declared_and_each_cause_runs_first():
    checks = (*registry.BEFORE_READING, *registry.AFTER_READING)
    assert {code for one in checks for code in one.finds} == {*registry.CODES} - {"unreadable-data"}
    assert not any(one.reads or one.needs_rows for one in registry.BEFORE_READING)
    for at, one in enumerate(checks):
        causes = {*one.silenced_by, *one.silences_later_parts}
        assert causes <= {*checks[:at], *registry.CODES}
