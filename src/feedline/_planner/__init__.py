"""Turns the plan as written into the plan that runs, and describes it."""
