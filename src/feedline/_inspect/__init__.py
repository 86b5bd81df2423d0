"""Shows a pipeline to its user: `explain`, `profile` and `preview`."""
