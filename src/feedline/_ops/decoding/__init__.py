"""Steps that load a file for each row, and decode arrays, audio and video."""
