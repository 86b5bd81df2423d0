"""`windows`, and what it must know of a series."""
