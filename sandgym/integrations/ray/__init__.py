"""Ray as the cluster of sandgym's own loops: rollout workers, and the learner's ranks."""
