"""The `tf.data.Dataset` that `to_keras` returns on the TensorFlow backend."""

from collections.abc import Generator
from contextlib import closing
from functools import cache, partial
from typing import Any

import numpy as np
import tensorflow as tf

from feedline._adapters.keras.callback import DataCheckpoint
from feedline._adapters.keras.feed import Feed
from feedline._adapters.tensorflow import Signature, as_tf
from feedline._core.length import Length


@cache
def _with_own_iterator(base: type) -> type:
    return type(base.__name__, (base,), {"__iter__": lambda self: iter(self._feedline_iterated())})


def keras_dataset(feed: Feed, signature: Signature, length: Length) -> Any:
    """TensorFlow fetches ahead, so each batch leaves its number in a table as it is handed over.

    That shows what training has had only if Keras iterates this very dataset. Under `class_weight`
    or a strategy, it iterates one that it has made from it, and that fetches further ahead.
    """
    # A table, since a strategy's scope would mirror a variable.
    latest, key = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0), np.int64(0)

    def numbered() -> Generator[Any, None, None]:
        with closing(feed.new_pass(handed_over=lambda: int(latest.lookup(key)))) as batches:
            for flat in batches:
                yield [*flat, np.int64(feed.fetched)]

    build = partial(as_tf, signature=signature, length=length, ahead=True)
    dataset = build(feed.new_pass)
    training = build(numbered, on_number=partial(latest.insert, key))
    evaluation = None if feed.counted is None else build(feed.counted_pass)

    dataset.__class__ = _with_own_iterator(dataset.__class__)
    dataset._feedline_iterated = lambda: evaluation if feed.replays_count() else training
    dataset.callback = partial(DataCheckpoint, feed)
    return dataset
