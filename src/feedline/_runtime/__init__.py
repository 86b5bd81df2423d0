"""Runs plans: blocks in flight, threads, epochs and saved state."""
