"""A gym for agentic reinforcement learning. The names in `__all__` are the public API; all else may change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wrapt import when_imported

# Each public name's module. It is imported on first use, so that importing the package costs nothing.
_MODULE_OF = {
    "BashAgent": "agents.bash",
    "ExternalAgent": "agents.external",
    "ToolsAgent": "agents.tools",
    "diagnose": "api",
    "load_tasks": "api",
    "run": "api",
    "run_async": "api",
    "train": "api",
    "train_async": "api",
    "Draw": "envs.datasets.family",
    "family": "envs.datasets.family",
    "Env": "envs.env",
    "CoPlayer": "envs.task",
    "Script": "envs.task",
    "Step": "envs.task",
    "Task": "envs.task",
    "Verifier": "envs.task",
    "ConfigError": "errors",
    "EpisodeAborted": "errors",
    "PolicyLimit": "errors",
    "ProviderError": "errors",
    "RunError": "errors",
    "SandboxError": "errors",
    "SandgymError": "errors",
    "StopTraining": "errors",
    "TrainingRun": "loops.training.user_callbacks",
    "Chat": "policy.chat",
    "Capabilities": "providers.base",
    "Stream": "providers.base",
    "Provider": "providers.base",
    "Result": "providers.base",
    "Sandbox": "providers.base",
    "SandboxSpec": "providers.base",
    "Shell": "providers.base",
    "Quota": "providers.quota",
    "supervised": "providers.shell.supervised",
    "Episode": "records",
    "Message": "records",
    "Turn": "records",
    "Group": "records",
    "RunFolder": "runs.folder",
    "Algorithm": "trainer.algorithms.base",
    "LossInputs": "trainer.algorithms.base",
    "LossOutputs": "trainer.algorithms.base",
    "TokenData": "trainer.algorithms.base",
    "TrainingSequence": "trainer.algorithms.base",
    "GRPO": "trainer.algorithms.grpo",
}

__all__ = sorted(_MODULE_OF)

if TYPE_CHECKING:  # editors and type checkers cannot follow `__getattr__`
    from sandgym.agents.bash import BashAgent as BashAgent
    from sandgym.agents.external import ExternalAgent as ExternalAgent
    from sandgym.agents.tools import ToolsAgent as ToolsAgent
    from sandgym.api import diagnose as diagnose
    from sandgym.api import load_tasks as load_tasks
    from sandgym.api import run as run
    from sandgym.api import run_async as run_async
    from sandgym.api import train as train
    from sandgym.api import train_async as train_async
    from sandgym.envs.datasets.family import Draw as Draw
    from sandgym.envs.datasets.family import family as family
    from sandgym.envs.env import Env as Env
    from sandgym.envs.task import CoPlayer as CoPlayer
    from sandgym.envs.task import Script as Script
    from sandgym.envs.task import Step as Step
    from sandgym.envs.task import Task as Task
    from sandgym.envs.task import Verifier as Verifier
    from sandgym.errors import ConfigError as ConfigError
    from sandgym.errors import EpisodeAborted as EpisodeAborted
    from sandgym.errors import PolicyLimit as PolicyLimit
    from sandgym.errors import ProviderError as ProviderError
    from sandgym.errors import RunError as RunError
    from sandgym.errors import SandboxError as SandboxError
    from sandgym.errors import SandgymError as SandgymError
    from sandgym.errors import StopTraining as StopTraining
    from sandgym.loops.training.user_callbacks import TrainingRun as TrainingRun
    from sandgym.policy.chat import Chat as Chat
    from sandgym.providers.base import Capabilities as Capabilities
    from sandgym.providers.base import Provider as Provider
    from sandgym.providers.base import Result as Result
    from sandgym.providers.base import Sandbox as Sandbox
    from sandgym.providers.base import SandboxSpec as SandboxSpec
    from sandgym.providers.base import Shell as Shell
    from sandgym.providers.base import Stream as Stream
    from sandgym.providers.quota import Quota as Quota
    from sandgym.providers.shell.supervised import supervised as supervised
    from sandgym.records import Episode as Episode
    from sandgym.records import Group as Group
    from sandgym.records import Message as Message
    from sandgym.records import Turn as Turn
    from sandgym.runs.folder import RunFolder as RunFolder
    from sandgym.trainer.algorithms.base import Algorithm as Algorithm
    from sandgym.trainer.algorithms.base import LossInputs as LossInputs
    from sandgym.trainer.algorithms.base import LossOutputs as LossOutputs
    from sandgym.trainer.algorithms.base import TokenData as TokenData
    from sandgym.trainer.algorithms.base import TrainingSequence as TrainingSequence
    from sandgym.trainer.algorithms.grpo import GRPO as GRPO


# Importing Gymnasium here would slow every command, and `gymnasium.make` does not import a package twice.
@when_imported("gymnasium")
def _register(gymnasium: Any) -> None:
    gymnasium.register("Task-v0", "sandgym.integrations.gymnasium.env:TaskEnv")


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'sandgym' has no attribute '{name}'")
    return getattr(import_module(f"sandgym.{_MODULE_OF[name]}"), name)
