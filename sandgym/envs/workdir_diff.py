"""Showing what an agent changed in its working directory, as a diff for people to read."""

import asyncio
import difflib
import io
import stat
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from itertools import chain
from pathlib import Path, PurePosixPath

from sandgym.envs.task import Task
from sandgym.errors import ProviderError, SandboxError
from sandgym.providers.base import Files, Sandbox
from sandgym.utils.redaction import mask_host_values, redact

MAX_BYTES = 2**21
MAX_FILE_KB = 256
MAX_COMPARED_LINES = 2000  # comparing can take the square of this in time
MAX_DIFF_CHARACTERS = 20_000
TIMEOUT_SECONDS = 20
SKIPPED_FOLDERS = ".git", "__pycache__", "node_modules", "site-packages", ".venv", ".cache", ".*_cache"
FIND = r"find . -xdev \( " + " -o ".join(f"-name '{name}'" for name in SKIPPED_FOLDERS) + r" \) -prune -o"
END = b"\0end"
# It prints an archive of the small files, and then a path and a stamp for each large file or link.
# A task may depend on when its files were last read.
READ_SCRIPT = rf"""
PATH=/usr/bin:/bin
{FIND} -type f -size -{MAX_FILE_KB + 1}k -print0 | tar -b 1 --atime-preserve=system --null -T - -cf - || exit
{FIND} \( -type l -o -type f -size +{MAX_FILE_KB}k \) -printf '%P\0%s %T@\0'
printf '\0end'
"""

FileContents = Mapping[str, bytes]


async def predict_workdir(task: Task) -> FileContents | None:
    """Return what `read_workdir` would at a task's start, if its own files tell, which saves a reading."""
    step = task.steps[0]
    if task.sandbox.has_image or task.sandbox.workdir or task.healthcheck or step.setup or step.healthcheck:
        return None
    if isinstance(task.files, Path) or isinstance(step.files, Path):
        return await asyncio.to_thread(_read_given_files, task.files, step.files)
    return _read_given_files(task.files, step.files)


def _read_given_files(task_files: Files, step_files: Files) -> FileContents | None:
    """Read the files that are uploaded. Returns None if `read_workdir` might skip one, or give up on them all."""
    contents: dict[str, bytes] = {}
    size = 0
    for name, data in chain(_list_given_files(task_files), _list_given_files(step_files)):
        path = PurePosixPath(name)
        is_skipped = any(fnmatch(part, pattern) for part in path.parts for pattern in SKIPPED_FOLDERS)
        if data is None or len(data) > MAX_FILE_KB * 2**10 or is_skipped or size > MAX_BYTES // 2:
            return None
        contents[str(path)] = data
        size += len(data) + 2 * tarfile.BLOCKSIZE
    return contents


def _list_given_files(files: Files) -> Iterator[tuple[str, bytes | None]]:
    """Yield each file's path and contents, which are None for a link or anything else that is not a small file."""
    if not isinstance(files, Path):
        yield from (
            (name, data.encode(errors="replace") if isinstance(data, str) else data) for name, data in files.items()
        )
        return
    for path in files.rglob("*"):
        status = path.lstat()
        if not stat.S_ISDIR(status.st_mode):
            is_small_file = stat.S_ISREG(status.st_mode) and status.st_size <= MAX_BYTES
            yield str(path.relative_to(files)), path.read_bytes() if is_small_file else None


async def read_workdir(sandbox: Sandbox) -> FileContents | None:
    """Read the working directory's files, by path. Returns None if they are too many, or cannot be read.

    It uses a stream, which has the agent's rights, and none of its shell's functions or variables. No failure here may
    decide an episode's outcome: if the sandbox is lost, the grading will find that out.
    """
    data = bytearray()
    with suppress(SandboxError, ProviderError, TimeoutError):
        async with asyncio.timeout(TIMEOUT_SECONDS), sandbox.open_stream(READ_SCRIPT) as stream:
            while len(data) <= MAX_BYTES and (chunk := await stream.read()):
                data += chunk
    return _unpack(bytes(data).removesuffix(END)) if data.endswith(END) and len(data) <= MAX_BYTES else None


def _unpack(data: bytes) -> FileContents | None:
    files: dict[str, bytes] = {}
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
            for member in archive:
                path = str(PurePosixPath(member.name))
                if member.islnk():
                    files[path] = files.get(str(PurePosixPath(member.linkname)), b"")
                elif member.isfile() and not member.issparse() and (file := archive.extractfile(member)):
                    files[path] = file.read()
            listing = data[archive.offset :].lstrip(b"\0").split(b"\0")
    except Exception:  # an agent that replaces tar can choose these bytes, and tarfile has many errors
        return None
    for name, stamp in zip(listing[::2], listing[1::2], strict=False):
        files[name.decode(errors="replace")] = b"\0" + stamp  # so that it counts as binary
    return files


def format_diff(before: FileContents, after: FileContents) -> str:
    """Return a unified diff of two readings, cut short after MAX_DIFF_CHARACTERS."""
    text = ""
    for path in sorted(before.keys() | after.keys()):
        if before.get(path) != after.get(path):
            text += "".join(f"{line}\n" for line in _compare_file(path, before.get(path), after.get(path)))
        if len(text) > MAX_DIFF_CHARACTERS:
            return f"{text[:MAX_DIFF_CHARACTERS]}\n[... cut ...]\n"
    return text


def _compare_file(path: str, old: bytes | None, new: bytes | None) -> Iterator[str]:
    yield "--- /dev/null" if old is None else f"--- a/{path}"
    yield "+++ /dev/null" if new is None else f"+++ b/{path}"
    old = old or b""
    new = new or b""
    if b"\0" in old + new or max(old.count(b"\n"), new.count(b"\n")) > MAX_COMPARED_LINES:
        yield "[binary, a link, or too long to compare]"
        return
    lines = difflib.unified_diff(_split_lines(old), _split_lines(new))
    for line in list(lines)[2:]:  # less its own headers
        yield line[:-1] if line.endswith("\n") else f"{line}\n\\ No newline at end of file"


def _split_lines(data: bytes) -> list[str]:
    """Split a file into lines. Secrets are masked first, as the diff's signs would break up one of several lines."""
    text = redact(mask_host_values(data.decode(errors="replace")))
    return list(io.StringIO(text, newline="\n"))
