"""A Shell over a supervisor of the runtime."""

import asyncio
import errno
import posixpath
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from sandgym.errors import ProviderError, SandboxError
from sandgym.providers.base import DOWNLOAD_LIMIT, OUTPUT_LIMIT, Files, Result, Stream
from sandgym.providers.local.client import CallError, Client
from sandgym.providers.local.uploads import read_batches
from sandgym.providers.shell.client import NUL_IN_COMMAND, SHELL_LOST, STOP_SECONDS
from sandgym.providers.shell.streams import SocketStream, make_stream_script, start_stream
from sandgym.utils.aio import run_shielded

# The machine has run out of something. A supervisor is outside its sandbox's limits.
HOST_ERRORS = errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE


class LocalShell:
    """The shell of one supervisor. It takes one request at a time."""

    def __init__(self, client: Client, workdir: str) -> None:
        self.workdir = workdir
        self._client = client
        self._lock = asyncio.Lock()
        self._is_lost = False

    async def exec(self, command: str, *, timeout: float | None = None, limit: int = OUTPUT_LIMIT) -> Result:
        if "\0" in command:
            return NUL_IN_COMMAND
        seconds = None if timeout is None else float(timeout)
        try:
            output, status, timed_out = await self.call("run", command.encode(errors="replace"), seconds, int(limit))
        except CallError as error:
            error_type = ProviderError if error.errno in HOST_ERRORS else SandboxError
            raise error_type(f"could not run a command: {error}") from None
        return Result(output.decode(errors="replace"), status, timed_out)

    async def upload(self, files: Files, target: str) -> None:
        try:
            async for batch in read_batches(files):
                await self.call("put", posixpath.join(self.workdir, target), batch)
        except CallError as error:
            raise SandboxError(f"could not upload to {target}: {error}") from None
        except OSError as error:
            raise ProviderError(f"could not pack files on the host: {error}") from error

    async def download(self, path: str, *, limit: int = DOWNLOAD_LIMIT) -> bytes | None:
        if "\0" in path:
            raise SandboxError(f"{path!r} is not a path")
        try:
            data: bytes | None = await self.call("get", posixpath.join(self.workdir, path), int(limit) + 1)
        except CallError:
            raise SandboxError(f"could not read {path}") from None
        if data and len(data) > limit:
            raise SandboxError(f"{path} is larger than {limit} bytes")
        return data

    async def become(self, user: str | None) -> None:
        try:
            await self.call("become", user or "")
        except CallError as error:
            raise SandboxError(str(error)) from None

    @asynccontextmanager
    async def open_stream(self, target: str | int) -> AsyncIterator[Stream]:
        """Open a stream to a command or a port, even while a command runs in the shell."""
        try:
            connection: socket.socket = await self._client.call("start_stream", ["-c", make_stream_script(target)])
        except CallError as error:
            raise SandboxError(f"could not open a stream: {error}") from None
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        try:
            yield await start_stream(SocketStream(reader, writer), target)
        finally:
            writer.transport.abort()

    async def call(self, verb: str, *arguments: object) -> Any:
        """Call the supervisor. If this is cancelled, any command is killed, or it would run on into the grading."""
        async with self._lock:
            if self._is_lost:
                raise SandboxError(SHELL_LOST)
            reply = None
            try:
                reply = await self._client.send(verb, *arguments)
                return await asyncio.shield(reply)
            except asyncio.CancelledError:
                await run_shielded(self._stop(reply))
                raise

    async def _stop(self, reply: asyncio.Future[Any] | None) -> None:
        self._is_lost = True
        with suppress(TimeoutError, ProviderError):
            async with asyncio.timeout(STOP_SECONDS):
                await self._client.call("stop")
                if reply:
                    await asyncio.gather(reply, return_exceptions=True)
            self._is_lost = False
        self._is_lost &= not self._client.has_ended
