"""Attention over prefix trees, in which each token attends only to its own prefix."""
