"""Forwards to where these names are now."""

from feedline._storage.random_access import (
    Read,
    read_all,
    read_local,
    remote_content,
    remote_contents,
)

__all__ = ["Read", "read_all", "read_local", "remote_content", "remote_contents"]
