"""Going on from a state that was saved with another batch size, or other weights."""
