"""What the chain of a `tf.data.Dataset` shows, and that checking leaves it as it was."""

import numpy as np
import pytest

from feedline._core.digest import digest
from tests.checks.asking import SORTED, X, Y, assert_clean, only, report

tf = pytest.importorskip("tensorflow")
pytestmark = pytest.mark.slow


def slices(x=X, y=Y):
    return tf.data.Dataset.from_tensor_slices((x, y))


def noisy(x, y):
    return x + tf.random.normal(tf.shape(x), stddev=0.1), y


@pytest.mark.parametrize("then", [lambda ds: ds, lambda ds: ds.cache()], ids=["live", "cached"])
def test_cuts_after_a_shuffle_leak_behind_any_step(then):
    mixed = slices().shuffle(600)
    train, held = then(mixed.skip(100)).shuffle(50).map(noisy), then(mixed.take(100))
    text = only("split-leak", "error", train.batch(50), held.batch(50), epochs=1, time_budget=0)
    assert "take(100) cuts after shuffle(600)" in text
    assert "reshuffle_each_iteration=False" in text


@pytest.mark.parametrize(
    "fixed",
    [
        lambda ds: ds.shuffle(600, reshuffle_each_iteration=False),
        lambda ds: ds.shuffle(600).cache(),
    ],
)
def test_cuts_of_one_fixed_order_are_sound(fixed):
    mixed = fixed(slices())
    assert_clean(mixed.skip(100).shuffle(500).map(noisy).batch(50), mixed.take(100).batch(50))


def test_other_ways_to_cut_a_shuffle_show_in_the_content():
    mixed = slices().shuffle(600).enumerate()
    train, held = (
        mixed.filter(keeps).map(lambda _, row: row).batch(50)
        for keeps in (lambda i, _: i % 4 > 0, lambda i, _: i % 4 == 0)
    )
    only("duplicate-rows", "error", train, held)


def test_cuts_after_a_repeat_leak():
    batches = slices().repeat(3).batch(20)
    assert "after repeat(3)" in only("split-leak", "error", batches.skip(18), batches.take(18))


def test_a_skip_that_would_take_hours_is_not_read():
    batches = slices().shuffle(600).repeat().batch(500)
    found = report(batches.skip(10**8).take(100), batches.take(10))
    assert [finding.code for finding in found.findings] == ["split-leak"]
    assert "The content of train: skip(100000000) would take too long." in found.not_checked


def test_sides_that_were_shuffled_apart():
    x, y = map(tf.data.Dataset.from_tensor_slices, (X, Y))
    only("misaligned-zip", "error", tf.data.Dataset.zip(x.shuffle(600), y.shuffle(600)).batch(50))
    assert_clean(tf.data.Dataset.zip(x.shuffle(600, seed=1), y.shuffle(600, seed=1)).batch(50))


def test_chains_that_only_look_wrong():
    mixup = tf.data.Dataset.zip(slices().shuffle(600), slices().shuffle(600))
    assert_clean(mixup.map(lambda one, other: (one[0] + other[0], one[1])).batch(50))
    assert_clean(slices().repeat(3).map(noisy).shuffle(600).batch(50))
    table = tf.data.Dataset.from_tensors(X).repeat()
    rows = tf.data.Dataset.zip(table, tf.data.Dataset.range(600)).map(tf.gather)
    assert_clean(rows.shuffle(600).batch(50), steps_per_epoch=12)


def test_random_steps_in_the_wrong_place():
    assert "map(noisy) at HERE" in only(
        "frozen-randomness", "warning", slices().map(noisy).cache().shuffle(600).batch(50)
    )
    train, held = slices().skip(100).shuffle(500), slices(X[:100] + 9e-3, Y[:100])
    only("random-evaluation", "warning", train.batch(50), held.map(noisy).batch(50))


def test_order_and_steps():
    text = only("weak-shuffle", "warning", slices(X, SORTED).shuffle(20).batch(30))
    assert "the buffer of shuffle(20) is too small" in text
    late, early = slices().repeat().shuffle(600).batch(30), slices().shuffle(600).repeat().batch(30)
    assert "37% of the 600 rows" in only("mixed-epochs", "warning", late, steps_per_epoch=20)
    assert_clean(early, steps_per_epoch=20)
    uncounted = slices().filter(lambda x, y: y >= 0).shuffle(600).repeat().batch(30)
    assert "steps_per_epoch=20." in only("steps-in-rows", "warning", uncounted, steps_per_epoch=600)


def opaque(dataset):
    """A step of another library, which cannot be built again."""
    from tensorflow.python.data.ops.dataset_ops import UnaryUnchangedStructureDataset

    class Plugin(UnaryUnchangedStructureDataset):
        def __init__(self, source):
            super().__init__(source, tf.data.experimental.to_variant(source))

    return Plugin(dataset)


CHAINS = {
    "opaque": lambda ds: opaque(ds.batch(32)),
    "ragged": lambda ds: (
        ds.map(lambda x, y: (x[: 2 + y], y)).ragged_batch(32).map(lambda x, y: (x.to_tensor(), y))
    ),
    "within a function": lambda ds: tf.data.Dataset.range(1).flat_map(lambda _: ds).batch(32),
    "sampled": lambda ds: tf.data.Dataset.sample_from_datasets(
        [ds, slices(X + 1)], seed=1, rerandomize_each_iteration=True
    ).batch(32),
    "batch": lambda ds: ds.batch(32, num_parallel_calls=2).prefetch(1),
    "cache": lambda ds: ds.cache().shuffle(600, seed=2).batch(32),
    "map": lambda ds: ds.map(lambda x, y: {"x": x, "y": y}).map(lambda row: row, 2).batch(32),
    "padded": lambda ds: ds.map(lambda x, y: (x[: 2 + y], y)).padded_batch(32),
    "interleave": lambda ds: ds.batch(8).interleave(lambda *rows: slices(*rows), 2, 1, 2).batch(9),
    "joined": lambda ds: (
        ds.batch(7).unbatch().ignore_errors().concatenate(slices(X + 1)).shard(2, 0).batch(32)
    ),
    "options": lambda ds: ds.with_options(tf.data.Options()).batch(32),
}


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_later_epochs_are_those_of_a_dataset_that_was_not_checked(chain):
    checked, untouched = (chain(slices().shuffle(600, seed=1)) for _ in range(2))
    assert_clean(checked)
    for _ in range(2):
        assert digest(*checked.as_numpy_iterator()) == digest(*untouched.as_numpy_iterator())


def test_no_cache_is_written_and_no_seed_moves(tmp_path):
    generator = tf.random.Generator.from_seed(0)
    cached = slices().cache(str(tmp_path / "rows")).shuffle(600)
    before = generator.state.numpy()
    assert_clean(cached.map(lambda x, y: (x + generator.normal([6]), y)).batch(50))
    assert not list(tmp_path.iterdir())
    np.testing.assert_equal(generator.state.numpy(), before)


def test_a_function_is_not_traced_again():
    values = [0.0]
    chain = slices().shuffle(600).map(lambda x, y: (x + values[0], y)).batch(50)
    values[0] = np.nan
    assert_clean(chain)


def test_a_chain_that_cannot_be_copied_is_not_read(tmp_path):
    shuffled = slices().shuffle(600)
    for cached in (opaque(shuffled).cache(str(tmp_path / "rows")), opaque(shuffled.cache())):
        assert any("would write its cache" in line for line in report(cached).not_checked)
    assert not list(tmp_path.iterdir())
