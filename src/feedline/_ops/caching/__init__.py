"""`cache` and `materialize`."""
