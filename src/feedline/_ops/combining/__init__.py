"""Steps that make one dataset of several."""
