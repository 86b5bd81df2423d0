"""`on_ray`."""
