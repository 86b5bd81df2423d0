"""Leaf functions on buffers: each has a native form and a twin with identical results."""
