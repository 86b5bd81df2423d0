"""What `fl.check` needs of each framework: trying a model without changing it."""
