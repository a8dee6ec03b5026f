"""Packing files for a sandbox."""

import io
import tarfile
import time
from pathlib import Path
from typing import IO

from sandgym.providers.base import Files


def write_tar(files: Files, out: IO[bytes]) -> None:
    """Links are stored as links, so nothing that they point to on the host travels."""
    with tarfile.open(fileobj=out, mode="w", format=tarfile.GNU_FORMAT) as tar:
        if isinstance(files, Path):
            for path in sorted(files.iterdir()):
                tar.add(path, path.name, filter=_anonymous)
            return
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), int(time.time())
            info.mode = 0o755 if data.startswith(b"#!") else 0o644
            tar.addfile(info, io.BytesIO(data))


def _anonymous(info: tarfile.TarInfo) -> tarfile.TarInfo:
    info.uid = info.gid = 0
    info.uname = info.gname = ""
    return info
