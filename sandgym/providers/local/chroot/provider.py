"""Sandboxes that are each a chroot with a user id of its own. `runtime/chroot_init.py` confines them."""

import asyncio
import secrets
import shlex
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

from sandgym.errors import ConfigError, ProviderError, SandboxError
from sandgym.providers.base import (
    DOWNLOAD_LIMIT,
    OUTPUT_LIMIT,
    Capabilities,
    Files,
    Provider,
    Result,
    Sandbox,
    SandboxSpec,
    Stream,
)
from sandgym.providers.local.advice import advise_on_namespaces
from sandgym.providers.local.chroot.roots import Roots
from sandgym.providers.local.chroot.template import is_copied
from sandgym.providers.local.client import KILLED_FROM_OUTSIDE
from sandgym.providers.local.host import HostInfo
from sandgym.providers.local.host_tools import HOST_TOOLS_IMAGE, IMAGE_ENV
from sandgym.providers.local.launcher import Launcher
from sandgym.providers.local.limits import create_limits
from sandgym.providers.local.runtime.supervisor import AGENT_STATE_FILE
from sandgym.providers.local.shell import LocalShell
from sandgym.providers.shell.client import AGENT_ROLE, REPLY_SECONDS
from sandgym.providers.shell.sandbox import make_in_place_sandbox

WEAKER_GUARANTEES = (
    "local sandboxes have a chroot and a user id each, and no namespaces: so no images, no network, not even loopback, "
    "and no root user, and the agent's processes are killed before grading (see docs/providers.md)"
)
# Python would otherwise run whatever the agent left in ~/.local.
START_GRADER = "export PYTHONNOUSERSITE=1"
CLEAR_GRADING_FOLDERS = (
    "{ chmod u+rwx /logs; chmod -R u+rwX /tests /logs/verifier; } 2>/dev/null; "
    "rm -rf /tests /logs/verifier && mkdir -p /logs/verifier"
)


class ChrootProvider(Provider):
    """Runs sandboxes on a copy of the host's tools, with what root may do in a default container."""

    def __init__(self, host: HostInfo) -> None:
        self._host = host
        self._launcher = Launcher()
        self._roots = Roots(self._launcher)

    def capabilities(self, spec: SandboxSpec) -> Capabilities:
        has_cpu_limit = "cpu" in self._host.cgroups
        return Capabilities(
            memory=True, processes=True, cpus=has_cpu_limit, streams=True, loopback=False, root_user=False
        )

    async def check(self, spec: SandboxSpec) -> list[str]:
        needs = {
            "an image": spec.has_image,
            f"network_mode '{min(spec.networks - {'no-network'}, default='')}'": spec.networks != {"no-network"},
            "a user other than root": spec.other_users,
            "keep_processes": spec.keep_processes,
        }
        if lacking := [need for need, is_needed in needs.items() if is_needed]:
            reason = self._host.namespace_problem or "provider.isolation is chroot"
            raise ConfigError(
                f"it needs {' and '.join(lacking)}, which local sandboxes lack without namespaces ({reason}): "
                f"{advise_on_namespaces()}"
            )
        for path in filter(is_copied, spec.hidden):
            raise ConfigError(f"{path} lies among the host's tools, where a chroot cannot hide its tests; move it")
        return [WEAKER_GUARANTEES, *await super().check(spec)]

    @asynccontextmanager
    async def open(self, spec: SandboxSpec) -> AsyncIterator[Sandbox]:
        workdir = spec.workdir or HOST_TOOLS_IMAGE.workdir
        async with AsyncExitStack() as stack:
            try:
                limits = await stack.enter_async_context(create_limits(self._host, spec, in_chroot=True))
                root = await stack.enter_async_context(self._roots.lend())
                launcher = await self._launcher.get_client()
                init = await launcher.connect("start_chroot_init", str(root.path), root.uid, descriptors=root.locks)
                stack.push_async_callback(init.close)
                supervisor = await limits.start_supervisor(init)
                stack.push_async_callback(supervisor.close)
                env = {**IMAGE_ENV, **HOST_TOOLS_IMAGE.env, **spec.env}
                await supervisor.call("start", workdir, env, limits.rlimits)
            except OSError as error:
                raise ProviderError(f"could not start a sandbox: {error}") from error
            roles = RoleSwitch(LocalShell(supervisor, workdir))
            yield make_in_place_sandbox(partial(RoleShell, roles, workdir), open_stream=roles.open_stream)
            if init.has_ended:  # since when no program has been able to open a file
                raise ProviderError(KILLED_FROM_OUTSIDE)

    async def sweep(self) -> list[str]:
        return await self._roots.sweep()

    async def close(self) -> None:
        await self._roots.close()
        await self._launcher.close()


class RoleSwitch:
    """Hands one supervisor from the agent to a grader and back."""

    def __init__(self, shell: LocalShell) -> None:
        self._shell = shell
        self._lock = asyncio.Lock()
        self._role: int | None = AGENT_ROLE  # None while it is nobody's
        self._grader_state_file = f"/dev/shm/.{secrets.token_hex(16)}"

    async def take(self, role: int) -> LocalShell:
        """Return the shell for `role`. If it was another's, every process is killed and the grading folders cleared."""
        async with self._lock:
            if role != self._role:
                await self._hand_over(role)
        return self._shell

    async def _hand_over(self, role: int) -> None:
        self._role = None
        earlier_state_file = self._grader_state_file
        self._grader_state_file = f"/dev/shm/.{secrets.token_hex(16)}"  # a name that the agent has never seen
        await self._shell.call("hand_over", self._grader_state_file)
        command = f"{START_GRADER}; cd {shlex.quote(self._shell.workdir)}; rm -f {earlier_state_file}; "
        result = await self._shell.exec(command + CLEAR_GRADING_FOLDERS, timeout=REPLY_SECONDS, limit=400)
        if result.exit_code:
            raise SandboxError(f"could not clear the sandbox for grading: {result.output.strip()}")
        if role == AGENT_ROLE:
            await self._shell.call("hand_over", AGENT_STATE_FILE)
        self._role = role

    @asynccontextmanager
    async def open_stream(self, target: str | int) -> AsyncIterator[Stream]:
        """Open a stream as the agent."""
        async with (await self.take(AGENT_ROLE)).open_stream(target) as stream:
            yield stream


@dataclass(frozen=True)
class RoleShell:
    """The Shell of one role. Each call first takes over the sandbox's one supervisor for that role."""

    switch: RoleSwitch
    workdir: str
    role: int

    async def exec(self, command: str, *, timeout: float | None = None, limit: int = OUTPUT_LIMIT) -> Result:
        return await (await self.switch.take(self.role)).exec(command, timeout=timeout, limit=limit)

    async def upload(self, files: Files, target: str) -> None:
        await (await self.switch.take(self.role)).upload(files, target)

    async def download(self, path: str, *, limit: int = DOWNLOAD_LIMIT) -> bytes | None:
        return await (await self.switch.take(self.role)).download(path, limit=limit)

    async def become(self, user: str | None) -> None:
        await (await self.switch.take(self.role)).become(user)
