"""The contracts that operators, formats, the planner and the runtime share."""
