"""Moves files in and out of a sandbox, whose agent may have put anything at their paths."""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress

Entry = tuple[str, int, int, bytes]
"""A relative path, its mode with its type, its time in nanoseconds, and its contents or where it links to.

Mode 0 says that the contents go on the end of the file before it.
"""


def write_entries(folder: str, entries: Sequence[Entry]) -> None:
    """Create `entries` in `folder`, with any folders that they need. As with tar, each replaces what is there."""
    make_folders(folder)
    for name, mode, modified, data in entries:
        path = f"{folder}/{name}"
        if mode == 0:
            _write_file(path, os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK, data)
        else:
            try:
                _create(path, mode, data)
            except FileNotFoundError:
                make_folders(os.path.dirname(path))
                _create(path, mode, data)
            except FileExistsError:
                _replace(path, mode, data)
            if not stat.S_ISLNK(mode):
                _set_mode(path, stat.S_IMODE(mode))
        os.utime(path, ns=(modified, modified), follow_symlinks=False)


def make_folders(path: str) -> None:
    """Create a folder and any parents that it lacks. `os.makedirs` recurses, and an agent's folders can go deeper."""
    missing = []
    while path and not os.path.isdir(path):
        missing.append(path)
        path = os.path.dirname(path.rstrip("/"))
    for folder in reversed(missing):
        if not os.path.isdir(folder):  # as `a/.` is, once `a` is made
            os.mkdir(folder)


def _set_mode(path: str, permissions: int) -> None:
    """Change what is at `path`, and never what a link there leads to, which could be one of our own files in /proc."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        os.fchmod(descriptor, permissions)
    finally:
        os.close(descriptor)


def _create(path: str, mode: int, data: bytes) -> None:
    if stat.S_ISREG(mode):
        _write_file(path, os.O_CREAT | os.O_EXCL, data)
    elif stat.S_ISDIR(mode):
        os.mkdir(path)
    elif stat.S_ISLNK(mode):
        os.symlink(data, path)
    else:
        os.mkfifo(path)


def _replace(path: str, mode: int, data: bytes) -> None:
    """Create an entry where something already is. A folder stays in place of a folder, and gives way only if empty."""
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
    elif stat.S_ISDIR(mode):
        return
    else:
        os.rmdir(path)
    _create(path, mode, data)


def _write_file(path: str, flags: int, data: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY | flags, 0o600)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)


def read_regular_file(path: str, size: int, hidden_device: int = -1) -> bytes | None:
    """Return up to `size` bytes of a regular file, or None if there is no such file, or it is on `hidden_device`."""
    if not os.path.isfile(path):
        return None
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)  # it may have just become a pipe
    chunks = []
    try:
        if os.fstat(descriptor).st_dev == hidden_device:
            return None
        while size and (chunk := os.read(descriptor, min(size, 2**16))):
            chunks.append(chunk)
            size -= len(chunk)
    finally:
        os.close(descriptor)
    return b"".join(chunks)


def read_table(path: str) -> list[list[str]]:
    """Return the fields of each line of a file such as /etc/passwd."""
    with suppress(OSError):
        return [line.split(":") for line in os.fsdecode(read_regular_file(path, 2**20) or b"").splitlines()]
    return []
