"""Draws the first rows of a dataset."""
