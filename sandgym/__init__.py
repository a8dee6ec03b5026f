"""A gym for agentic reinforcement learning. The names in `__all__` are the public API; all else may change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wrapt import when_imported

if TYPE_CHECKING:
    from sandgym.envs.env import Env
    from sandgym.envs.family import Draw, family
    from sandgym.envs.task import CoPlayer, Script, Step, Task, Verifier
    from sandgym.errors import (
        ConfigError,
        EpisodeAborted,
        PolicyLimit,
        ProviderError,
        RunError,
        SandboxError,
        SandgymError,
    )
    from sandgym.loops.api import run, run_async, train
    from sandgym.policy.chat import Chat
    from sandgym.providers.base import Capabilities, Provider, Result, Sandbox, SandboxSpec, Shell
    from sandgym.providers.quota import Quota
    from sandgym.providers.supervised import supervised
    from sandgym.records import Episode, Message, Turn
    from sandgym.runs.folder import RunFolder

__all__ = [
    "Capabilities", "Chat", "CoPlayer", "ConfigError", "Draw", "Env", "Episode", "EpisodeAborted", "Message",
    "PolicyLimit", "Provider", "ProviderError", "Quota", "Result", "RunError", "RunFolder", "Sandbox",
    "SandboxError", "SandboxSpec", "SandgymError", "Script", "Shell", "Step", "Task", "Turn", "Verifier",
    "family", "run", "run_async", "supervised", "train",
]  # fmt: skip

# Searched in order, lightest first, so that importing the package costs nothing.
_HOMES = (
    "errors", "records", "providers.base", "providers.quota", "envs.task", "envs.family", "envs.env", "policy.chat",
    "providers.supervised", "runs.folder", "loops.api",
)  # fmt: skip


# Importing Gymnasium here would slow every command, and `gymnasium.make` does not import a package twice.
@when_imported("gymnasium")
def _register(gymnasium: Any) -> None:
    gymnasium.register("Task-v0", "sandgym.loops.gym:TaskEnv")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            if hasattr(module := import_module(f"sandgym.{home}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'sandgym' has no attribute '{name}'")
