"""Implements Harbor's environment interface on a sandgym sandbox."""

import asyncio
import json
import posixpath
import re
import secrets
import shlex
import stat
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities

from sandgym.envs.datasets.harbor import COMPOSE_FILES
from sandgym.errors import ProviderError, SandboxError
from sandgym.plugins import Choice
from sandgym.providers.base import ROOT_USERS, Executable, Sandbox, SandboxSpec
from sandgym.providers.images.config import ImageConfig
from sandgym.providers.router import Router
from sandgym.utils.aio import run_shielded

MAX_OUTPUT_BYTES = 2**25
MAX_FILE_BYTES = 2**30
KILLED_EXIT_CODE = 137

ProviderKey = tuple[asyncio.AbstractEventLoop, str]
"""An event loop, and a provider's settings as JSON."""

# Trials share a provider, so that images are built once and VMs are reused. Each has a task that closes it.
_providers: dict[ProviderKey, tuple[Router, asyncio.Task[None]]] = {}


class _Environment(BaseEnvironment):  # type: ignore[misc]
    """A Harbor environment on the sandgym provider that a subclass names. Harbor's base class documents its methods."""

    provider: ClassVar[str]
    _box: Sandbox

    def __init__(
        self,
        *args: Any,
        images: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """Take Harbor's arguments, and also sandgym's `images` section and the provider's `options`."""
        self._choice = Choice.parse({**(options or {}), "name": self.provider}, "options")
        self._images = ImageConfig.parse(images or {}, "images")
        self._stack = AsyncExitStack()
        self._shell_lock = asyncio.Lock()  # a sandbox has one shell, which runs as one user at a time
        self._shell_user: str | None = None
        super().__init__(*args, **kwargs)

    @classmethod
    def type(cls) -> str:
        return f"sandgym-{cls.provider}"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        kinds = "hostnames", "wildcard_hostnames", "ipv4_addresses", "ipv6_addresses", "ipv4_cidrs", "ipv6_cidrs"
        names = "network_allowlist", *(f"network_allowlist_{kind}" for kind in kinds)
        allowlists = dict.fromkeys(names, self.provider == "local")
        return EnvironmentCapabilities(disable_internet=True, dynamic_network_policy=True, **allowlists)

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    def _validate_definition(self) -> None:
        if any((self.environment_dir / name).exists() for name in COMPOSE_FILES):
            raise ValueError(f"{self.type()} cannot run a compose file; use Harbor's docker environment")
        if any(mount["type"] == "bind" for mount in self._host_mounts):
            raise ValueError(f"{self.type()} mounts nothing of the host's")

    async def start(self, force_build: bool) -> None:
        """Open a sandbox for the task. Its image is built from a Dockerfile if it names none, or on `force_build`."""
        task = self.task_env_config
        provider = await self._get_shared_provider()
        build_context = self.environment_dir if (self.environment_dir / "Dockerfile").exists() else None
        image = None if build_context and force_build else task.docker_image
        network = self.network_policy.network_mode.value
        spec = SandboxSpec(
            image=image,
            build=None if image else build_context,
            build_seconds=task.build_timeout_sec,
            workdir=task.workdir,
            env=self._startup_env(),
            network=network,
            allowed_hosts=tuple(self.network_policy.allowed_hosts),
            other_networks=frozenset(policy.network_mode.value for policy in self._phase_network_policies) - {network},
            cpus=self._effective_cpus,
            memory_mb=self._effective_memory_mb or SandboxSpec.memory_mb,
            storage_mb=task.storage_mb or SandboxSpec.storage_mb,
            hidden=(self.environment_dir.resolve().parent,),
        )
        for warning in await provider.check(spec):
            self.logger.debug(warning)
        self._box = await self._stack.enter_async_context(provider.open(spec))
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        if not build_context and self.environment_dir.is_dir() and self._enable_environment_dir_upload:
            await self.upload_dir(self.environment_dir, self._box.workdir)

    @asynccontextmanager
    async def attach_sandbox(self, sandbox: Sandbox, user: str | None) -> AsyncIterator[None]:
        """Use an episode's open sandbox instead of `start` and `stop`. Its shell is `user`'s, before and after."""
        self._box = sandbox
        self._shell_user = user
        self.default_user = user
        try:
            yield
        finally:
            await run_shielded(self._switch_user(user))

    async def _switch_user(self, user: str | None) -> None:
        """Make the sandbox's shell run as `user`, unless it already does."""
        if user != self._shell_user:
            self._shell_user = ""  # matches no user, so that after a failure the next call switches again
            await self._box.become(user)
            self._shell_user = user

    async def stop(self, delete: bool) -> None:
        """Close the sandbox, which always deletes it."""
        await run_shielded(self._stack.aclose())

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Run a command in a fresh process, as Harbor expects, with its stderr merged into its stdout."""
        marker = secrets.token_hex(16)  # ends the command's output, and comes with its exit code
        user = self._resolve_user(user)
        variables = [f"{name}={value}" for name, value in (self._merge_env(env) or {}).items()]
        argv = ["env", *variables, "bash", "-c", command]
        script = f"cd -- {shlex.quote(cwd or self._box.workdir)} && {shlex.join(argv)}"
        # What its background jobs print later must not turn up in another command's output.
        script = (
            f"( ( ({script}); printf '\\n{marker} %d\\n' $?) 2>&1 | (sed '/^{marker} /q'; cat <&0 &>/dev/null &); :)"
        )
        async with self._shell_lock:
            await self._switch_user(_normalize_user(user))
            result = await self._box.exec(script, timeout=timeout_sec, limit=MAX_OUTPUT_BYTES)
        if result.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        ending = re.search(rf"\n{marker} (\d+)\n", result.output)
        if not ending:
            return ExecResult(stdout=result.output, stderr=None, return_code=KILLED_EXIT_CODE)
        return ExecResult(stdout=result.output[: ending.start()], stderr=None, return_code=int(ending[1]))

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        data = await asyncio.to_thread(Path(source_path).read_bytes)
        folder, name = posixpath.split(target_path)
        is_executable = Path(source_path).stat().st_mode & stat.S_IXUSR
        content = Executable(data) if is_executable else data
        await self._box.upload({name or Path(source_path).name: content}, folder or ".")

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._box.upload(Path(source_dir), target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        data = await self._box.download(source_path, limit=MAX_FILE_BYTES)
        if data is None:
            raise SandboxError(f"there is no file {source_path}")
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        await asyncio.to_thread(Path(target_path).write_bytes, data)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        # Harbor's own method packs it with tar, and unpacks nothing that leads out of the target.
        await self.download_dir_with_exclusions(source_dir=source_dir, target_dir=target_dir, exclude=[])

    async def _apply_network_policy(self, network_policy: Any) -> None:
        await self._box.connect(network_policy.network_mode.value, tuple(network_policy.allowed_hosts))

    async def _get_shared_provider(self) -> Router:
        """Return this event loop's provider with these settings, and start it if this is the first trial."""
        key = asyncio.get_running_loop(), json.dumps([self._choice.model_dump(), self._images.model_dump()])
        if key not in _providers:
            provider = Router(self._choice, self._images)
            _providers[key] = provider, asyncio.create_task(_close_at_loop_end(provider, key))
            await provider.check(SandboxSpec())
            with suppress(ProviderError):
                await provider.sweep()
        return _providers[key][0]


def _normalize_user(user: str | int | None) -> str | None:
    """Return a user's name or id as a string, with one spelling for root."""
    if user is None:
        return None
    return "root" if str(user) in ROOT_USERS else str(user)


async def _close_at_loop_end(provider: Router, key: ProviderKey) -> None:
    """Close a shared provider when this task is cancelled.

    Harbor does not tell an environment that its job has ended, but `asyncio.run` cancels this task and waits for it.
    """
    try:
        await asyncio.Event().wait()
    finally:
        del _providers[key]
        await provider.close()


class LocalEnvironment(_Environment):
    """Runs Harbor's trials in sandgym's local sandboxes."""

    provider = "local"


class BoatEnvironment(_Environment):
    """Runs Harbor's trials in sandboxes on Boat VMs."""

    provider = "boat"
