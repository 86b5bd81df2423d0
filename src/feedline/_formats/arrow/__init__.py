"""From Arrow's arrays to our columns. The modules here load pyarrow, so import them late."""
