"""Packs files into a tar archive for upload to a sandbox."""

import asyncio
import io
import os
import tarfile
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import islice
from pathlib import Path
from typing import IO

from sandgym.errors import ProviderError
from sandgym.providers.base import Executable, Files

MAX_SMALL_ENTRIES = 8


@asynccontextmanager
async def pack_files(files: Files) -> AsyncIterator[IO[bytes]]:
    """Yield `files` as a tar archive, open for reading from its start."""
    with tempfile.SpooledTemporaryFile(2**22) as tar:
        try:
            if is_small(files):
                _write_tar(files, tar)
            else:
                await asyncio.to_thread(_write_tar, files, tar)
        except OSError as error:
            raise ProviderError(f"could not pack files on the host: {error}") from error
        tar.seek(0)
        yield tar


def is_small(files: Files) -> bool:
    """Return whether packing `files` takes less time than handing the work to a thread."""
    if not isinstance(files, Path):
        return sum(map(len, files.values())) <= 2**20
    with os.scandir(files) as listing:
        entries = list(islice(listing, MAX_SMALL_ENTRIES + 1))
    if len(entries) > MAX_SMALL_ENTRIES:
        return False
    return all(entry.is_file(follow_symlinks=False) and entry.stat().st_size < 2**16 for entry in entries)


def _write_tar(files: Files, out: IO[bytes]) -> None:
    """Write `files` to `out`. Links are stored as links, so the host files that they point to are not sent."""
    with tarfile.open(fileobj=out, mode="w", format=tarfile.GNU_FORMAT) as tar:
        if isinstance(files, Path):
            for path in sorted(files.iterdir()):
                tar.add(path, path.name, filter=_strip_owner)
            return
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(data)
            info.mtime = int(time.time())
            info.mode = choose_mode(data)
            tar.addfile(info, io.BytesIO(data))


def choose_mode(data: bytes) -> int:
    """Return the permissions of a file that is uploaded by its contents."""
    return 0o755 if data.startswith(b"#!") or isinstance(data, Executable) else 0o644


def _strip_owner(info: tarfile.TarInfo) -> tarfile.TarInfo:
    info.uid = info.gid = 0
    info.uname = info.gname = ""
    return info
