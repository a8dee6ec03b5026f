"""What every provider's streams share: the script that runs at the sandbox's end, and its handshake."""

import asyncio
import shlex
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from sandgym.errors import SandboxError
from sandgym.providers.base import Stream

READ_BYTES = 2**18
READY = b"."

# Whichever side ends first kills the process group, and so the other. The first `cat` notices that our end has closed.
RUN_COMMAND = 'printf .; {{ cat; kill -KILL 0; }} | {{ "$BASH" -c {command} 2>/dev/null | cat; kill -KILL 0; }}'
CONNECT_TO_PORT = "exec 2>/dev/null 3<>/dev/tcp/localhost/{port} || exit; printf .; "
CONNECT_TO_PORT += "{{ cat <&3; kill -KILL 0; }} & cat >&3; kill -KILL 0"


def make_stream_script(target: str | int) -> str:
    """Return a bash script that joins its stdin and stdout to `target`. It must get a process group of its own."""
    if isinstance(target, str):
        if "\0" in target:
            raise SandboxError("a command cannot hold a NUL byte")
        return RUN_COMMAND.format(command=shlex.quote(target))
    if not 0 < target < 2**16:
        raise ValueError(f"{target} is not a port")
    return CONNECT_TO_PORT.format(port=int(target))


async def start_stream(raw: Stream, target: str | int) -> Stream:
    """Wait until the script at the other end of `raw` is ready, and return the stream to its `target`."""
    data = await raw.read()
    if not data.startswith(READY):
        reason = f"nothing listens on port {target}" if isinstance(target, int) else "its command did not start"
        raise SandboxError(f"could not open a stream: {reason}")
    return _StartedStream(raw, data.removeprefix(READY))


@dataclass
class _StartedStream:
    raw: Stream
    unread: bytes

    async def read(self) -> bytes:
        data, self.unread = self.unread, b""
        return data or await self.raw.read()

    async def write(self, data: bytes) -> None:
        await self.raw.write(data)


@dataclass(frozen=True)
class SocketStream:
    """A Stream over asyncio's reader and writer."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def read(self) -> bytes:
        with suppress(ConnectionError):
            return await self.reader.read(READ_BYTES)
        return b""

    async def write(self, data: bytes) -> None:
        if not self.writer.is_closing():
            with suppress(ConnectionError):
                self.writer.write(data)
                await self.writer.drain()


class RemoteStream:
    """A Stream for an `async with` block, each of whose reads is a call to a service. A cancelled one loses nothing."""

    def __init__(self, read: Callable[[], Awaitable[bytes]], write: Callable[[bytes], Awaitable[None]]) -> None:
        self._read = read
        self._write = write
        self._reading: asyncio.Future[bytes] | None = None
        self._writing = asyncio.Lock()

    async def __aenter__(self) -> "RemoteStream":
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._reading:
            self._reading.cancel()
            await asyncio.gather(self._reading, return_exceptions=True)

    async def read(self) -> bytes:
        self._reading = self._reading or asyncio.ensure_future(self._read())
        data = await asyncio.shield(self._reading)
        self._reading = None
        return data

    async def write(self, data: bytes) -> None:
        async with self._writing:
            await self._write(data)
