"""Showing what an agent changed in its working directory, as a diff for people to read. No reward depends on it."""

import base64
import difflib
import io
import re
import shlex
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from sandgym.errors import SandboxError
from sandgym.providers.base import Shell

MAX_ARCHIVE_BYTES = 2**21
MAX_FILE_KB = 256
MAX_COMPARED_LINES = 2000  # comparing can take the square of this in time
MAX_DIFF_CHARACTERS = 20_000
TIMEOUT_SECONDS = 30
SKIPPED_FOLDERS = ".git", "__pycache__", "node_modules", "site-packages", ".venv", ".cache", ".*_cache"
IS_SKIPPED = " -o ".join(f"-name '{name}'" for name in SKIPPED_FOLDERS)
MAX_OUTPUT_BYTES = MAX_ARCHIVE_BYTES * 3 // 2  # base64, and what the agent's background jobs print
# The archive is printed only if it is whole, so that a large repository costs no transfer.
READ_SCRIPT = f"""
cd "$1" || exit
exec 3>&1
archive=$(find . -xdev \\( {IS_SKIPPED} \\) -prune -o -type f \\( -size -{MAX_FILE_KB + 1}k -print0 -o \\
    -exec sh -c 'printf "<large>%s</large>" "$@" >&3' - {{}} + \\) |
    tar -b 1 --null -T - -cf - | head -c {MAX_ARCHIVE_BYTES} | base64 -w 0)
[ ${{#archive}} -lt {MAX_ARCHIVE_BYTES // 3 * 4} ] && echo "<archive>$archive</archive>"
"""
ARCHIVE = re.compile(r"<archive>([\w+/=]+)</archive>")
LARGE_FILE = re.compile(r"<large>\./([^<]*)</large>")
UNREAD = b"\0"  # stands for a large file's contents, so that one that grows does not look deleted

FileContents = Mapping[str, bytes]


async def read_workdir(shell: Shell) -> FileContents | None:
    """Read the working directory's small files, by path. Returns None if they are too many, or cannot be read.

    Give it the agent's own shell: the programs that it runs may be the agent's, and must not see the grading.
    """
    command = f"sh -c {shlex.quote(READ_SCRIPT)} - {shlex.quote(shell.workdir)} 2>/dev/null"
    try:
        result = await shell.exec(command, timeout=TIMEOUT_SECONDS, limit=MAX_OUTPUT_BYTES)
    except SandboxError:
        return None
    match = ARCHIVE.search(result.output)
    files = _unpack(match[1]) if match else None
    return None if files is None else {**files, **dict.fromkeys(LARGE_FILE.findall(result.output), UNREAD)}


def _unpack(encoded: str) -> FileContents | None:
    files: dict[str, bytes] = {}
    try:
        with tarfile.open(fileobj=io.BytesIO(base64.b64decode(encoded)), mode="r:") as archive:
            for member in archive:
                path = str(PurePosixPath(member.name))
                if member.islnk():
                    files[path] = files.get(str(PurePosixPath(member.linkname)), b"")
                elif member.isfile() and not member.issparse() and (file := archive.extractfile(member)):
                    files[path] = file.read()
    except Exception:  # the agent can choose these bytes, and must not get an abort out of tarfile's many errors
        return None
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
        yield "[binary, or too long to compare]"
        return
    lines = difflib.unified_diff(_split_lines(old), _split_lines(new))
    for line in list(lines)[2:]:  # less its own headers
        yield line[:-1] if line.endswith("\n") else f"{line}\n\\ No newline at end of file"


def _split_lines(data: bytes) -> list[str]:
    return [line.decode(errors="replace") for line in io.BytesIO(data)]
