"""sandgym's sandboxes as Harbor environments, for Harbor's own trials and agents.

harbor run --path TASK --agent oracle --env sandgym.harbor:LocalEnvironment
"""

from sandgym.harbor.environments import BoatEnvironment, LocalEnvironment

__all__ = ["BoatEnvironment", "LocalEnvironment"]
