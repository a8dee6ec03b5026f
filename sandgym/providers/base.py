"""The interfaces that a sandbox provider implements, and the records that they exchange."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from sandgym.errors import ConfigError
from sandgym.providers.egress.allowlist import normalize_allowed_hosts

Network = Literal["no-network", "public", "allowlist"]

Files = Path | Mapping[str, str | bytes]
"""A folder on the host, or contents by relative path."""

DEFAULT_WORKDIR = "/app"
ROOT_USERS = "root", "0", "0:0", "root:root"
OUTPUT_LIMIT = 100_000
DOWNLOAD_LIMIT = 16 * 2**20


class Executable(bytes):
    """A file's contents, to be uploaded with the executable bit set."""


@dataclass(frozen=True, kw_only=True)
class SandboxSpec:
    """Describes the sandbox that a task needs. With no image, it has the host's tools or the run's default image."""

    image: str | None = None
    build: Path | None = None
    """A folder with a Dockerfile in it. `image` takes precedence over it."""
    build_seconds: float = 600
    compose: Path | None = None
    """A compose file, whose service `main` is the agent's."""
    workdir: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    network: Network = "no-network"
    allowed_hosts: tuple[str, ...] = ()
    """What the network `allowlist` lets through: host names, `*.` patterns, addresses and CIDR ranges."""
    other_networks: frozenset[Network] = frozenset()
    """The other network modes that the sandbox will be switched to."""
    other_users: bool = False
    """Whether a shell will become a user other than root."""
    cpus: float | None = None
    memory_mb: int = 2048
    storage_mb: int = 1024
    processes: int = 512
    keep_processes: bool = False
    """Keep the agent's leftover processes alive during grading, even if the provider cannot hide it from them."""
    provider: str | None = None
    """A registered provider's name, for runs that name none."""
    hidden: tuple[Path, ...] = ()
    """Host folders that hold tests or solutions, which are hidden even if they lie among the host's tools."""
    mounts: Mapping[str, Path] = field(default_factory=dict)
    """Host folders that appear read-only, each under a name of its own in the root, such as `/data`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "allowed_hosts", normalize_allowed_hosts(self.network, self.allowed_hosts))
        for target in self.mounts:
            if not re.fullmatch(r"/\.?\w[\w.-]*", target):
                raise ValueError(f"mounts: {target!r} is not a folder directly in the root, such as /data")

    @property
    def has_image(self) -> bool:
        """Whether the task brings its own image, Dockerfile or compose file."""
        return bool(self.image or self.build or self.compose)

    @property
    def networks(self) -> frozenset[Network]:
        """Every network mode that the sandbox will be in at some point."""
        return self.other_networks | {self.network}


@dataclass(frozen=True)
class Result:
    """The result of a command. `output` is stdout and stderr together. A command that timed out has exit code 124."""

    output: str
    exit_code: int
    timed_out: bool = False


class Shell(Protocol):
    """A persistent shell and the files that it sees. Relative paths start at the working directory.

    Each method raises ProviderError if the provider failed, and SandboxError if something inside the sandbox did.
    """

    @property
    def workdir(self) -> str:
        """The directory in which the shell starts."""

    async def exec(self, command: str, *, timeout: float | None = None, limit: int = OUTPUT_LIMIT) -> Result:
        """Run `command`, keeping the first and last bytes of its output, `limit` in all."""

    async def upload(self, files: Files, target: str) -> None:
        """Copy `files` into the folder `target`, creating it if necessary."""

    async def download(self, path: str, *, limit: int = DOWNLOAD_LIMIT) -> bytes | None:
        """Return a regular file's bytes, or None if there is no such file. Raise SandboxError past `limit` bytes."""

    async def become(self, user: str | None) -> None:
        """Continue in a new shell as `user`, or as the image's user if None. Only tasks that name users call this."""


class Stream(Protocol):
    """A two-way stream of bytes to a process or a port in a sandbox."""

    async def read(self) -> bytes:
        """Wait for the next bytes, and return them. Return b"" once the other end has closed."""

    async def write(self, data: bytes) -> None:
        """Send `data`, waiting while the other end is behind. It is dropped if that end has closed."""


class Sandbox(Shell, Protocol):
    """An isolated environment: the agent's shell, and a way to open a grader's."""

    def grading(self) -> AbstractAsyncContextManager[Shell]:
        """Open a clean shell on the same files and network, whose /tests and /logs/verifier the agent cannot reach."""

    @property
    def refused_hosts(self) -> Sequence[str]:
        """Each `host:port` that the allowlist has refused so far. Needed only with the network `allowlist`."""

    async def connect(self, network: Network, /, allowed_hosts: Sequence[str] = ()) -> None:
        """Switch to another of the spec's networks. Needed only with the capability `switches_network`.

        `allowed_hosts` is passed only with the network `allowlist`.
        """

    def open_stream(self, target: str | int) -> AbstractAsyncContextManager[Stream]:
        """Open a stream to a command's stdin and stdout, or to a port on the sandbox's loopback.

        It works while the shell is busy. The command runs as the agent's user, in the working directory, and is killed
        when the block ends. Raise SandboxError if nothing listens on the port. Needed only with the capability
        `streams`.
        """

    async def snapshot(self) -> "Snapshot | None":
        """Save the files and the shell's user, directory and variables. Needed only with the capability `snapshots`.

        Return None if the sandbox has state that a snapshot would lose, such as a running process.
        """


class Snapshot(Protocol):
    """The saved state of a sandbox. It outlives that sandbox, until it is closed."""

    def open(self) -> AbstractAsyncContextManager[Sandbox]:
        """Open a new sandbox that starts from the saved state."""

    async def close(self) -> None:
        """Delete the saved state."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a provider can enforce for a task. The contract suite tests everything that it declares."""

    networks: frozenset[Network] = frozenset({"no-network"})
    switches_network: bool = False
    images: bool = False
    compose: bool = False
    several_users: bool = False
    hides_grading: bool = False
    """Leftover processes stay up to be graded, and still cannot reach the tests or the reward."""
    memory: bool = False
    processes: bool = False
    cpus: bool = False
    storage: bool = False
    snapshots: bool = False
    streams: bool = False
    mounts: bool = False
    loopback: bool = True
    """Programs can listen on the sandbox's own loopback, and connect to it."""
    root_user: bool = True
    """The agent is user 0, and no file's permissions hold it back."""


class Provider(ABC):
    """A source of sandboxes. An instance serves one run, on one event loop."""

    @abstractmethod
    def capabilities(self, spec: SandboxSpec) -> Capabilities:
        """Return what this provider can enforce for `spec`."""

    @abstractmethod
    def open(self, spec: SandboxSpec) -> AbstractAsyncContextManager[Sandbox]:
        """Open a new sandbox, which ends with the block or with this process."""

    async def check(self, spec: SandboxSpec) -> list[str]:
        """Raise ConfigError if `spec` cannot run here. Return a warning for each limit that will not hold."""
        supported = self.capabilities(spec)
        if spec.compose and not supported.compose:
            raise ConfigError(f"this provider cannot run {spec.compose.name}; use provider=docker")
        if spec.has_image and not supported.images:
            raise ConfigError("this provider cannot run images; use provider=docker")
        unsupported_networks = spec.networks - supported.networks
        if unsupported_networks:
            network = min(unsupported_networks)
            modes = " or ".join(sorted(supported.networks))
            raise ConfigError(f"this provider cannot enforce network_mode '{network}', only {modes}")
        if spec.other_networks and not supported.switches_network:
            raise ConfigError("this provider cannot give this task's phases a network_mode each")
        if spec.other_users and not supported.several_users:
            raise ConfigError(
                "this provider has no user but root for this task; give it an image, or use provider=docker"
            )
        if spec.mounts and not supported.mounts:
            raise ConfigError("this provider cannot mount the host's folders")
        for folder in spec.mounts.values():
            if not folder.is_dir():
                raise ConfigError(f"mounts: {folder} is not a folder")
        enforced = {
            "memory_mb": supported.memory,
            "the process limit": supported.processes,
            "cpus": supported.cpus or not spec.cpus,
            "storage_mb": supported.storage,
        }
        return [f"{limit} is not enforced here (see docs/providers.md)" for limit in enforced if not enforced[limit]]

    async def plan(self, specs: Sequence[SandboxSpec], concurrency: int) -> None:  # noqa: B027
        """Prepare for a run, once, before any sandbox opens.

        Raise ConfigError if `concurrency` sandboxes can never be served at once.
        """

    async def fetch_image(self, spec: SandboxSpec) -> None:  # noqa: B027
        """Build or pull the image of `spec`, so that `open` need not wait for it. Calls may overlap and repeat."""

    async def sweep(self) -> list[str]:
        """Remove what dead runs left behind, and return a description of each item. Never touch a live run's."""
        return []

    async def close(self) -> None:  # noqa: B027
        """Release what is kept between sandboxes."""
