"""The `local` provider: sandboxes on this machine, in namespaces where it allows them, and otherwise in a chroot."""

import resource
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import PurePosixPath
from typing import ClassVar, Literal

from sandgym.errors import ConfigError, ProviderError
from sandgym.providers.base import Capabilities, Provider, Sandbox, SandboxSpec
from sandgym.providers.images.config import ImageConfig
from sandgym.providers.local import cgroups, mounts
from sandgym.providers.local.advice import advise_on_namespaces
from sandgym.providers.local.chroot.provider import ChrootProvider
from sandgym.providers.local.host import HostInfo, inspect_host
from sandgym.providers.local.namespaces import NamespaceProvider

Isolation = Literal["namespaces", "chroot"]

DESCRIPTORS_PER_SANDBOX = 4  # its init, its two supervisors, and a lock on its image
DESCRIPTORS_PER_NETWORK = 12  # slirp4netns's pipes, or the egress proxy's sockets
SPARE_DESCRIPTORS = 256
TRIAL_COMMAND = "cat <(echo started)"


class LocalProvider(Provider):
    """Runs sandboxes on this machine. `isolation` is `namespaces`, `chroot`, or `auto` for the first that works."""

    _proven_isolations: ClassVar[set[Isolation]] = set()  # with which a sandbox has started in this process

    def __init__(self, images: ImageConfig | None = None, isolation: str = "auto") -> None:
        self._host = inspect_host()
        self.isolation = _choose_isolation(self._host, isolation)
        self._provider: Provider
        if self.isolation == "namespaces":
            self._provider = NamespaceProvider(self._host, images or ImageConfig())
        else:
            self._provider = ChrootProvider(self._host)

    def capabilities(self, spec: SandboxSpec) -> Capabilities:
        return self._provider.capabilities(spec)

    def open(self, spec: SandboxSpec) -> AbstractAsyncContextManager[Sandbox]:
        return self._provider.open(spec)

    async def check(self, spec: SandboxSpec) -> list[str]:
        warnings = await self._provider.check(spec)
        if "memory" not in self._host.cgroups:
            warnings.append("this user cannot make a memory cgroup, so memory_mb limits each process, not their sum")
        if not spec.has_image and _is_system_path(spec.workdir or ""):
            raise ConfigError(f"workdir {spec.workdir} is a system folder in a task with no image; use /app")
        if self.isolation not in self._proven_isolations:
            await self._start_trial_sandbox()
            self._proven_isolations.add(self.isolation)
        return warnings

    async def plan(self, specs: Sequence[SandboxSpec], concurrency: int) -> None:
        """Raise the limit on open files to fit `concurrency` sandboxes. Most systems start it at 1,024."""
        has_network = any(spec.networks != {"no-network"} for spec in specs)
        needed = (DESCRIPTORS_PER_SANDBOX + has_network * DESCRIPTORS_PER_NETWORK) * concurrency + SPARE_DESCRIPTORS
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if needed > hard:
            raise ConfigError(
                f"concurrency: {concurrency} sandboxes need {needed} open files, and `ulimit -Hn` allows {hard}"
            )
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, 4 * needed), hard), hard))  # streams need more
        await self._provider.plan(specs, concurrency)

    async def fetch_image(self, spec: SandboxSpec) -> None:
        await self._provider.fetch_image(spec)

    async def sweep(self) -> list[str]:
        return [*cgroups.sweep(self._host.cgroups), *await self._provider.sweep()]

    async def close(self) -> None:
        await self._provider.close()

    async def _start_trial_sandbox(self) -> None:
        try:
            async with self._provider.open(SandboxSpec()) as sandbox:
                result = await sandbox.exec(TRIAL_COMMAND, timeout=60)
            problem = None if result.output == "started\n" else f"its shell said {result.output[-200:]!r}"
        except ProviderError as error:
            problem = str(error)
        if problem:
            raise ConfigError(f"local sandboxes cannot start ({problem}): {advise_on_namespaces()}")


def _choose_isolation(host: HostInfo, wanted: str) -> Isolation:
    problems: dict[Isolation, str | None] = {"namespaces": host.namespace_problem, "chroot": host.chroot_problem}
    if wanted not in ("auto", *problems):
        raise ConfigError(f"provider.isolation: '{wanted}' is not auto, namespaces or chroot")
    candidates = [isolation for isolation in problems if wanted in ("auto", isolation)]
    for isolation in candidates:
        if not problems[isolation]:
            return isolation
    reasons = "; ".join(f"no {isolation}, as {problems[isolation]}" for isolation in candidates)
    raise ConfigError(f"this host cannot isolate local sandboxes ({reasons}): {advise_on_namespaces()}")


def _is_system_path(path: str) -> bool:
    """Return whether `path` lies in a folder that is read-only or private in a sandbox with no image."""
    return any(PurePosixPath(path).is_relative_to(folder) for folder in mounts.PRIVATE_PATHS + mounts.HOST_PATHS)
