"""Plans which files each part of a sandbox in namespaces sees, as steps of `runtime/filesystem.py`.

The launcher has the host's tools at its root. An init adds the sandbox's writable files at /box: an overlay on the
image, or with no image a tmpfs. The agent has /box as its root. The grader has a root of its own with /box's entries
bound into it one by one: if it shared the agent's root, a leftover `rm -rf /tests` would detach its private folders.
"""

import os
import sys
from pathlib import Path

from sandgym.providers.base import SandboxSpec
from sandgym.providers.local import host_tools
from sandgym.providers.local.host_tools import EXTRAS, HOST_ETC, OWN_PYTHON, TOOLS
from sandgym.providers.local.runtime.filesystem import Step

SANDBOX_ROOT = "/box"
GRADER_ROOT = "/grader"
SCRATCH = "/scratch"  # every sandbox's writable layer is there, so an init hides it once it has its own
LAYERS = "/l"
MOUNTS = "/mounts"  # under which the launcher has a spec's `mounts`
LAYER = "/layer"
DEVICES = "null", "zero", "full", "random", "urandom", "tty"
DEVICE_LINKS = {
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "fd": "/proc/self/fd",
    "ptmx": "pts/ptmx",
}
PRIVATE_PATHS = ("/proc", "/dev", "/tests", "/logs")
HOST_PATHS = (*TOOLS, EXTRAS, "/etc")
SHARED_MEMORY_MB = 64
PROTECT_SYSCTLS = "protect", "/proc/sys"  # or a low pid_max would keep the supervisor from starting a shell


def plan_launcher_root(folders: dict[str, Path]) -> tuple[dict[str, str], list[Step]]:
    """Return the host's files that the launcher's root has, by path, and the steps that complete that root.

    All are read-only but the devices, and SCRATCH if it is among `folders`.
    """
    read_only = {path: path for path in TOOLS if os.path.isdir(path) and not os.path.islink(path)}
    read_only |= {path: path for path in HOST_ETC if os.path.exists(path)}
    read_only |= {path: str(folder) for path, folder in folders.items() if path != SCRATCH}
    if not host_tools.has_system_python():
        read_only[OWN_PYTHON] = sys.base_prefix
    # The kernel mounts a new /proc only where a whole one is already in sight.
    writable = {path: path for path in ("/proc", *(f"/dev/{name}" for name in DEVICES)) if os.path.exists(path)}
    writable |= {path: str(folder) for path, folder in folders.items() if path == SCRATCH}

    steps: list[Step] = [("make_read_only", *read_only)]
    own_folders = SANDBOX_ROOT, GRADER_ROOT, LAYER, "/etc", f"{EXTRAS}/bin", "/dev/pts", "/dev/shm"
    steps += [("make_folder", path) for path in own_folders]
    steps += [("link", path, os.readlink(path)) for path in TOOLS if os.path.islink(path)]
    steps += [("link", f"/dev/{name}", destination) for name, destination in DEVICE_LINKS.items()]
    etc = host_tools.NETWORK_ETC | host_tools.make_users_etc(0)
    steps += [("write_file", f"/etc/{name}", text) for name, text in etc.items()]
    return read_only | writable, [*steps, *host_tools.plan_python_commands(""), ("freeze", "/")]


def plan_host_tools_init(spec: SandboxSpec, workdir: str, *, empty: bool) -> list[Step]:
    """Return the steps of the init of a sandbox with no image. With `empty`, a snapshot is to be unpacked in /box."""
    steps: list[Step] = [_mount_tmpfs(SANDBOX_ROOT, spec.storage_mb)]
    # Bundled tasks live in this package, which may be installed under /usr or in our own Python.
    for hidden_path in (host_tools.PACKAGE_DIR, *spec.hidden):
        steps += [("hide", path) for path in host_tools.find_paths_inside(hidden_path)]
    if not empty:
        steps.append(("make_folder", f"{SANDBOX_ROOT}/tmp", 0o1777))
        folders = workdir, "/root", "/logs/agent", "/logs/artifacts", "/logs/verifier"
        steps += [("make_folder", SANDBOX_ROOT + folder) for folder in folders]
    return steps


def plan_agent_root(spec: SandboxSpec) -> list[Step]:
    """Return the steps that take a supervisor into the agent's root."""
    steps = _plan_system_mounts(SANDBOX_ROOT, spec)
    if spec.has_image:  # as under Docker, a service may take port 80 as any user
        steps.append(("set_sysctl", "/proc/sys/net/ipv4/ip_unprivileged_port_start", "0"))
    return [*steps, PROTECT_SYSCTLS]


def plan_grader_root(spec: SandboxSpec) -> list[Step]:
    """Return the steps that take a supervisor into a grader's root."""
    unshared = PRIVATE_PATHS if spec.has_image else (*PRIVATE_PATHS, *HOST_PATHS)
    return [
        _mount_tmpfs(GRADER_ROOT, spec.storage_mb),
        ("make_folder", f"{GRADER_ROOT}/tests"),
        ("make_folder", f"{GRADER_ROOT}/logs/verifier", 0o777),
        ("share_entries", GRADER_ROOT, SANDBOX_ROOT, None, [path[1:] for path in unshared]),
        ("share_entries", f"{GRADER_ROOT}/logs", f"{SANDBOX_ROOT}/logs", ["agent", "artifacts"]),
        *_plan_system_mounts(GRADER_ROOT, spec),
        PROTECT_SYSCTLS,
    ]


def _plan_system_mounts(root: str, spec: SandboxSpec) -> list[Step]:
    """Return the last steps into the agent's root or a grader's."""
    steps: list[Step] = [
        ("mount", f"{root}/proc", "proc"),
        ("bind", f"{root}/dev", "/dev"),
        ("mount", f"{root}/dev/pts", "devpts", "newinstance,ptmxmode=0666,mode=620"),
        _mount_tmpfs(f"{root}/dev/shm", SHARED_MEMORY_MB, mode="1777"),
    ]
    steps += [("bind", root + target, MOUNTS + target) for target in spec.mounts]
    if not spec.has_image:
        steps.append(("share_entries", root, "/", [path[1:] for path in HOST_PATHS]))
    return [*steps, ("enter", root)]


def _mount_tmpfs(path: str, megabytes: int, mode: str = "755") -> Step:
    return "mount", path, "tmpfs", f"size={megabytes}m,mode={mode}"
