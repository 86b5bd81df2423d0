"""One operator or family a file: its function, its frozen node and its stage."""
