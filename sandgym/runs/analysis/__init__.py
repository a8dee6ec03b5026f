"""Finding out what happened in a run: its index, its diagnosis, and how it compares with another."""
