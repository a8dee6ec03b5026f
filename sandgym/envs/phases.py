"""Starting a task's sandbox, and switching its user and network between the phases of an episode."""

import asyncio
import shlex
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sandgym.envs.task import Healthcheck, Phase
from sandgym.errors import SandboxError, as_provider_error
from sandgym.providers.base import Files, Provider, Sandbox, SandboxSpec


class PhaseSwitcher:
    """Tracks a sandbox's current user and network, and changes them only when a phase needs different ones."""

    def __init__(self, sandbox: Sandbox, spec: SandboxSpec, user: str | None = None) -> None:
        self._sandbox = sandbox
        self._default_network = spec.network, spec.allowed_hosts
        self._network = self._default_network
        self._user = user

    async def switch(self, phase: Phase) -> None:
        """Give the sandbox's main shell the phase's user and network."""
        await self.switch_network(phase)
        if phase.user != self._user:
            await self._sandbox.become(phase.user)
            self._user = phase.user

    async def switch_network(self, phase: Phase) -> None:
        """Give the sandbox the phase's network, and leave its user as it is."""
        network, allowed_hosts = (phase.network, phase.allowed_hosts) if phase.network else self._default_network
        if (network, allowed_hosts) == self._network:
            return
        if allowed_hosts:
            await self._sandbox.connect(network, allowed_hosts)
        else:  # a provider with no allowlists need not take that argument
            await self._sandbox.connect(network)
        self._network = network, allowed_hosts


@asynccontextmanager
async def start_sandbox(
    provider: Provider, spec: SandboxSpec, files: Files, healthcheck: Healthcheck | None
) -> AsyncIterator[Sandbox]:
    """Open a sandbox, upload `files` to its working directory, and wait until it is healthy."""
    async with provider.open(spec) as sandbox:
        with as_provider_error():
            if files:
                await sandbox.upload(files, sandbox.workdir)
            await wait_until_healthy(sandbox, healthcheck)
        yield sandbox


async def run_task_command(sandbox: Sandbox, command: str, seconds: float) -> str | None:
    """Run a setup, hook or healthcheck command in a subshell. Returns why it failed, or None if it succeeded."""
    result = await sandbox.exec(
        f"(cd {shlex.quote(sandbox.workdir)} && bash -c {shlex.quote(command)})", timeout=seconds, limit=400
    )
    return f"exit code {result.exit_code}: {result.output.strip()}" if result.exit_code else None


async def wait_until_healthy(sandbox: Sandbox, healthcheck: Healthcheck | None) -> None:
    """Repeat the healthcheck until it passes. Raises SandboxError when its retries run out."""
    if healthcheck is None:
        return
    started_at = time.monotonic()
    failure_count = 0
    while failure := await run_task_command(sandbox, healthcheck.command, healthcheck.timeout):
        if time.monotonic() - started_at < healthcheck.start_seconds:
            await asyncio.sleep(healthcheck.start_interval)
            continue
        failure_count += 1
        if failure_count >= healthcheck.retries:
            raise SandboxError(f"the healthcheck failed with {failure}")
        await asyncio.sleep(healthcheck.interval)
