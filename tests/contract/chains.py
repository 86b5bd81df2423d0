"""The Hypothesis strategy that chains the operators of every `steps_*.py` in this folder."""

import importlib
from operator import attrgetter
from pathlib import Path

from hypothesis import strategies as st

from tests.contract import model

for path in Path(__file__).parent.glob("steps_*.py"):
    importlib.import_module(f"tests.contract.{path.stem}")

# Sorted, so that a seed's chains do not depend on which test file imported its steps first.
SOURCES = sorted(model.SOURCES, key=attrgetter("__module__"))
OPERATORS = sorted(model.OPERATORS, key=attrgetter("__module__"))
_IN_MOST_PIPELINES = ("shuffle", "repeat", "batch", "a_filter")


@st.composite
def pipelines(draw, most_steps=5):
    pipeline = draw(st.sampled_from(SOURCES))(draw)
    steps = OPERATORS + 3 * [step for step in OPERATORS if step.__name__ in _IN_MOST_PIPELINES]
    for step in draw(st.lists(st.sampled_from(steps), min_size=1, max_size=most_steps)):
        longer = step(pipeline, draw)
        if longer is not None and max(len(longer.model(e)) for e in (0, 1)) <= model.LONGEST:
            pipeline = longer
    return pipeline
