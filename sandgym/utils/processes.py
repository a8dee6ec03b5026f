"""Running programs on the host."""

import asyncio
import os
import re
import signal
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from sandgym.errors import CommandError, ProviderError
from sandgym.utils.aio import run_shielded

# Runs a command with its output in file $0. When it exits or our end of stdin closes, the whole group is killed.
PARENT_DEATH_WRAPPER = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & "$@" >"$0" 2>&1 </dev/null; kill -KILL 0'
HARMLESS_LINE = re.compile(r"\b(WARNING|INFO)\b")
LINE_DECORATION = re.compile(r"\x1b\[[\d;]*m|^(#\d+ )?\d+\.\d+ ")  # colours, and BuildKit's step and time
BUILDER_NOISE = re.compile(
    r"-+$|-+> |> \[|#\d+ |\d+ \||Dockerfile:\d+$|(STEP|Step) \d|time=\"|Removing intermediate container"
    r"|DEPRECATED: The legacy builder|Install the buildx component|https://docs.docker.com/go/buildx"
)
ERROR_TEXT = re.compile(r"\b\w*(Error|Exception|error): .*")


@asynccontextmanager
async def spawn(
    argv: Sequence[str], *, env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> AsyncIterator[Process]:
    """Start a process on three pipes, out of Ctrl-C's reach, whose process group ends with the block."""
    starting = asyncio.ensure_future(
        asyncio.create_subprocess_exec(
            *argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=env, cwd=cwd, start_new_session=True
        )
    )
    try:
        # Shielded: on cancellation asyncio would kill the process alone, and strand its children.
        yield await asyncio.shield(starting)
    finally:
        if not _has_ended(starting):
            await run_shielded(_kill(starting))


def path_with(program: str) -> str:
    """Return PATH with a program's folder first, as activating its environment would. Torch looks for ninja there."""
    return os.pathsep.join([os.path.dirname(os.path.abspath(program)), os.environ.get("PATH", os.defpath)])


def _has_ended(starting: asyncio.Future[Process]) -> bool:
    if not starting.done() or starting.cancelled() or starting.exception():
        return False
    process = starting.result()
    assert process.stdin and process.stdout and process.stderr
    pipes_closed = process.stdin.is_closing() and process.stdout.at_eof() and process.stderr.at_eof()
    return pipes_closed and process.returncode is not None


async def _kill(starting: asyncio.Future[Process]) -> None:
    with suppress(OSError):
        process = await starting
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        assert process.stdin
        process.stdin.close()
        await process.communicate()


async def stop_gracefully(process: Process, seconds: float) -> None:
    """Close the process's stdin, and give it `seconds` to exit by itself.

    Children that are killed together with their parent stay zombies where process 1 reaps none, as in a container.
    """
    assert process.stdin and process.stdout and process.stderr
    process.stdin.close()
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            for stream in (process.stdout, process.stderr):
                while await stream.read(2**16):
                    pass
            await process.wait()


async def run(
    argv: Sequence[str], stdin: str = "", cwd: Path | None = None, *, env: Mapping[str, str] | None = None
) -> str:
    """Run a program, and return its stdout.

    Raises CommandError, with its last lines of output, if it fails, and a plain ProviderError if it cannot start.
    """
    try:
        async with spawn(argv, env=env, cwd=cwd) as process:
            out, err = await process.communicate((stdin or "\n").encode())
    except OSError as error:
        raise ProviderError(f"cannot run {argv[0]}: {error.strerror}") from None
    if process.returncode:
        streams = out.decode(errors="replace"), err.decode(errors="replace")
        raise CommandError(summarize_failure(*streams) or f"{argv[0]} failed", "\n".join(streams))
    return out.decode(errors="replace")


def summarize_failure(stdout: str, stderr: str) -> str:
    """Put a failed program's last distinct lines on one line, leaving out a builder's progress and excerpts."""

    def clean(output: str) -> list[str]:
        lines = (LINE_DECORATION.sub("", line).strip() for line in output.splitlines())
        return [line for line in lines if line and not BUILDER_NOISE.match(line)]

    last_lines = list(dict.fromkeys([*clean(stdout)[-3:], *clean(stderr)[-8:]]))[-4:]
    return " | ".join(line if len(line) <= 240 else f"{line[:140]} ... {line[-90:]}" for line in last_lines)


def error_tail(log: Path) -> str:
    """Quote a log's first distinct errors, since the cause lies far above the end. With none, quote its last lines."""
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    matches = (ERROR_TEXT.search(line) for line in lines if not HARMLESS_LINE.search(line))
    errors = list(dict.fromkeys(match[0] for match in matches if match))
    return "\n".join(line[:400] for line in errors[:6] or lines[-6:])
