"""The MCP servers that a task declares, in the form of Harbor's `[[environment.mcp_servers]]`."""

import re
from collections.abc import Mapping
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from sandgym.envs.task import Task
from sandgym.errors import ConfigError
from sandgym.utils.settings import describe_validation_error

VARIABLE = re.compile(r"\$\{(\w+)\}")
LOOPBACK_HOSTS = "localhost", "127.0.0.1", "::1", "0.0.0.0"


class McpServer(BaseModel, frozen=True):
    """A server that is a command in the sandbox, or a URL as the sandbox sees it."""

    name: str = Field(min_length=1)
    transport: Literal["stdio", "sse", "streamable-http"] = "sse"  # Harbor's default
    url: str = ""
    headers: Mapping[str, str] = Field(default_factory=dict)
    command: str = ""
    args: tuple[str, ...] = ()

    @field_validator("transport", mode="before")
    @classmethod
    def _accept_http(cls, transport: object) -> object:
        return "streamable-http" if transport == "http" else transport

    @model_validator(mode="after")
    def _require_address(self) -> Self:
        if self.transport == "stdio":
            if not self.command:
                raise ValueError("the transport stdio needs a command")
        elif not (self.url.startswith(("http://", "https://")) and self.host and self.port):
            raise ValueError(f'the transport {self.transport} needs an HTTP url; a command needs transport = "stdio"')
        return self

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def port(self) -> int:
        return urlsplit(self.url).port or (443 if self.url.startswith("https:") else 80)

    @property
    def is_remote(self) -> bool:
        """Whether it is outside the task. A compose service's name has no dot."""
        return "." in self.host and self.host not in LOOPBACK_HOSTS


def read_mcp_servers(task: Task) -> list[McpServer]:
    """Validate the task's servers, and fill each `${NAME}` in their headers from the sandbox's variables."""

    def look_up(reference: re.Match[str]) -> str:
        if reference[1] not in task.sandbox.env:
            raise ConfigError(f"environment.mcp_servers: a header needs {reference[0]}; set it in environment.env")
        return task.sandbox.env[reference[1]]

    servers: dict[str, McpServer] = {}
    for table in task.mcp_servers:
        try:
            server = McpServer.model_validate(table)
        except ValidationError as error:
            raise ConfigError(f"environment.mcp_servers: {describe_validation_error(error)}") from None
        if server.name in servers:
            raise ConfigError(f"environment.mcp_servers: two are named '{server.name}'")
        headers = {name: VARIABLE.sub(look_up, value) for name, value in server.headers.items()}
        servers[server.name] = server.model_copy(update={"headers": headers})
    return list(servers.values())
