"""What each part of a local sandbox sees, as arguments to bubblewrap.

The holder has the host's tools at the root, and the sandbox's writable files at /box. The agent has /box as its
root. The grader has a root of its own with /box's entries bound into it one by one: if it shared the agent's root,
a leftover `rm -rf /tests` would detach its private folders.
"""

import os
import sys
from pathlib import Path

from sandgym.providers.base import SandboxSpec
from sandgym.providers.local.host import Host

HOME = "/root"
DEFAULT_WORKDIR = "/app"
EXTRAS = "/.sandgym"
ENV = {
    "PATH": f"{EXTRAS}/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": HOME,
    "LANG": "C.UTF-8",
}
# Python would otherwise run whatever the agent left in ~/.local.
GRADER_ENV = {"PYTHONNOUSERSITE": "1"}

TOOLS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
HOST_ETC = ("/etc/alternatives", "/etc/ld.so.cache")
OWN_ETC = {
    "passwd": f"root:x:0:0:root:{HOME}:/bin/bash\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "group": "root:x:0:\nnogroup:x:65534:\n",
    "hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
}
SYSTEM_PYTHON = Path("/usr/bin/python3")
RESERVED = (*TOOLS, EXTRAS, "/etc", "/proc", "/dev", "/tests", "/logs")


def holder(host: Host, spec: SandboxSpec) -> list[str]:
    args = [*_tools(), "--dir", f"{EXTRAS}/bin", "--dir", "/tmp"]
    if not Path(host.bwrap).is_relative_to("/usr"):  # as in a conda environment, which has its libraries too
        libraries = str(Path(host.bwrap).parents[1] / "lib")
        args += ["--ro-bind", host.bwrap, host.bwrap, "--ro-bind-try", libraries, libraries]
    for path in HOST_ETC:
        args += ["--ro-bind-try", path, path]
    if not SYSTEM_PYTHON.exists():
        args += ["--ro-bind", sys.base_prefix, f"{EXTRAS}/python"]
    # Bundled tasks live in this package, which may be installed under /usr or in that Python.
    for secret in (Path(__file__).resolve().parents[2], *spec.hidden):
        if secret.is_relative_to("/usr"):
            args += ["--tmpfs", str(secret), "--remount-ro", str(secret)]
        if not SYSTEM_PYTHON.exists() and secret.is_relative_to(sys.base_prefix):
            args += ["--tmpfs", f"{EXTRAS}/python/{secret.relative_to(sys.base_prefix)}"]
    return [*args, *_tmpfs(host, "/box", spec.storage_mb), "--proc", "/proc", "--dev", "/dev"]


def furnish(root: Path, workdir: str, owner: int) -> None:
    """Fill in the holder's `root` before anything runs in it. `owner` is the host's id for the sandbox's root."""
    (root / "etc").mkdir(exist_ok=True)
    for name, text in OWN_ETC.items():
        _write(root / "etc" / name, text, 0o644)
    for name in ("python", "python3"):
        shim = root / EXTRAS[1:] / "bin" / name
        if SYSTEM_PYTHON.exists():
            shim.symlink_to(SYSTEM_PYTHON)
        else:
            python = f"{EXTRAS}/python"
            _write(shim, f'#!/bin/sh\nLD_LIBRARY_PATH={python}/lib exec {python}/bin/python3 "$@"\n', 0o755)
    os.chmod(root / "etc", 0o755)
    for folder in (workdir, HOME, "/tmp", "/logs/agent", "/logs/artifacts", "/logs/verifier"):
        path = root / "box"
        for part in ("", *Path(folder).parts[1:]):
            path /= part
            path.mkdir(exist_ok=True)
            path.chmod(0o1777 if path == root / "box/tmp" else 0o755)
            if owner != os.geteuid():
                os.chown(path, owner, owner)


def agent(host: Host) -> list[str]:
    return ["--bind", "/box", "/", *_system(host)]


def grader(host: Host, spec: SandboxSpec, box: Path) -> list[str]:
    args = [*_tmpfs(host, "/", spec.storage_mb), "--dir", "/tests", "--dir", "/logs/verifier"]
    shared = [path for path in box.iterdir() if f"/{path.name}" not in RESERVED]
    if not (box / "logs").is_symlink():
        shared += [box / "logs/agent", box / "logs/artifacts"]
    for path in shared:
        inside = f"/{path.relative_to(box)}"
        args += (
            ["--symlink", os.readlink(path), inside] if path.is_symlink() else ["--bind-try", f"/box{inside}", inside]
        )
    return [*args, *_system(host)]


def _tools() -> list[str]:
    args = []
    for path in TOOLS:
        if os.path.islink(path):
            args += ["--symlink", os.readlink(path), path]
        elif os.path.isdir(path):
            args += ["--ro-bind", path, path]
    return args


def _system(host: Host) -> list[str]:
    devices = ["--dev", "/dev", *_tmpfs(host, "/dev/shm", 64), "--remount-ro", "/dev"]
    return [*_tools(), "--ro-bind", "/etc", "/etc", "--ro-bind", EXTRAS, EXTRAS, "--proc", "/proc", *devices]


def _tmpfs(host: Host, path: str, megabytes: int) -> list[str]:
    return [*(["--size", str(megabytes * 2**20)] if host.can_size_tmpfs else []), "--tmpfs", path]


def _write(path: Path, text: str, mode: int) -> None:
    path.write_text(text)
    path.chmod(mode)
