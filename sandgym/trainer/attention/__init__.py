"""The learner's attention over packed rows. `pack.py` chooses the kernel, and the model calls only that."""
