"""What the named programs share: their installation, their options, and how they are started."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from pydantic import model_validator

from sandgym.agents.external import ExternalAgent, ModelAccess
from sandgym.agents.gateway.relay_client import Launch
from sandgym.agents.mcp.servers import McpServer, read_mcp_servers
from sandgym.agents.programs.installation import INSTALLED, Installation
from sandgym.envs.env import Env
from sandgym.envs.task import Task
from sandgym.errors import ConfigError, SandboxError
from sandgym.policy.chat import Chat
from sandgym.providers.base import Capabilities
from sandgym.utils.logs import warn_once

UNKNOWN_CONTEXT = 128_000  # what a program is told of an endpoint, which says when its context is full
CHECK_SECONDS = 60


@dataclass(frozen=True)
class ProgramSetup:
    """What a program's configuration is made from. `home` is a new folder in the sandbox, for its own files."""

    url: str
    key: str
    context: int
    reply_tokens: int
    home: str
    mcp_servers: Sequence[McpServer]


class ProgramAgent(ExternalAgent):
    """An `external` agent that brings its program along.

    Its `command` finds the installation in `$SANDGYM_PROGRAM`, its files in `$SANDGYM_HOME`, and `args` in `"$@"`.
    """

    uses_mcp: ClassVar[bool] = True
    mcp_transports: ClassVar[tuple[str, ...]] = "stdio", "sse", "streamable-http"
    installation: ClassVar[Installation]

    args: tuple[str, ...] = ()
    """Extra arguments for the program."""

    @model_validator(mode="before")
    @classmethod
    def _default_to_own_python(cls, options: Any) -> Any:
        return {"python": f"{cls.installation.mount_point}/bin/python3", **options}

    def make_variables(self, setup: ProgramSetup) -> Mapping[str, str]:
        """Return the program's environment variables, besides those that any `external` agent gets."""
        return {}

    def make_files(self, setup: ProgramSetup) -> Mapping[str, str]:
        """Return the program's configuration files, by their paths under `setup.home`."""
        return {}

    def check_task(self, task: Task, capabilities: Capabilities) -> None:
        """Raise ConfigError unless the program can use the task's MCP servers."""
        name = self.installation.name
        for server in read_mcp_servers(task):
            if server.transport not in self.mcp_transports:
                raise ConfigError(f"{name} cannot use the MCP server '{server.name}' over {server.transport}")
        if not capabilities.mounts:
            warn_once(f"this provider cannot mount {name}, so each sandbox gets a copy, which is slow and writable")

    async def install_program(self) -> Mapping[str, Path]:
        """Install the program on the host, and return the mounts that sandboxes need."""
        return {self.installation.mount_point: await self.installation.install()}

    async def run(self, env: Env, chat: Chat) -> None:
        mount_point = self.installation.mount_point
        with env.clock.paused("sandbox"):
            check = await env.sandbox.exec(f"[[ -e {mount_point}/{INSTALLED} ]]", timeout=CHECK_SECONDS)
            if check.exit_code:  # the provider cannot mount it
                try:
                    await env.sandbox.upload(await self.installation.install(), mount_point)
                except SandboxError as error:
                    raise env.make_sandbox_error(f"could not copy {self.installation.name}: {error}") from None
        await super().run(env, chat)

    def _make_launch(self, env: Env, model: ModelAccess) -> Launch:
        mount_point = self.installation.mount_point
        setup = ProgramSetup(
            url=model.url,
            key=model.key,
            context=model.context or UNKNOWN_CONTEXT,
            reply_tokens=env.limits.tokens_per_turn,
            home=f"/logs/agent/{self.installation.name}-{env.step_number + 1}",
            mcp_servers=read_mcp_servers(env.task),
        )
        variables = {"SANDGYM_PROGRAM": mount_point, "SANDGYM_HOME": setup.home, "DO_NOT_TRACK": "1"}
        variables |= {**self.make_variables(setup), **super()._make_launch(env, model).variables}
        preamble = f'mkdir -p "$SANDGYM_HOME"; PATH=$PATH:{mount_point}/tools; set -- {shlex.join(self.args)}'
        files = {f"{setup.home}/{path}": text for path, text in self.make_files(setup).items()}
        return Launch(f"{preamble}\n{self.command}", variables, files)
