"""Forwards to where these names are now."""

from feedline._formats.array_files import read_idx

__all__ = ["read_idx"]
