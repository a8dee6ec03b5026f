"""A run's output: its folder and checkpoints, and the metrics, analysis, exports and viewer that read them."""
