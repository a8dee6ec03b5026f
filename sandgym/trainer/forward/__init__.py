"""From rows to log-probs: packing, and the passes through the model."""
