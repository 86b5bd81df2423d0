"""Shows a pipeline to its user: `explain`, `profile`, `preview`, `head` and `describe`."""
