"""Random chains of every operator keep the contract, and give what the list model gives."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.contract.chains import OPERATORS, pipelines
from tests.contract.checks import check_contract, values


def check(pipeline, epoch):
    elements = check_contract(pipeline.build, epoch=epoch)
    assert [values(element) for element in elements] == pipeline.model(epoch)


@settings(max_examples=150)
@given(pipelines(), st.integers(0, 2))
def test_short_chains(pipeline, epoch):
    check(pipeline, epoch)


@pytest.mark.slow
@settings(max_examples=1000)
@given(pipelines(most_steps=8), st.integers(0, 2))
def test_long_chains(pipeline, epoch):
    check(pipeline, epoch)


@pytest.mark.slow
@pytest.mark.parametrize("step", OPERATORS, ids=lambda step: step.__name__)
def test_each_operator_ends_chains(step):
    applied = []

    @settings(max_examples=60)
    @given(pipelines(most_steps=3), st.data())
    def run(pipeline, data):
        if (longer := step(pipeline, data.draw)) is not None:
            applied.append(longer)
            check(longer, 1)
        assume(longer is not None or len(applied) >= 5)  # Some operators follow few chains.

    run()
    assert len(applied) >= 3, "the operator hardly ever applies, so it is hardly tested"
