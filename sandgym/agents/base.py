"""What an agent must offer."""

from typing import Protocol

from sandgym.envs.env import Env
from sandgym.policy.chat import Chat


class Agent(Protocol):
    """One instance serves all of a run's episodes at once. Set `uses_model = False` on one that never calls `chat`."""

    async def run(self, env: Env, chat: Chat) -> None:
        """Work on `env.instruction`. Returning submits the work, and so does a PolicyLimit."""


def uses_model(agent: Agent) -> bool:
    return getattr(agent, "uses_model", True)
