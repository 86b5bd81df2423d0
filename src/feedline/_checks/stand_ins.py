"""Moved to foreign.py and context.py."""

from feedline._checks.context import is_users_file as is_users_file
from feedline._checks.foreign import named_arrays as named_arrays
from feedline._checks.foreign import with_tuples as with_tuples
