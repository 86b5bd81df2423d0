"""Parquet, JSON Lines and tables in memory. These modules load pyarrow, so import them late."""
