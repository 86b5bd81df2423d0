"""How `read_jsonl` reads. These modules load pyarrow, so import them late."""
