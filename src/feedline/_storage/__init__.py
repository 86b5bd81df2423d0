"""Files, compression, the cache folder and stored columns: what every reader stands on."""
