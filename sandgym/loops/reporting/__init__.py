"""What sees a run's episodes and metrics as they come: the display, trackers and monitors."""
