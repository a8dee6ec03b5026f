"""Copies the host's tools into the template that every chroot is hard-linked to.

Links to the host's own files would do only if none of them were writable by others, which images do not promise.
"""

import hashlib
import os
import shutil
import stat
import sys
from fnmatch import fnmatch
from pathlib import Path

from sandgym.providers.local import host_tools
from sandgym.providers.local.host_tools import EXTRAS, HOST_ETC, OWN_PYTHON, PACKAGE_DIR, TOOLS
from sandgym.providers.local.runtime import filesystem
from sandgym.providers.local.runtime.proc_emulation import (
    PLACEHOLDER_PROCESS,
    PROCESS_FILES,
    STANDARD_STREAMS,
    SYSTEM_FILES,
)

VERSION = 1  # of what a template holds
PREFIX_FOLDERS = "bin", "sbin", "lib", "lib32", "lib64", "libx32", "libexec", "include", "share"
# A GPU image has many gigabytes of these, and a task with no image can rely on none of them.
SKIPPED = (
    *(f"/usr*/share/{name}" for name in ("doc", "man", "info", "locale", "icons", "fonts")),
    *("*/site-packages", "/usr/local/*/dist-packages", "*/libcuda*", "*/libcudnn*", "*/libnv*", "*/libnccl*"),
    *("*/libcublas*", "*/libmkl*", "*/python3*/test"),
)
MAX_FILE_BYTES = 128 * 2**20
DEVICES = {"null": (1, 3), "zero": (1, 5), "full": (1, 7), "random": (1, 8), "urandom": (1, 9)}
DESCRIPTOR_PLACEHOLDERS = 64  # bash counts down from 63 for `<(...)`


def list_sources() -> dict[str, Path]:
    """Return the host's files and folders that a template has, by their path in it."""
    paths = [f"{prefix}/{name}" for prefix in ("/usr", "/usr/local") for name in PREFIX_FOLDERS]
    sources = {path: Path(path) for path in (*paths, *(path for path in TOOLS if path != "/usr"), *HOST_ETC)}
    if not host_tools.has_system_python():
        prefix = Path(sys.base_prefix)
        for path in (*prefix.glob("bin/python3*"), *prefix.glob("lib/python3*"), *prefix.glob("lib/*.so*")):
            sources[f"{OWN_PYTHON}/{path.relative_to(prefix)}"] = path
    return {path: source for path, source in sources.items() if os.path.lexists(source)}


def compute_key() -> str:
    """Return a name for the template, which changes when a package manager changes the host's tools."""
    times = [(path, source.lstat().st_mtime_ns) for path, source in list_sources().items()]
    return hashlib.sha256(repr((VERSION, str(PACKAGE_DIR), times)).encode()).hexdigest()[:16]


def is_copied(host_path: Path) -> bool:
    """Return whether a template has a copy of one of the host's files."""
    if not host_tools.find_paths_inside(host_path) or any(map(_is_skipped, (host_path, *host_path.parents))):
        return False
    return any(host_path.is_relative_to(source) for source in list_sources().values())


def build_template(root: Path) -> None:
    """Fill the new folder `root`. Only the real root can write to any of it."""
    for path, source in list_sources().items():
        target = Path(f"{root}{path}")
        target.parent.mkdir(parents=True, exist_ok=True)
        _copy(source, target)
    for folder in (f"{EXTRAS}/bin", "/etc", "/dev/fd", f"/proc/{PLACEHOLDER_PROCESS}", "/proc/sys/kernel"):
        os.makedirs(f"{root}{folder}", exist_ok=True)
    filesystem.apply(host_tools.plan_python_commands(str(root)))
    (root / "etc/hosts").write_text(host_tools.NETWORK_ETC["hosts"])
    for name in (*SYSTEM_FILES, *(f"{PLACEHOLDER_PROCESS}/{name}" for name in PROCESS_FILES)):
        (root / "proc" / name).touch()
    for folder, subfolders, names in os.walk(root):
        for path in (f"{folder}/{name}" for name in (*subfolders, *names)):
            if not stat.S_ISLNK(mode := os.lstat(path).st_mode):
                os.chmod(path, 0o755 if mode & stat.S_IXUSR else 0o644)
    # Opening a socket fails at once, if `proc_emulation.py` ever lets such a call through.
    placeholders = [*STANDARD_STREAMS, *(f"/dev/fd/{number}" for number in range(DESCRIPTOR_PLACEHOLDERS))]
    nodes = dict.fromkeys(placeholders, (stat.S_IFSOCK, 0))
    nodes |= {f"/dev/{name}": (stat.S_IFCHR, os.makedev(*numbers)) for name, numbers in DEVICES.items()}
    for path, (kind, device) in nodes.items():
        os.mknod(f"{root}{path}", kind, device)
        os.chmod(f"{root}{path}", 0o666)


def _is_skipped(path: Path) -> bool:
    return path == PACKAGE_DIR or any(fnmatch(str(path), pattern) for pattern in SKIPPED)


def _copy(source: Path, target: Path) -> None:
    """Copy a file or a folder, less what is skipped or closed to other users."""
    status = source.lstat()
    if _is_skipped(source) or not status.st_mode & stat.S_IROTH:
        return
    if stat.S_ISLNK(status.st_mode):
        target.symlink_to(source.readlink())
    elif stat.S_ISDIR(status.st_mode):
        target.mkdir()
        for entry in source.iterdir():
            _copy(entry, target / entry.name)
    elif stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE_BYTES:
        shutil.copyfile(source, target)
        os.chmod(target, status.st_mode & 0o755)
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))  # or Python would distrust its bytecode
