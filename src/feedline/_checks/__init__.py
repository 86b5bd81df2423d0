"""`fl.check`: one finding or family of findings a file, and the report."""
