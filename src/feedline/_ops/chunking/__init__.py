"""`shuffle_chunks`: the chunks of a plan, their order, and the buffer that holds them."""
