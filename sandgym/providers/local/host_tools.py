"""What a sandbox with no image has of the host's: its programs, a Python, and a minimal /etc."""

import sys
from pathlib import Path

from sandgym.providers.base import DEFAULT_WORKDIR
from sandgym.providers.images.builders import Image
from sandgym.providers.local.runtime.filesystem import Step

PACKAGE_DIR = Path(__file__).resolve().parents[2]  # sandgym/
EXTRAS = "/.sandgym"
OWN_PYTHON = f"{EXTRAS}/python"
SYSTEM_PYTHON = Path("/usr/bin/python3")
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
IMAGE_ENV = {"PATH": PATH, "HOME": "/root"}
HOST_TOOLS_IMAGE = Image("", {"PATH": f"{EXTRAS}/bin:{PATH}", "LANG": "C.UTF-8"}, DEFAULT_WORKDIR, "", [])

TOOLS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
HOST_ETC = ("/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl/certs")
NETWORK_ETC = {
    "hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
    "hostname": "sandbox\n",
    "resolv.conf": "nameserver 10.0.2.3\n",  # slirp4netns answers there
}


def has_system_python() -> bool:
    """Return whether the host's tools include a Python. If not, sandboxes get the one that runs sandgym."""
    return SYSTEM_PYTHON.exists()


def make_users_etc(uid: int) -> dict[str, str]:
    """Return the files of /etc that name the sandbox's user and group, both numbered `uid`, root."""
    return {
        "passwd": f"root:x:{uid}:{uid}:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/:/bin/false\n",
        "group": f"root:x:{uid}:\nnogroup:x:65534:\n",
    }


def plan_python_commands(root: str) -> list[Step]:
    """Return the steps that create `python` and `python3` in the sandbox root `root`."""
    paths = [f"{root}{EXTRAS}/bin/{name}" for name in ("python", "python3")]
    if has_system_python():
        return [("link", path, str(SYSTEM_PYTHON)) for path in paths]
    script = f'#!/bin/sh\nLD_LIBRARY_PATH={OWN_PYTHON}/lib exec {OWN_PYTHON}/bin/python3 "$@"\n'
    return [("write_file", path, script, 0o755) for path in paths]


def find_paths_inside(host_path: Path) -> list[str]:
    """Return the paths at which a sandbox would see a file of the host's. Mostly there is none."""
    paths = [str(host_path)] if host_path.is_relative_to("/usr") else []
    if host_path.is_relative_to(sys.base_prefix) and not has_system_python():
        paths.append(f"{OWN_PYTHON}/{host_path.relative_to(sys.base_prefix)}")
    return paths
