"""Moved to `probe`."""

from feedline._adapters.probes.probe import BeyondEmbedding, Call, Calls, Role

__all__ = ["BeyondEmbedding", "Call", "Calls", "Role"]
