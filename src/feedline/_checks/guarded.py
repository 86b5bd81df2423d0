"""Moved to reading.py."""

from feedline._checks.reading import Clock as Clock
