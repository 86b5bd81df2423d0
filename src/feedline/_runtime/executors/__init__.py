"""Runs users' functions on threads, in processes and on Ray."""
