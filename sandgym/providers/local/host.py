"""Finds out what this host allows local sandboxes, by trying it."""

import os
import platform
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from sandgym.errors import ConfigError
from sandgym.providers.local import cgroups
from sandgym.providers.local.id_map import IdMap, choose_id_map, find_spare_ids

CAPABILITY_NUMBERS = {
    "CHOWN": 0, "DAC_OVERRIDE": 1, "FOWNER": 3, "SETGID": 6, "SETUID": 7, "SYS_CHROOT": 18, "SYS_ADMIN": 21, "MKNOD": 27
}  # fmt: skip
CHROOT_CAPABILITIES = CAPABILITY_NUMBERS.keys() - {"SYS_ADMIN"}
CHROOT_MACHINES = "x86_64", "aarch64"
MIN_CHROOT_IDS = 20_000
APPARMOR_WRAPPER = Path("/usr/local/libexec/sandgym-userns")  # see apparmor.sh
# None of the host's variables reach the runtime, but some Pythons need this one to start.
RUNTIME_ENV = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}


@dataclass(frozen=True)
class HostInfo:
    """The kernel features and the privileges that local sandboxes can use on this machine."""

    capabilities: frozenset[str]
    namespace_problem: str | None
    """Why sandboxes cannot have namespaces, or None if they can."""
    chroot_problem: str | None
    id_map: IdMap | None
    counts_processes_per_namespace: bool
    cgroups: dict[str, cgroups.ParentCgroup]

    @property
    def has_several_users(self) -> bool:
        """Whether a sandbox in namespaces can have users besides root."""
        return self.id_map is not None and self.id_map.count > 1


@cache
def inspect_host() -> HostInfo:
    """Inspect this machine, once. Raise ConfigError unless it runs Linux."""
    if sys.platform != "linux":
        raise ConfigError(f"local sandboxes need Linux, and this is {platform.system()}; use provider=docker")
    capabilities = _read_capabilities()
    id_map = choose_id_map(can_set_ids=capabilities >= {"SETUID", "SETGID", "CHOWN"})
    namespace_problem = (
        _probe_namespaces() if id_map else "root may not take another user id, which a sandbox must have"
    )
    return HostInfo(
        capabilities=capabilities,
        namespace_problem=namespace_problem,
        chroot_problem=_find_chroot_problem(capabilities),
        id_map=None if namespace_problem else id_map,
        # Before Linux 5.14, RLIMIT_NPROC counts all of a user's processes, in the sandbox or not.
        counts_processes_per_namespace=_kernel_version() >= (5, 14),
        cgroups=cgroups.find_parents(),
    )


def runtime_argv() -> list[str]:
    """Return the command line of the runtime."""
    wrapper = [str(APPARMOR_WRAPPER)] if os.access(APPARMOR_WRAPPER, os.X_OK) else []
    return [*wrapper, sys.executable, "-I", "-S", "-Xutf8", str(Path(__file__).with_name("runtime") / "__main__.py")]


def _probe_namespaces() -> str | None:
    probe = subprocess.run([*runtime_argv(), "probe"], env=RUNTIME_ENV, capture_output=True, text=True)
    return (probe.stderr.strip().rpartition("\n")[2] or "the probe was killed") if probe.returncode else None


def _find_chroot_problem(capabilities: frozenset[str]) -> str | None:
    if os.geteuid() != 0:
        return "it needs root"
    if missing := CHROOT_CAPABILITIES - capabilities:
        return f"root lacks the capabilities {', '.join(sorted(missing))}"
    if len(find_spare_ids()) < MIN_CHROOT_IDS:
        return "there are too few user ids here"
    if platform.machine() not in CHROOT_MACHINES or _kernel_version() < (5, 9):
        return "it needs Linux 5.9, on x86-64 or ARM64"
    return None


def _read_capabilities() -> frozenset[str]:
    """Return those of this process's capabilities that matter here."""
    mask = int(re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())[0], 16)
    return frozenset(name for name, number in CAPABILITY_NUMBERS.items() if mask >> number & 1)


def _kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
