"""Moved to `trial`."""

from feedline._adapters.probes.trial import PAD_INSTEAD, attends_across, small_packs

__all__ = ["PAD_INSTEAD", "attends_across", "small_packs"]
