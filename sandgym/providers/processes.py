"""Programs that providers run on the host."""

import asyncio
import os
import signal
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

from sandgym.errors import ProviderError

T = TypeVar("T")


async def to_the_end(work: Awaitable[T]) -> T:
    """Let `work` finish before a cancellation goes on: cut off half-way, it would leak or leave a mess."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        task.exception()  # retrieved, so that asyncio does not report it
        raise


@asynccontextmanager
async def spawn(
    argv: Sequence[str], *, env: Mapping[str, str] | None = None, cwd: Path | None = None, pass_fds: Sequence[int] = ()
) -> AsyncIterator[Process]:
    """A process on three pipes, out of Ctrl-C's reach, whose process group ends with the block."""
    starting = asyncio.ensure_future(
        asyncio.create_subprocess_exec(
            *argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=env, cwd=cwd, pass_fds=pass_fds, start_new_session=True
        )
    )
    try:
        # Shielded: on cancellation asyncio would kill the process alone, and strand its children.
        yield await asyncio.shield(starting)
    finally:
        await to_the_end(_end(starting))


async def _end(starting: asyncio.Future[Process]) -> None:
    with suppress(OSError):
        process = await starting
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        assert process.stdin
        process.stdin.close()
        await process.communicate()


async def run(
    argv: Sequence[str], stdin: str = "", cwd: Path | None = None, *, env: Mapping[str, str] | None = None
) -> str:
    """What the program prints. If it fails, a ProviderError has the end of its complaint."""
    try:
        async with spawn(argv, env=env, cwd=cwd) as process:
            out, err = await process.communicate((stdin or "\n").encode())
    except OSError as error:
        raise ProviderError(f"cannot run {argv[0]}: {error.strerror}") from None
    if process.returncode:
        lines = [*out.decode(errors="replace").splitlines()[-3:], *err.decode(errors="replace").splitlines()]
        raise ProviderError(
            " | ".join([line.strip() for line in lines if line.strip()][-4:])[-600:] or f"{argv[0]} failed"
        )
    return out.decode(errors="replace")
