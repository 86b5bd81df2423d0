"""tf.data's settings."""

from typing import Any

from feedline._runtime.limits import usable_cores

CORES = usable_cores()


def tuned(batches: Any) -> Any:
    """Prefetched, with the autotuner off: give `map` a count of `CORES`.

    On batches that cost this little, AUTOTUNE is slower, and its rate swings between epochs.
    """
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    options.threading.max_intra_op_parallelism = 1
    return batches.prefetch(16).with_options(options)


def gathered(arrays: tuple[Any, ...], size: int, epochs: int = 1) -> Any:
    """One shuffle of the row numbers, and one gather for a hundred batches."""
    import tensorflow as tf

    tensors, count = [tf.constant(array) for array in arrays], len(arrays[0])
    order = tf.data.Dataset.range(1).map(lambda _: tf.random.shuffle(tf.range(count)))
    blocks = order.rebatch(100 * size).map(lambda rows: tuple(tf.gather(t, rows) for t in tensors))
    return tuned(blocks.rebatch(size).repeat(epochs))
