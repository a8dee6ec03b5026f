"""What a provider of sandboxes must offer."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

Network = Literal["no-network", "public", "allowlist"]

Files = Path | Mapping[str, str | bytes]
"""A folder on the host, or contents by relative path."""

OUTPUT_LIMIT = 100_000
DOWNLOAD_LIMIT = 16 * 2**20


@dataclass(frozen=True, kw_only=True)
class SandboxSpec:
    """The sandbox that a task needs. With neither `image` nor `build` it has the host's tools."""

    image: str | None = None
    build: Path | None = None
    workdir: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    network: Network = "no-network"
    cpus: float | None = None
    memory_mb: int = 2048
    storage_mb: int = 1024
    processes: int = 512
    hidden: tuple[Path, ...] = ()
    """Host folders that hold tests or solutions, and must not show even where they lie among the host's tools."""


@dataclass(frozen=True)
class Result:
    """`output` is stdout and stderr together. A command that timed out has exit code 124."""

    output: str
    exit_code: int
    timed_out: bool = False


class Shell(Protocol):
    """A persistent shell and the files that it sees. Relative paths start at the working directory.

    Each method raises ProviderError if the provider failed, and SandboxError if something inside the sandbox did.
    """

    workdir: str

    async def exec(self, command: str, *, timeout: float | None = None, limit: int = OUTPUT_LIMIT) -> Result:
        """Run `command`, keeping the first and last bytes of its output, `limit` in all."""

    async def upload(self, files: Files, target: str) -> None:
        """Copy `files` into the folder `target`, which is made if need be."""

    async def download(self, path: str, *, limit: int = DOWNLOAD_LIMIT) -> bytes | None:
        """A regular file's bytes, or None if there is no such file. Past `limit` it is a SandboxError."""


class Sandbox(Shell, Protocol):
    def grading(self) -> AbstractAsyncContextManager[Shell]:
        """A clean shell on the same files and network, whose /tests and /logs/verifier the agent cannot reach."""


class Provider(Protocol):
    async def check(self, spec: SandboxSpec) -> list[str]:
        """Raise ConfigError if `spec` cannot run here. Return a warning for each limit that will not hold."""

    def open(self, spec: SandboxSpec) -> AbstractAsyncContextManager[Sandbox]:
        """A new sandbox, which ends with the block or with this process."""
