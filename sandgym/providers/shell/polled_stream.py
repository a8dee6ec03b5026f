"""A stream to a command, made of nothing but `exec`, for a provider that has no streams of its own."""

import asyncio
import base64
import re
import secrets
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from sandgym.errors import ProviderError, SandboxError
from sandgym.providers.base import Shell, Stream
from sandgym.providers.shell.streams import READ_BYTES, RemoteStream
from sandgym.utils.aio import run_shielded

COMMAND_SECONDS = 60
MIN_POLL_SECONDS = 0.01
MAX_POLL_SECONDS = 0.5

# Both ends of each named pipe are held open, so that it keeps its bytes between our visits.
START_SCRIPT = """\
(mkdir {folder} && mkfifo {folder}/in {folder}/out || exit
exec 0<>{folder}/in 1<>{folder}/out 2>/dev/null
exec > >(exec cat)
"$BASH" -c {command} <&0 & echo $! >{folder}/pid)"""
IS_RUNNING = "[[ -e {folder}/pid && -e /proc/$(<{folder}/pid)/fd/0 ]]"
# It fails once the command has ended.
READ_SCRIPT = f"""\
({IS_RUNNING} && exec 3<>{{folder}}/out || exit
! read -t 0 <&3 || echo "{{folder}}:$(dd bs={READ_BYTES} count=1 <&3 2>/dev/null | base64 | tr -d '\\n'):")"""
WRITE_SCRIPT = f"({IS_RUNNING} && printf %s {{data}} | base64 -d 1<>{{folder}}/in)"
STOP_SCRIPT = "(kill -KILL $(<{folder}/pid); rm -r {folder}) &>/dev/null"


@asynccontextmanager
async def open_polled_stream(shell: Shell, command: str) -> AsyncIterator[Stream]:
    """Start `command` in the background of `shell`, and yield a stream to its stdin and stdout.

    What it writes just before it exits may be lost.
    """
    folder = f"/dev/shm/.{secrets.token_hex(8)}"
    has_written = asyncio.Event()

    async def read() -> bytes:
        poll_seconds = MIN_POLL_SECONDS
        while True:
            has_written.clear()
            poll = shell.exec(READ_SCRIPT.format(folder=folder), timeout=COMMAND_SECONDS, limit=2 * READ_BYTES)
            result = await run_shielded(poll)  # a cancelled command takes the shell with it
            if match := re.search(f"{folder}:([A-Za-z0-9+/=]+):", result.output):
                with suppress(ValueError):
                    return base64.b64decode(match[1])
            if result.exit_code or folder in result.output:
                return b""
            poll_seconds = min(2 * poll_seconds, MAX_POLL_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(poll_seconds):
                    await has_written.wait()
                poll_seconds = MIN_POLL_SECONDS

    async def write(data: bytes) -> None:
        script = WRITE_SCRIPT.format(folder=folder, data=base64.b64encode(data).decode())
        await run_shielded(shell.exec(script, timeout=COMMAND_SECONDS))
        has_written.set()

    result = await shell.exec(START_SCRIPT.format(folder=folder, command=shlex.quote(command)), timeout=COMMAND_SECONDS)
    if result.exit_code:
        raise SandboxError(f"could not open a stream: {result.output[-200:]}")
    try:
        async with RemoteStream(read, write) as stream:
            yield stream
    finally:
        with suppress(SandboxError, ProviderError):
            await run_shielded(shell.exec(STOP_SCRIPT.format(folder=folder), timeout=COMMAND_SECONDS))
