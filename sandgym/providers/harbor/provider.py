"""The `harbor` provider: each sandbox is one of Harbor's environments."""

import asyncio
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from pydantic import Field

from sandgym.errors import ConfigError, ProviderError, SandboxError
from sandgym.providers.base import DEFAULT_WORKDIR, Capabilities, Network, Provider, Sandbox, SandboxSpec
from sandgym.providers.harbor.client import HostClient, start_host
from sandgym.providers.harbor.shell import ExecShell, HarborSandbox
from sandgym.providers.harbor.streams import open_harbor_stream
from sandgym.providers.images.catalog import ImageSpecCache
from sandgym.providers.images.config import ImageConfig
from sandgym.providers.images.spec import ImageSpec
from sandgym.providers.shell.client import AGENT_ROLE
from sandgym.providers.shell.sandbox import make_in_place_sandbox
from sandgym.utils.aio import Once, run_shielded
from sandgym.utils.settings import Settings


class HarborConfig(Settings):
    """The `harbor` provider's options."""

    environment: str = "docker"
    """One of Harbor's environment types, such as `daytona`, or `module:Class`. Install Harbor's extra for it."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the environment's constructor."""
    python: str | None = None
    """A Python that has Harbor 0.25, which needs Python 3.12. Unset, it is sandgym's own, with the `harbor` extra."""


class HarborProvider(Provider):
    """Runs sandboxes on any Harbor environment, through a separate process. `options` are HarborConfig's."""

    def __init__(self, images: ImageConfig | None = None, **options: Any) -> None:
        self._config = HarborConfig.parse(options, "provider")
        self._image_specs = ImageSpecCache(images or ImageConfig(), "linux/amd64")
        self._connected = Once[HostClient]()
        self._folders = Once[str]()
        self._cleanup = AsyncExitStack()
        self._supported: dict[str, bool] = {}

    def capabilities(self, spec: SandboxSpec) -> Capabilities:
        networks: set[Network] = {"public", "no-network"} if self._supported["offline"] else {"public"}
        return Capabilities(
            networks=frozenset(networks),
            images=True,
            several_users=True,
            memory=self._supported["memory"],
            cpus=self._supported["cpus"],
            streams=True,
        )

    async def check(self, spec: SandboxSpec) -> list[str]:
        try:
            await self._connect()
        except (OSError, ProviderError) as error:
            message = f"provider: {error}"
            if isinstance(error, OSError) or "No module named 'harbor" in str(error):
                message += (
                    "; install sandgym[harbor] on Python 3.12 or newer, or name a Python that has it in provider.python"
                )
            raise ConfigError(message) from None
        return await super().check(spec)

    @asynccontextmanager
    async def open(self, spec: SandboxSpec) -> AsyncIterator[Sandbox]:
        client = await self._connect()
        image_spec = await self._image_specs.resolve(spec)
        folder = await self._folders.get(image_spec.key, partial(self._prepare_folder, image_spec))
        sandbox = HarborSandbox(client, f"sandgym-{secrets.token_hex(8)}", spec.keep_processes)
        # Our default for storage is meant for a task's files, and Harbor's must hold the image too.
        storage = None if spec.storage_mb == SandboxSpec.storage_mb else spec.storage_mb
        limits = {"cpus": spec.cpus, "memory_mb": spec.memory_mb, "storage_mb": storage, "processes": spec.processes}
        task = {"folder": folder, "image": None if image_spec.context else image_spec.name, "network": spec.network}
        try:
            try:
                async with asyncio.timeout(spec.build_seconds):
                    await client.call("start", sandbox_id=sandbox.name, **task, **limits)
                workdir = await _boot(sandbox, spec)
            except (TimeoutError, SandboxError) as error:  # no agent has acted yet
                raise ProviderError(f"could not start a sandbox: {str(error) or 'it took too long'}") from error
            make_shell = cache(partial(ExecShell, sandbox, workdir, spec.env))  # the agent's is asked for twice
            yield make_in_place_sandbox(make_shell, open_stream=partial(open_harbor_stream, make_shell(AGENT_ROLE)))
        finally:
            with suppress(ProviderError):
                await run_shielded(client.call("stop", sandbox_id=sandbox.name))

    async def close(self) -> None:
        await self._connected.close()
        await self._folders.close()
        await self._cleanup.aclose()

    async def _connect(self) -> HostClient:
        """Start the process that holds the environments, once, and return its client."""

        async def connect() -> HostClient:
            python = os.path.expanduser(self._config.python or sys.executable)
            client = await self._cleanup.enter_async_context(
                start_host(python, self._config.environment, self._config.options)
            )
            self._supported = await client.call("describe_capabilities")
            return client

        return await self._connected.get(None, connect)

    async def _prepare_folder(self, image_spec: ImageSpec) -> str:
        """Create the folder that Harbor takes for a task's environment/, and return its path.

        It is a copy of the build context with the image aliases applied, or empty for an image that is pulled.
        """
        folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="sandgym-")), image_spec.key)
        if image_spec.context:
            await asyncio.to_thread(shutil.copytree, image_spec.context, folder, symlinks=True)
            (folder / "Dockerfile").unlink()
            (folder / "Dockerfile").write_text(image_spec.dockerfile)
        folder.mkdir(exist_ok=True)
        return str(folder)


async def _boot(sandbox: HarborSandbox, spec: SandboxSpec) -> str:
    """Prepare a started sandbox, and return its working directory. It fails if it shares the host's processes."""
    host_pid_namespace = "elsewhere"
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        host_pid_namespace = boot_id + os.readlink("/proc/self/ns/pid")
    default_workdir = "" if spec.has_image else DEFAULT_WORKDIR  # empty keeps the image's own
    reply = await sandbox.call("boot", host_pid_namespace, spec.workdir or default_workdir, cwd=None)
    if reply.status != 0:
        raise SandboxError(reply.other_output[-200:] or "it needs bash and coreutils")
    sandbox.spared_pids = sandbox.pids
    return reply.decode("folder").decode(errors="replace")
