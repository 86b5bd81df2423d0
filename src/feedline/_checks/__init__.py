"""`fl.check`. A file holds a family of checks, and registry.py lists them all."""
