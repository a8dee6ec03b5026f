"""Training: `setup` builds the parts, and `loop` runs them. The `scheduler` gives it batches."""
