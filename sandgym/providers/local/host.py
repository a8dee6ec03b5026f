"""What this machine offers to local sandboxes, and how to mend what it lacks."""

import os
import platform
import pwd
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from sandgym.errors import ConfigError
from sandgym.providers.local import cgroups

INSTALL_BUBBLEWRAP = "install the bubblewrap package (Debian and Ubuntu: sudo apt-get install bubblewrap)"

# Settings that forbid user namespaces, each with the value that does and one that does not.
NAMESPACE_SWITCHES = {
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "user.max_user_namespaces": ("0", "15000"),
}


@dataclass(frozen=True)
class Host:
    bwrap: str
    version: str
    is_root: bool
    can_size_tmpfs: bool
    counts_processes_apart: bool
    cgroups: dict[str, cgroups.Parent]
    subordinate_ids: tuple[int, int] | None
    """The first user id and group id that an ordinary user may give to a sandbox's other users."""

    @property
    def has_several_users(self) -> bool:
        return self.is_root or self.subordinate_ids is not None


@cache
def inspect_host() -> Host:
    if sys.platform != "linux":
        raise ConfigError(f"local sandboxes need Linux, and this is {platform.system()}; use provider=docker")
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise ConfigError(f"local sandboxes need bwrap, which is not on PATH: {INSTALL_BUBBLEWRAP}")
    if not shutil.which("nsenter"):
        raise ConfigError("local sandboxes need nsenter, which is not on PATH: install the util-linux package")
    version = subprocess.run([bwrap, "--version"], capture_output=True, text=True).stdout.strip()
    return Host(
        bwrap=os.path.realpath(bwrap),
        version=version,
        is_root=os.geteuid() == 0,
        can_size_tmpfs=_numbers(version.rpartition(" ")[2]) >= (0, 7),
        # Before Linux 5.14, RLIMIT_NPROC counts all of a user's processes, in the sandbox or not.
        counts_processes_apart=_numbers(platform.release()) >= (5, 14),
        cgroups=cgroups.find_parents(),
        subordinate_ids=_subordinate_ids(),
    )


def _subordinate_ids() -> tuple[int, int] | None:
    if os.geteuid() == 0 or not (shutil.which("newuidmap") and shutil.which("newgidmap")):
        return None
    with suppress(OSError, KeyError, ValueError, StopIteration):
        names = pwd.getpwuid(os.geteuid()).pw_name, str(os.geteuid())
        firsts = []
        for file in ("/etc/subuid", "/etc/subgid"):
            ranges = (line.split(":") for line in Path(file).read_text().split() if line.count(":") == 2)
            firsts.append(next(int(first) for name, first, count in ranges if name in names and int(count) >= 65535))
        return firsts[0], firsts[1]
    return None


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdigit())


def namespace_advice(sysctl: Path = Path("/proc/sys")) -> str:
    """The likely cure when bubblewrap is installed but cannot start a sandbox."""
    for name, (forbidding, allowing) in NAMESPACE_SWITCHES.items():
        switch = sysctl / name.replace(".", "/")
        if switch.exists() and switch.read_text().strip() == forbidding:
            return f"user namespaces are restricted; allow them with: sudo sysctl -w {name}={allowing}"
    return "the host must allow user namespaces; a container needs --privileged for that"
