"""`fl.check`. A file holds a family of checks, and check.py lists them all."""
