"""The weights that are trained: the model, its adapters, their float32 masters, and their files."""
