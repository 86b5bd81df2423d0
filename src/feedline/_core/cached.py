"""`cached_property` without a lock."""

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """Python 3.11 computes the value under one lock for all instances of the class.

        That deadlocks where the value waits for a thread which needs it of another instance. Here
        two threads may both compute it, and both get the result that was stored first.
        """

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            known = vars(instance)
            if self.attrname in known:
                return known[self.attrname]
            return known.setdefault(self.attrname, self.func(instance))


__all__ = ["cached_property"]
