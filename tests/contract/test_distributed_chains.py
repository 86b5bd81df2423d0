"""`distribute` after random chains, at every small world size, against the list model."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import feedline as fl
from tests.contract import steps_core, steps_parallel
from tests.contract.chains import pipelines
from tests.contract.checks import check_contract, through_json, values
from tests.contract.model import Of, map_forms, shapes, stacked, unstacked

WORLD_SIZES = range(1, 6)


def reversed_rows(p, draw):
    """A step on whole batches: a rank that ran it on its own rows would get other ones."""

    def flip(batch):
        if isinstance(batch, dict):
            return {key: flip(value) for key, value in batch.items()}
        return tuple(map(flip, batch)) if isinstance(batch, tuple) else batch[::-1]

    is_tuple = isinstance(p.form, Of) and isinstance(p.form.fields, tuple)
    return p.then(
        "map(reversed)",
        lambda ds: ds.map(lambda *x: flip(x if is_tuple else x[0])),
        lambda batches, _: [stacked(unstacked(batch)[::-1]) for batch in batches],
        passes=p.passes,
    )


AFTER_BATCH = [
    *(
        getattr(steps_core, name)
        for name in ("repeat", "take", "skip", "shuffle", "select", "subset")
    ),
    steps_core.a_filter,
    steps_parallel.prefetch,
    reversed_rows,
]


@st.composite
def batched(draw):
    p = draw(pipelines(most_steps=3))
    assume(len(p.model(0)) > 2 and not any(None in shape for shape in shapes(p.form)))
    assume("shard" not in p.text)
    assume("shuffle_chunks" not in p.text)  # Its parts go by slot: see tests/ops/chunking.
    size, drop = draw(st.sampled_from([2, 3, 4, 5, 6, 7, 12])), draw(st.booleans())

    def model(rows, _):
        cuts = [rows[i : i + size] for i in range(0, len(rows), size)]
        return [stacked(cut) for cut in cuts if len(cut) == size or not drop]

    form = map_forms(lambda shape: (None, *shape), p.form)
    p = p.then(f"batch({size}, {drop})", lambda ds: ds.batch(size, drop), model, form=form)
    for step in draw(st.lists(st.sampled_from(AFTER_BATCH), max_size=2)):
        p = step(p, draw) or p
    assume(p.model(0) and p.model(1))
    return p, size


def part_of(batch, rank, ranks, remainder):
    """None where the batch cannot be shared."""
    rows = unstacked(batch)
    real = [True] * len(rows)
    while remainder == "pad" and len(rows) % ranks:
        rows, real = [*rows, rows[-1]], [*real, False]
    each = len(rows) // ranks
    if each == 0 or (remainder == "error" and len(rows) % ranks):
        return None
    own = slice(rank * each, (rank + 1) * each)
    return (stacked(rows[own]), real[own]) if remainder == "pad" else stacked(rows[own])


def parts_of(batches, *share):
    return [part for batch in batches if (part := part_of(batch, *share)) is not None]


def distributed(pipeline, rank, ranks, remainder):
    return pipeline.build().distribute(rank=rank, world_size=ranks, remainder=remainder)


def first_epoch(pipeline, *share):
    """The parts that come, and whether an error ends them."""
    parts = []
    try:
        for part in distributed(pipeline, *share):
            parts.append(values(part))
    except (fl.PlanError, fl.DataError) as error:
        if "distribute" not in str(error):
            raise
        return parts, True
    return parts, False


def working_sizes(pipeline, size, remainder):
    """Checks every rank of every world, and returns the sizes at which the pipeline runs."""
    batches, working = pipeline.model(0), []
    for ranks in WORLD_SIZES:
        results = [first_epoch(pipeline, rank, ranks, remainder) for rank in range(ranks)]
        ((_, failed),) = {(len(parts), failed) for parts, failed in results}
        for rank, (parts, _) in enumerate(results):
            expected = parts_of(batches, rank, ranks, remainder)
            assert parts == (expected[: len(parts)] if failed else expected)
        is_unfit = len(parts_of(batches, 0, ranks, remainder)) < len(batches)
        if remainder == "error":
            assert failed or not is_unfit
        # A batch that a later step may pass over is refused too, since another epoch may reach it.
        has_unfit_size = size < ranks or (remainder == "error" and size % ranks)
        is_reordered = any(
            name in pipeline.text.rpartition(".batch")[2]
            for name in ["repeat", "shuffle", "filter", "subset"]
        )
        assert not failed or is_unfit or has_unfit_size or is_reordered
        working += [] if failed else [ranks]
    return working


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:distribute.* skipped")
@pytest.mark.parametrize("remainder", ["error", "drop", "pad"])
@settings(max_examples=70)
@given(batched(), st.data())
def test_parts_join_to_the_batch_and_states_move_between_worlds(remainder, drawn, data):
    pipeline, size = drawn
    working = working_sizes(pipeline, size, remainder)
    assert 1 in working
    before, after = (data.draw(st.sampled_from(working[::-1])) for _ in range(2))
    saver = (data.draw(st.integers(0, before - 1)), before, remainder)
    loader = (data.draw(st.integers(0, after - 1)), after, remainder)

    batches, saving = pipeline.model(0), distributed(pipeline, *saver)
    given_at = [i for i, batch in enumerate(batches) if part_of(batch, *saver) is not None]
    for position, _ in zip(given_at, saving, strict=True):
        resumed = distributed(pipeline, *loader)
        resumed.load_state_dict(through_json(saving.state_dict()))
        assert list(map(values, resumed)) == parts_of(batches[position + 1 :], *loader)

    if all(part_of(batch, *saver) for batch in pipeline.model(1)) or remainder == "pad":
        exact = "reversed" not in pipeline.text
        check_contract(lambda: distributed(pipeline, *saver), epoch=0, exact_spec=exact)
