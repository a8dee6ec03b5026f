"""Limits a sandbox as a whole with control groups, where this user may create them."""

import asyncio
import itertools
import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sandgym.providers.base import SandboxSpec
from sandgym.utils.aio import run_shielded
from sandgym.utils.owner import is_dead, owner_label

CONTROLLERS = ("memory", "pids", "cpu")
CPU_PERIOD = 100_000
_counter = itertools.count()


@dataclass(frozen=True)
class ParentCgroup:
    """A cgroup under which sandboxes' cgroups can be created."""

    path: Path
    unified: bool  # cgroup v2

    @property
    def procs_file(self) -> str:
        """The name of the file to which a process writes in order to join a cgroup."""
        # On v1, a thread that moves itself skips a kernel-wide lock that costs milliseconds.
        return "cgroup.procs" if self.unified else "tasks"


def find_parents() -> dict[str, ParentCgroup]:
    """Return a parent cgroup for each controller that this process can use."""
    root = Path("/sys/fs/cgroup")
    current_paths = {}
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, names, path = line.split(":", 2)
            current_paths.update(dict.fromkeys(names.split(","), path.lstrip("/")))
    parents = {
        name: ParentCgroup(root / name / current_paths[name], False) for name in CONTROLLERS if name in current_paths
    }
    if not parents and "" in current_paths:
        # A v2 group that holds processes cannot limit children, so take the nearest ancestor that does.
        for ancestor in (Path(current_paths[""]), *Path(current_paths[""]).parents):
            with suppress(OSError):
                enabled = (root / ancestor / "cgroup.subtree_control").read_text().split()
                if "memory" in enabled:
                    parents = {name: ParentCgroup(root / ancestor, True) for name in CONTROLLERS if name in enabled}
                    break
    usable = {parent for parent in set(parents.values()) if _can_join(parent)}
    return {name: parent for name, parent in parents.items() if parent in usable}


def _new_name() -> str:
    return f"sandgym-{owner_label()}-{next(_counter)}"


def _can_join(parent: ParentCgroup) -> bool:
    """Test whether this user can create a cgroup under `parent` and move a process into it."""
    probe = parent.path / _new_name()
    try:
        probe.mkdir()
    except OSError:
        return False
    try:
        join = ["/bin/sh", "-c", 'echo 0 >"$0"', str(probe / parent.procs_file)]
        return subprocess.run(join, capture_output=True).returncode == 0
    finally:
        probe.rmdir()


def sweep(parents: dict[str, ParentCgroup]) -> list[str]:
    """Remove the empty groups that killed owners left."""
    removed = []
    for parent in set(parents.values()):
        for group in parent.path.glob("sandgym-*"):
            if is_dead(group.name.split("-")[1]):
                with suppress(OSError):
                    group.rmdir()
                    removed.append(f"cgroup {group}")
    return removed


class Cgroup:
    """The cgroups of one sandbox. A process joins them by writing 0 to each of `procs_files`."""

    def __init__(self, parents: dict[str, ParentCgroup], spec: SandboxSpec) -> None:
        self._spec = spec
        self._name = _new_name()
        self._parents = {name: parent for name, parent in parents.items() if name != "cpu" or spec.cpus}
        self.procs_files = sorted(
            {f"{parent.path}/{self._name}/{parent.procs_file}" for parent in self._parents.values()}
        )

    def create(self) -> None:
        """Create the cgroups and set their limits."""
        for controller, parent in self._parents.items():
            group = f"{parent.path}/{self._name}"
            with suppress(FileExistsError):  # on v2, one group has all the controllers
                os.mkdir(group)
            for file, value in self._limits(controller, parent.unified).items():
                is_swap_limit = "sw" in file
                if not is_swap_limit or os.path.exists(f"{group}/{file}"):  # swap accounting is optional
                    with open(f"{group}/{file}", "wb", buffering=0) as limit:
                        limit.write(str(value).encode())

    async def remove(self) -> None:
        """Remove the cgroups, retrying for about four seconds."""
        if not self._try_to_remove():
            await run_shielded(self._keep_removing())

    async def _keep_removing(self) -> None:
        for attempt in range(12):  # the last processes may still be exiting
            await asyncio.sleep(0.001 * 2**attempt)
            if self._try_to_remove():
                return

    def _try_to_remove(self) -> bool:
        for procs_file in self.procs_files:
            with suppress(OSError):
                os.rmdir(os.path.dirname(procs_file))
        return not any(map(os.path.exists, self.procs_files))

    def _limits(self, controller: str, unified: bool) -> dict[str, int | str]:
        """Return the value to write to each of a controller's limit files."""
        memory_bytes = self._spec.memory_mb * 2**20
        cpu_quota = max(1000, int((self._spec.cpus or 0) * CPU_PERIOD))
        match controller, unified:
            case "memory", True:
                return {"memory.max": memory_bytes, "memory.swap.max": 0}
            case "memory", False:
                return {"memory.limit_in_bytes": memory_bytes, "memory.memsw.limit_in_bytes": memory_bytes}
            case "cpu", True:
                return {"cpu.max": f"{cpu_quota} {CPU_PERIOD}"}
            case "cpu", False:
                return {"cpu.cfs_period_us": CPU_PERIOD, "cpu.cfs_quota_us": cpu_quota}
        return {"pids.max": self._spec.processes}
