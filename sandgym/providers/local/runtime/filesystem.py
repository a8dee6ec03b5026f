"""Builds a root file system in a mount namespace. A step is the name of one of these functions, and its arguments."""

import codecs
import errno
import os
import stat
from collections.abc import Sequence
from contextlib import suppress

from sandgym.providers.local.runtime import linux
from sandgym.providers.local.runtime.files import make_folders

MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_NOEXEC = 8
MS_REMOUNT = 32
MS_BIND = 0x1000
MS_REC = 0x4000
MS_PRIVATE = 0x40000
MNT_DETACH = 2

MAX_SHARED_ENTRIES = 2000
FLAGS_BY_TYPE = {"proc": MS_NOSUID | MS_NODEV | MS_NOEXEC, "devpts": MS_NOSUID | MS_NOEXEC}

Step = tuple[object, ...]


def apply(steps: Sequence[Step]) -> None:
    """Take each step in turn."""
    for name, *arguments in steps:
        globals()[str(name)](*arguments)


def make_folder(path: str, mode: int = 0o755) -> None:
    """Create a folder, with any parents that it lacks, unless the path is taken."""
    try:
        os.mkdir(path)
    except FileExistsError:
        return
    except FileNotFoundError:
        make_folders(path)
    if mode != 0o755:
        os.chmod(path, mode)


def write_file(path: str, text: str, mode: int = 0o644) -> None:
    """Create a file."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    os.write(descriptor, text.encode())
    os.close(descriptor)


def set_sysctl(path: str, value: str) -> None:
    """Write to a file under a /proc/sys, if this kernel has it."""
    with suppress(FileNotFoundError):
        descriptor = os.open(path, os.O_WRONLY)
        os.write(descriptor, value.encode())
        os.close(descriptor)


def link(path: str, destination: str) -> None:
    """Create a symbolic link, unless the path is taken."""
    with suppress(FileExistsError):
        os.symlink(destination, path)


def mount(path: str, kind: str, options: str = "") -> None:
    """Mount a new file system."""
    make_folder(path)
    linux.call("mount", kind, path, kind, FLAGS_BY_TYPE.get(kind, MS_NOSUID | MS_NODEV), options)


def bind(path: str, source: str) -> None:
    """Show the file or folder `source` at `path` too, with all that is mounted under it."""
    if os.path.isdir(source):
        make_folder(path)
    elif not os.path.exists(path):
        make_folder(os.path.dirname(path))
        write_file(path, "")
    linux.call("mount", source, path, None, MS_BIND | MS_REC, None)


def hide(path: str) -> None:
    """Cover a file or folder with an empty one, if it is there."""
    if os.path.isdir(path):
        linux.call("mount", "tmpfs", path, "tmpfs", MS_RDONLY, None)
    elif os.path.exists(path):
        bind(path, "/dev/null")


def make_read_only(*paths: str) -> None:
    """Make each of `paths` read-only, with all that is mounted under it, as a GPU's driver is under /usr."""
    with open("/proc/self/mountinfo", "rb") as table:
        mount_points = [codecs.unicode_escape_decode(line.split()[4])[0].encode("latin-1") for line in table]
    prefixes = tuple(os.fsencode(f"{path}/") for path in paths)
    for mount_point in mount_points:
        if (mount_point + b"/").startswith(prefixes):
            with suppress(FileNotFoundError, PermissionError):  # what we cannot reach, no sandbox can
                _remount_read_only(mount_point)


def protect(path: str) -> None:
    """Make a file or folder read-only where it is."""
    bind(path, path)
    _remount_read_only(os.fsencode(path))


def _remount_read_only(mount_point: bytes) -> None:
    kept_flags = os.statvfs(mount_point).f_flag & (MS_NODEV | MS_NOEXEC)
    try:
        linux.call("mount", None, mount_point, None, MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID | kept_flags, None)
    except OSError as error:
        raise ValueError(f"{os.fsdecode(mount_point)} cannot be made read-only: {error.strerror}") from None


def freeze(path: str) -> None:
    """Make a file system of our own read-only, wherever it is shown. What is mounted on it is not affected."""
    linux.call("mount", None, path, None, MS_REMOUNT | MS_RDONLY | MS_NOSUID | MS_NODEV, None)


def share_entries(path: str, source: str, names: Sequence[str] | None, excluded: Sequence[str] = ()) -> None:
    """Show entries of the folder `source` in the folder `path`: those in `names`, or else all that are not `excluded`.

    The agent may be changing `source` meanwhile, so none of its links is ever followed.
    """
    try:
        folder = os.open(source, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except (FileNotFoundError, NotADirectoryError):
        return
    names = names or [name for name in os.listdir(folder) if name not in excluded]
    if len(names) > MAX_SHARED_ENTRIES:
        raise OSError(errno.E2BIG, f"/ has more than {MAX_SHARED_ENTRIES} entries")
    for name in names:
        with suppress(FileNotFoundError):
            entry = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
            if stat.S_ISLNK(os.fstat(entry).st_mode):
                link(f"{path}/{name}", os.readlink("", dir_fd=entry))
            else:
                bind(f"{path}/{name}", f"/proc/self/fd/{entry}")
            os.close(entry)
    os.close(folder)


def enter(path: str) -> None:
    """Make `path` the root, and let go of everything outside it."""
    os.chdir(path)
    linux.call("pivot_root", ".", ".")
    linux.call("umount2", ".", MNT_DETACH)
    os.chdir("/")


def detach_from_host() -> None:
    """Keep later mounts from travelling between this mount namespace and the one that it was copied from."""
    linux.call("mount", None, "/", None, MS_REC | MS_PRIVATE, None)
