"""A learner that FSDP2 shards over several ranks. `learner.py` is the training loop's side, and the rest a rank's."""
