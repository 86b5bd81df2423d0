"""How `read_parquet` reads. These modules load pyarrow, so import them late."""
