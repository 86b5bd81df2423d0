"""From a table's raw columns to numbers that a model can train on."""
