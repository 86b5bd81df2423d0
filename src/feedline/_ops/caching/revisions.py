"""Numbers that go up when a built-in step gives other results for the same settings."""

REVISIONS: dict[str, int] = {}
"""By the name of a step, or of a class such as an image transform. Each starts at 1.

A cache on disk does not depend on Feedline's source or version. So a change to what a step gives
must raise its number here, or caches go on serving the old results.
"""


def revision_of(name: str) -> int:
    return REVISIONS.get(name, 1)
