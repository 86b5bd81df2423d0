"""`feedline check`: runs a script up to its first training step, and checks what it finds there."""
