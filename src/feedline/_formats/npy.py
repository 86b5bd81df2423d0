"""Forwards to where these names are now."""

from feedline._formats.array_files import arrays_in_archive, equally_long, read_numpy

__all__ = ["arrays_in_archive", "equally_long", "read_numpy"]
