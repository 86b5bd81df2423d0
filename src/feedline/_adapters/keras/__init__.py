"""`to_keras`."""
