"""`split` and `kfold`. Which row goes to which part is a stored format: see docs/formats.md."""
