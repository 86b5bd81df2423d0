"""What the `feedline` command does."""
