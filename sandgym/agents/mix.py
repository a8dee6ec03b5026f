"""Several agents in one run. All episodes of a group use the same one, so that advantages compare like with like."""

from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from sandgym.agents import AGENTS, MIX
from sandgym.agents.base import Agent
from sandgym.errors import ConfigError
from sandgym.plugins import Choice
from sandgym.utils.seeds import shuffle_in_blocks
from sandgym.utils.settings import describe_validation_error


def build_agents(choice: Choice) -> dict[str, Agent]:
    """Build the run's one agent, or each of its list, by name. A name that repeats gets a number: `bash#2`."""
    agents: dict[str, Agent] = {}
    for member in _list_members(choice):
        name = f"{member.name}#{len(agents) + 1}" if member.name in agents else member.name
        agents[name] = member.build("agent", AGENTS)
        if not callable(getattr(agents[name], "run", None)):
            raise ConfigError(f"agent: '{member.name}' has no method 'run'")
    return agents


def choose_agent_name(names: Sequence[str], seed: int, split: str, draw: int) -> str:
    """Return the agent of a draw. Each block of draws has each agent once, in an order that follows no task's."""
    return names[shuffle_in_blocks(draw, len(names), seed, "agent", split)]


def _list_members(choice: Choice) -> list[Choice]:
    options: dict[str, Any] = choice.model_extra or {}
    if choice.name != MIX or "agents" not in options:  # a plug-in may have that name
        return [choice]
    if len(options) > 1 or not isinstance(options["agents"], list) or not options["agents"]:
        raise ConfigError("agent: a list needs at least one agent, and each one's options go beside its own name")
    try:
        return [Choice.model_validate(member) for member in options["agents"]]
    except ValidationError as error:
        raise ConfigError(f"agent.{describe_validation_error(error)}") from None
