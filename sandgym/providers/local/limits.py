"""A sandbox's limits on memory, processes and CPU: cgroups where this user may make them, and else resource limits."""

import os
import resource
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass

from sandgym.providers.base import SandboxSpec
from sandgym.providers.local.cgroups import Cgroup
from sandgym.providers.local.client import Client
from sandgym.providers.local.host import HostInfo


@dataclass(frozen=True)
class Limits:
    """The cgroups and resource limits that a supervisor applies to each program that it starts."""

    cgroup: Cgroup
    rlimits: Mapping[int, int]

    async def start_supervisor(self, init: Client) -> Client:
        """Have an init start a supervisor whose programs join the cgroups."""
        with ExitStack() as stack:
            descriptors = []
            for path in self.cgroup.procs_files:
                descriptors.append(os.open(path, os.O_WRONLY))
                stack.callback(os.close, descriptors[-1])
            return await init.connect("start_supervisor", descriptors=descriptors)


@asynccontextmanager
async def create_limits(host: HostInfo, spec: SandboxSpec, *, in_chroot: bool = False) -> AsyncIterator[Limits]:
    """Yield the limits of a new sandbox, and remove its cgroups after the block."""
    rlimits = {}
    if "memory" not in host.cgroups:
        rlimits[resource.RLIMIT_DATA] = spec.memory_mb * 2**20
    if "pids" not in host.cgroups and (in_chroot or host.counts_processes_per_namespace):
        rlimits[resource.RLIMIT_NPROC] = spec.processes
    if in_chroot:
        rlimits[resource.RLIMIT_FSIZE] = spec.storage_mb * 2**20
    cgroup = Cgroup(host.cgroups, spec)
    try:
        cgroup.create()
        yield Limits(cgroup, {kind: _cap_at_own_limit(kind, int(value)) for kind, value in rlimits.items()})
    finally:
        await cgroup.remove()


def _cap_at_own_limit(kind: int, value: int) -> int:
    hard_limit = resource.getrlimit(kind)[1]
    return value if hard_limit == resource.RLIM_INFINITY else min(value, hard_limit)
