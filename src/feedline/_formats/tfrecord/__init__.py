"""TFRecord files of `Example`, `SequenceExample` or raw payloads."""
