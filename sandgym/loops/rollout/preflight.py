"""Checking that a run's provider and agent can serve a task, before it is rolled out."""

import logging
from collections.abc import Iterable, Mapping
from itertools import product

from sandgym.agents.base import Agent, uses_model
from sandgym.agents.scripted import OracleAgent
from sandgym.envs.datasets.sources import report_broken_tasks
from sandgym.envs.datasets.taskset import TaskSet
from sandgym.envs.task import Task
from sandgym.errors import ConfigError
from sandgym.loops.config import Config
from sandgym.providers.base import Provider

log = logging.getLogger(__name__)


class Preflight:
    """Validates tasks against one run's provider and agent. A limit that will not hold gets one warning."""

    def __init__(self, config: Config, agents: Mapping[str, Agent], provider: Provider) -> None:
        self._config = config
        self._agents = list(agents.values())
        self._provider = provider
        self.skipped_tasks: set[str] = set()
        self._warned: set[str] = set()

    async def filter_runnable(self, tasks: TaskSet) -> TaskSet:
        """Raise one ConfigError for all the fixed tasks that cannot run here, or with `skip_broken` leave them out."""
        errors = await self.find_errors(tasks.fixed)
        report_broken_tasks(list(errors.values()), len(tasks.fixed) + len(tasks.families), self._config.skip_broken)
        self.skipped_tasks |= errors.keys()
        return tasks.without(errors)

    async def check(self, tasks: Iterable[Task], *, needs_agent: bool = True) -> None:
        """Raise ConfigError for the first task that cannot run here."""
        errors = await self.find_errors(tasks, needs_agent=needs_agent)
        if errors:
            raise ConfigError(next(iter(errors.values())))

    def check_agents(self, tasks: Iterable[Task]) -> None:
        """Raise ConfigError for the first task that an agent cannot play, on any provider."""
        for task, agent in product(tasks, self._agents):
            try:
                self._check_agent(agent, task)
            except ConfigError as error:
                raise ConfigError(f"{task.id}: {error}") from error

    async def find_errors(self, tasks: Iterable[Task], *, needs_agent: bool = True) -> dict[str, str]:
        """Say, by task id, why the provider or the agent cannot serve a task."""
        errors = {}
        last_usable_specs = None  # most of a data set's tasks share theirs
        agents = self._agents if needs_agent else []
        for task in tasks:
            try:
                for agent in agents:
                    self._check_agent(agent, task)
                if task.specs != last_usable_specs:
                    await self._check_provider(task)
                    last_usable_specs = task.specs
                for agent in agents:
                    if task.specs and hasattr(agent, "check_task"):
                        agent.check_task(task, self._provider.capabilities(task.sandbox))
            except ConfigError as error:
                errors[task.id] = f"{task.id}: {error}"
        return errors

    def _check_agent(self, agent: Agent, task: Task) -> None:
        coplayers = self._config.coplayers
        has_unscripted_coplayer = any(player and not player.script for player in (task.user, task.reviewer))
        if has_unscripted_coplayer and uses_model(agent) and coplayers.enabled and not coplayers.model:
            raise ConfigError("its co-player has no script; set coplayers.model, or coplayers.enabled=false")
        if isinstance(agent, OracleAgent) and any(step.solution is None for step in task.steps):
            raise ConfigError("the oracle needs solution/solve.sh, and this task has none")
        if task.mcp_servers and self._config.branching:
            raise ConfigError("branching: a snapshot does not hold the state of its MCP servers")
        if task.mcp_servers and uses_model(agent) and not getattr(agent, "uses_mcp", False):
            names = ", ".join(str(server.get("name")) for server in task.mcp_servers)
            raise ConfigError(f"environment.mcp_servers: it needs {names}, and this agent cannot use an MCP server")

    async def _check_provider(self, task: Task) -> None:
        warnings = [warning for spec in task.specs for warning in await self._provider.check(spec)]
        if self._config.branching and task.specs and not self._provider.capabilities(task.sandbox).snapshots:
            raise ConfigError("branching needs snapshots: use provider local or docker, and no compose file")
        needs_loopback = any(getattr(agent, "needs_loopback", False) for agent in self._agents)
        if needs_loopback and task.specs and not self._provider.capabilities(task.sandbox).loopback:
            raise ConfigError("this agent needs the capability loopback, which the provider lacks; use provider=docker")
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning(warning)
