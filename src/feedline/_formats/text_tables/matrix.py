# MOVED
from feedline._formats.text_tables.csv import read_matrix  # noqa: F401
