"""Sandboxes on this machine, with bubblewrap and no daemon."""
