"""`to_jax`."""

from collections.abc import Iterator
from typing import Any

import jax

from feedline._adapters.converted import by_element, convert_fields, next_epoch
from feedline._adapters.loader import Loader, one_ahead
from feedline._adapters.numbers import dense_numbers, in_32_bits
from feedline._core.structure import Array
from feedline._core.values import UnfitValue
from feedline._cursor import Positioned
from feedline.errors import PlanError


def for_jax(value: Any) -> Array:
    array = dense_numbers(value)
    return array if jax.config.jax_enable_x64 else in_32_bits(array)


class JaxLoader(Loader):
    def __init__(self, dataset: Positioned, device: Any, step: str) -> None:
        super().__init__(dataset, step)
        if device is not None and not isinstance(device, (jax.Device, jax.sharding.Sharding)):
            raise PlanError(
                f"{step} needs a device or a sharding, not {device!r}.\n"
                "  For example jax.devices()[0]."
            )
        self._device = device

    def __iter__(self) -> Iterator[Any]:
        finish = by_element(lambda element: convert_fields(self._put, self._step, element))
        return one_ahead(self._cursor, next_epoch(self._cursor, finish))

    def _put(self, value: Any) -> Any:
        array, device = for_jax(value), self._device
        if not isinstance(device, jax.sharding.Sharding):
            return jax.device_put(array, device)
        try:
            if device.is_fully_addressable:
                return jax.device_put(array, device)
            return jax.make_array_from_process_local_data(device, array)
        except ValueError as error:
            raise UnfitValue(
                f"its shape {array.shape} does not divide over the sharding; choose a batch size "
                f"that does, with drop_remainder=True ({error})"
            ) from None
