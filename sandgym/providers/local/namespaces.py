"""Sandboxes in namespaces: an init for each, with the agent's supervisor and a grader's side by side inside it."""

import asyncio
import errno
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO

from sandgym.errors import ConfigError, ProviderError, SandboxError
from sandgym.providers.base import ROOT_USERS, Capabilities, Network, Provider, Sandbox, SandboxSpec, Shell
from sandgym.providers.egress.proxy import PROXY_PORT, EgressProxy, add_proxy_variables
from sandgym.providers.images.builders import Image
from sandgym.providers.images.catalog import ImageSpecCache
from sandgym.providers.images.config import ImageConfig
from sandgym.providers.images.spec import to_docker_platform
from sandgym.providers.local import mounts
from sandgym.providers.local.client import CallError
from sandgym.providers.local.host import HostInfo
from sandgym.providers.local.host_tools import HOST_TOOLS_IMAGE, IMAGE_ENV
from sandgym.providers.local.images.layers import UPPER_DIR
from sandgym.providers.local.images.store import Store
from sandgym.providers.local.launcher import NamespaceInit, NamespaceLauncher
from sandgym.providers.local.limits import Limits, create_limits
from sandgym.providers.local.network import find_public_network_problem, public_network
from sandgym.providers.local.runtime.filesystem import Step
from sandgym.providers.local.runtime.linux import MACHINE
from sandgym.providers.local.shell import LocalShell
from sandgym.providers.shell.client import describe_start_failure
from sandgym.providers.shell.sandbox import ShellSandbox
from sandgym.providers.shell.snapshots import SavedFiles

log = logging.getLogger(__name__)

GET_SUBORDINATE_IDS = (
    "install the uidmap package and run: sudo usermod --add-subuids 100000-165535 --add-subgids 100000-165535 $USER"
)
# Python would otherwise run whatever the agent left in ~/.local. An image may keep its own packages there.
GRADER_ENV = {"PYTHONNOUSERSITE": "1"}
# The agent decides what a grader's root is made of. Other errors are the host's.
AGENT_ERRORS = errno.E2BIG, errno.EACCES, errno.ELOOP, errno.ENOENT, errno.ENOTDIR, errno.EINVAL, errno.ENOSPC


class NamespaceProvider(Provider):
    """Runs sandboxes in Linux namespaces, on the host's tools or on an unpacked image."""

    def __init__(self, host: HostInfo, images: ImageConfig) -> None:
        self._host = host
        self._image_specs = ImageSpecCache(images, to_docker_platform(MACHINE))
        self._store = Store(host, images)
        self._launcher = NamespaceLauncher(host)
        # If thousands asked for a grader together, all would be in memory before any had finished.
        self._forks = asyncio.Semaphore(2 * (os.cpu_count() or 1))
        self._public_network_problem = find_public_network_problem()

    def capabilities(self, spec: SandboxSpec) -> Capabilities:
        host = self._host
        networks: frozenset[Network] = frozenset({"no-network", "allowlist"})
        return Capabilities(
            networks=networks if self._public_network_problem else networks | {"public"},
            switches_network=True,
            images=True,
            several_users=spec.has_image and host.has_several_users,
            hides_grading=True,
            memory=True,
            processes="pids" in host.cgroups or host.counts_processes_per_namespace,
            cpus="cpu" in host.cgroups,
            storage=not spec.has_image,
            snapshots=True,
            streams=True,
            mounts=True,
        )

    async def check(self, spec: SandboxSpec) -> list[str]:
        if "public" in spec.networks and self._public_network_problem:
            raise ConfigError(f"for network_mode 'public', {self._public_network_problem}")
        warnings = await super().check(spec)
        if spec.has_image:
            log.debug("images come from %s", self._store.builder.program)  # which raises if none is installed
            if not self._host.has_several_users:
                warnings.append(f"images have no user but root, so apt and su fail: {GET_SUBORDINATE_IDS}")
        return warnings

    async def plan(self, specs: Sequence[SandboxSpec], concurrency: int) -> None:
        for has_image in {spec.has_image for spec in specs}:
            (self._store.scratch.launcher if has_image else self._launcher).spawn()

    @asynccontextmanager
    async def open(self, spec: SandboxSpec, archive: IO[bytes] | None = None) -> AsyncIterator[Sandbox]:
        """Open a new sandbox. `archive` holds the files of the snapshot to start from, if there is one."""
        async with AsyncExitStack() as stack:
            try:
                image = await self._acquire_image(spec, stack)
                limits = await stack.enter_async_context(create_limits(self._host, spec))
                init = await self._start_init(spec, image, archive, stack)
                shells = Shells(init, limits, add_proxy_variables(spec), image or HOST_TOOLS_IMAGE, self._forks)
                network_stack = await stack.enter_async_context(AsyncExitStack())
                switch_network = partial(self._switch_network, init, network_stack)
                await switch_network(spec.network)
                shell = await stack.enter_async_context(shells.open_agent_shell())
                stack.push_async_callback(init.client.close)  # runs first, so that every process ends at once
                save_files = partial(self._save_files, init, spec)
                sandbox = ShellSandbox(shell, shells.open_grader_shell, switch_network, save_files, shell.open_stream)
                if "allowlist" in spec.networks:
                    proxy = await stack.enter_async_context(EgressProxy(sandbox, spec))
                    proxy.accept_from(await init.client.call("listen", PROXY_PORT))
            except (OSError, SandboxError) as error:  # no agent has acted yet
                raise ProviderError(f"could not start a sandbox: {describe_start_failure(error)}") from error
            yield sandbox

    async def fetch_image(self, spec: SandboxSpec) -> None:
        async with AsyncExitStack() as stack:
            await self._acquire_image(spec, stack)

    async def sweep(self) -> list[str]:
        return await self._store.scratch.sweep()

    async def close(self) -> None:
        await self._store.close()
        await self._launcher.close()

    async def _start_init(
        self, spec: SandboxSpec, image: Image | None, archive: IO[bytes] | None, stack: AsyncExitStack
    ) -> NamespaceInit:
        """Start an init that has the sandbox's files, and push its end onto `stack`."""
        if image:
            if image.user not in ("", *ROOT_USERS) and not self._host.has_several_users:
                raise ProviderError(
                    f"the image's USER needs subordinate ids: use provider=docker, or {GET_SUBORDINATE_IDS}"
                )
            return await stack.enter_async_context(self._store.layers.overlay(image, archive, spec.mounts))
        steps = mounts.plan_host_tools_init(spec, spec.workdir or HOST_TOOLS_IMAGE.workdir, empty=bool(archive))
        init = await stack.enter_async_context(self._launcher.start_init(steps, spec.mounts))
        if archive:
            await init.unpack(archive, mounts.SANDBOX_ROOT)
        return init

    async def _save_files(self, init: NamespaceInit, spec: SandboxSpec) -> SavedFiles | None:
        """Archive what the sandbox has written, for a snapshot. Return None if that fails."""
        async with AsyncExitStack() as saved:
            archive = tempfile.TemporaryFile()  # noqa: SIM115 (it has no name, so it vanishes however we exit)
            saved.callback(archive.close)
            try:
                await init.pack(UPPER_DIR if spec.has_image else mounts.SANDBOX_ROOT, archive)
            except ProviderError as error:  # as for a path that the agent made too long
                log.debug("no snapshot: %s", error)
                return None
            await self._acquire_image(spec, saved)  # the archive holds only what was written over it
            return SavedFiles(partial(self.open, spec, archive), saved.pop_all().aclose)

    async def _acquire_image(self, spec: SandboxSpec, stack: AsyncExitStack) -> Image | None:
        """Return the image of `spec`, if it has one, and keep that from eviction until `stack` closes."""
        if not spec.has_image:
            return None
        return await self._store.acquire(await self._image_specs.resolve(spec), spec.build_seconds, stack)

    async def _switch_network(self, init: NamespaceInit, network_stack: AsyncExitStack, network: Network) -> None:
        """Close the network that `network_stack` holds, and open `network` in its place."""
        await network_stack.aclose()
        if network == "public":
            await network_stack.enter_async_context(public_network(self._host, init.pid))


@dataclass(frozen=True)
class Shells:
    """Starts the shells of one sandbox. Each has a supervisor, with mounts and processes of its own."""

    init: NamespaceInit
    limits: Limits
    spec: SandboxSpec
    image: Image
    forks: asyncio.Semaphore

    def open_agent_shell(self) -> AbstractAsyncContextManager[LocalShell]:
        """Start the agent's shell, and the image's entrypoint."""
        return self._open_shell(mounts.plan_agent_root(self.spec), {}, list(self.image.entrypoint))

    @asynccontextmanager
    async def open_grader_shell(self) -> AsyncIterator[Shell]:
        """Start a grader's shell, whose processes and private folders the agent cannot see."""
        async with AsyncExitStack() as stack:
            env = {} if self.spec.has_image else GRADER_ENV
            try:
                shell = await stack.enter_async_context(self._open_shell(mounts.plan_grader_root(self.spec), env, None))
            except OSError as error:
                raise ProviderError(f"could not start the grader: {error}") from error
            yield shell

    @asynccontextmanager
    async def _open_shell(
        self, steps: Sequence[Step], extra_env: dict[str, str], entrypoint: list[str] | None
    ) -> AsyncIterator[LocalShell]:
        workdir = self.spec.workdir or self.image.workdir
        env = {**IMAGE_ENV, **self.image.env, **extra_env, **self.spec.env}
        async with self.forks:
            supervisor = await self.limits.start_supervisor(self.init.client)
        try:
            try:
                await supervisor.call("start", steps, workdir, env, self.image.user, self.limits.rlimits, entrypoint)
            except CallError as error:
                if error.errno in AGENT_ERRORS:
                    raise SandboxError(str(error)) from None
                raise
            yield LocalShell(supervisor, workdir)
        finally:
            await supervisor.close()
