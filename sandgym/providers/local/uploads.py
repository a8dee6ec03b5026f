"""Reads the files of an upload as the entries that a supervisor of the runtime takes."""

import asyncio
import os
import stat
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path

from sandgym.errors import SandboxError
from sandgym.providers.base import Files
from sandgym.providers.local.runtime.files import Entry
from sandgym.providers.shell.archive import choose_mode, is_small

BATCH_BYTES = 4 * 2**20
ENTRY_BYTES = 1024  # what an entry counts for, besides its contents


async def read_batches(files: Files) -> AsyncIterator[list[Entry]]:
    """Yield the entries of `files` in lists of bounded size, and at least one list."""
    batches = _batch_entries(files)
    if is_small(files):
        for batch in batches:
            yield batch
    else:
        while batch := await asyncio.to_thread(lambda: next(batches, [])):
            yield batch


def _batch_entries(files: Files) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    size = 0
    for entry in _walk_folder(str(files), "") if isinstance(files, Path) else _list_contents(files):
        if size > BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(entry)
        size += len(entry[3]) + ENTRY_BYTES
    yield batch


def _list_contents(files: Mapping[str, str | bytes]) -> Iterator[Entry]:
    now = int(time.time()) * 10**9
    for name, content in files.items():
        if ".." in name.split("/"):
            raise SandboxError(f"could not upload {name}: its path has '..'")
        data = content.encode() if isinstance(content, str) else content
        mode = stat.S_IFDIR | 0o755 if name.endswith("/") else stat.S_IFREG | choose_mode(data)
        yield name.rstrip("/"), mode, now, bytes(data)


def _walk_folder(root: str, prefix: str) -> Iterator[Entry]:
    """Yield what is in a folder. Links stay links, so the host files that they point to are not sent."""
    for name in sorted(os.listdir(f"{root}/{prefix}")):
        path = f"{root}/{prefix}{name}"
        status = os.lstat(path)
        mode = status.st_mode
        modified = int(status.st_mtime) * 10**9
        if stat.S_ISDIR(mode):  # it is created open, and gets its mode and its time once it is filled
            yield prefix + name, stat.S_IFDIR | 0o700, modified, b""
            yield from _walk_folder(root, f"{prefix}{name}/")
            yield prefix + name, mode, modified, b""
        elif stat.S_ISREG(mode):
            with open(path, "rb") as file:
                yield prefix + name, mode, modified, file.read(min(status.st_size, BATCH_BYTES))
                while status.st_size > BATCH_BYTES and (chunk := file.read(BATCH_BYTES)):
                    yield prefix + name, 0, modified, chunk
        elif stat.S_ISLNK(mode):
            yield prefix + name, mode, modified, os.fsencode(os.readlink(path))
        elif stat.S_ISFIFO(mode):
            yield prefix + name, mode, modified, b""
