"""Runs a user's function on threads or processes, and gives the results in order."""
