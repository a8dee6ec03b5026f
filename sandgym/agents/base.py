"""The interface that an agent implements."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol, runtime_checkable

from sandgym.envs.env import Env
from sandgym.policy.chat import Chat


class Agent(Protocol):
    """Works on a task in an environment.

    One instance serves all of a run's episodes at once. Set `uses_model = False` on one that never calls `chat`.
    """

    async def run(self, env: Env, chat: Chat) -> None:
        """Work on `env.instruction`. Returning submits the work, and so does raising PolicyLimit."""


@runtime_checkable
class HasProgram(Protocol):
    """An agent whose program must be in each sandbox."""

    async def install_program(self) -> Mapping[str, Path]:
        """Install the program on the host, and return the mounts that sandboxes need."""


def uses_model(agent: Agent) -> bool:
    """Return whether the agent needs a model, which it does unless it says otherwise."""
    return getattr(agent, "uses_model", True)
