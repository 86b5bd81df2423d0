"""Moved to `clash`."""

from feedline._adapters.probes.clash import maker_of

__all__ = ["maker_of"]
