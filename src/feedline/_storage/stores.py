"""Forwards to where these names are now."""

from feedline._storage.ranges import heads_of, is_concurrent, remote_stamp

__all__ = ["heads_of", "is_concurrent", "remote_stamp"]
