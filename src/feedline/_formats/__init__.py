"""One source or file format a file: its node and the function that opens it."""
