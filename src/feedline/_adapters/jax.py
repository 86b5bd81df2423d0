"""`to_jax`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

from feedline._adapters.conversion import (
    by_element,
    convert_fields,
    dense_numbers,
    in_32_bits,
    no_such_dtype,
)
from feedline._adapters.entry import Loader, next_epoch, one_ahead
from feedline._adapters.ranks import is_shared_out
from feedline._core.structure import Array
from feedline._core.values import UnfitValue
from feedline._cursor import Positioned
from feedline.errors import PlanError


def for_jax(value: Any, x64: bool | None = None) -> Array:
    """`x64` is by default this thread's setting."""
    array = dense_numbers(value)
    if array.dtype.char in "gG":
        raise no_such_dtype("JAX", array.dtype)
    return array if (jax.config.jax_enable_x64 if x64 is None else x64) else in_32_bits(array)


class JaxLoader(Loader):
    """What `to_jax` returns: it puts each batch on a device or a sharding, one step ahead."""

    def __init__(self, dataset: Positioned, device: Any, step: str) -> None:
        super().__init__(dataset, step)
        if device is not None and not isinstance(device, (jax.Device, jax.sharding.Sharding)):
            raise PlanError(
                f"{step} needs a device or a sharding, not {device!r}.\n"
                "  For example jax.devices()[0]."
            )
        self._device, self._plan = device, dataset._plan
        is_global = isinstance(device, jax.sharding.Sharding) and not device.is_fully_addressable
        if is_global and not is_shared_out(self._plan):
            raise PlanError(
                f"{step} joins the batches of {jax.process_count()} processes into a global array, "
                "but each process would bring the same rows.\n"
                "  End the pipeline with batch(global_size).distribute()."
            )

    def __iter__(self) -> Iterator[Any]:
        jax.devices()  # On a TPU pod, only this shows that there are other processes.
        finish = by_element(partial(convert_fields, self._put, self._step))
        return one_ahead(self._cursor, next_epoch(self._cursor, finish))

    def _put(self, value: Any) -> Any:
        array, device = for_jax(value), self._device
        if not isinstance(device, jax.sharding.Sharding):
            return jax.device_put(array, device)
        if isinstance(device, jax.sharding.NamedSharding) and len(device.spec) > array.ndim:
            # A field has only some of the axes. One number, such as mixup's weight, goes to all.
            axes = jax.sharding.PartitionSpec(*tuple(device.spec)[: array.ndim])
            device = jax.sharding.NamedSharding(device.mesh, axes, memory_kind=device.memory_kind)
        try:
            if device.is_fully_addressable:
                return jax.device_put(array, device)
            return jax.make_array_from_process_local_data(device, array, self._global_shape(array))
        except ValueError as error:
            raise UnfitValue(
                f"its shape {array.shape} does not divide over the sharding, which must split the "
                f"first axis; choose a batch size that does, with drop_remainder=True ({error})"
            ) from None

    def _global_shape(self, part: Array) -> tuple[int, ...] | None:
        """Told this, JAX refuses a sharding that takes the ranks' parts for copies of one."""
        world = self._plan.world
        if world is None or not part.ndim:
            return None
        return (len(part) * world.size, *part.shape[1:])
