"""Runs a supervisor in a container, over one attached connection.

Boat's relay imports this module inside a VM, so it may use only the standard library.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from sandgym.errors import ProviderError, SandboxError
from sandgym.providers.docker.api import DockerEngine
from sandgym.providers.shell.client import Connection, Streams, connect, describe_start_failure
from sandgym.utils.aio import run_shielded

# Its stdin closed, it was killed, or its engine restarted. The agent can cause none of these.
EXTERNAL_EXIT_CODES = (0, 137, 143, 255)
EXIT_SECONDS = 1


@asynccontextmanager
async def run_container(engine: DockerEngine, name: str, settings: dict[str, Any]) -> AsyncIterator[Connection]:
    """Run a container for the block, and yield the connection to its supervisor.

    The caller chooses the name, so that the container can be removed even if the reply to its creation is lost.
    """
    try:
        await run_shielded(engine.create(name, settings))
        async with attach(engine, name, start=True) as connection:
            yield connection
    finally:
        with suppress(ProviderError):  # it has stopped, with its stdin, and a sweep will remove it
            await run_shielded(engine.remove(name))


@asynccontextmanager
async def attach(engine: DockerEngine, name: str, *, start: bool) -> AsyncIterator[Connection]:
    """Attach to a container, start it if `start` is set, and yield the connection to its supervisor."""

    async def classify_failure(message: str) -> Exception:
        for _ in range(50):  # the connection ends a moment before the engine says how
            try:
                state = await engine.state(name)
            except ProviderError as error:
                return error
            if not (state["Running"] and demultiplexer.done()):
                break
            await asyncio.sleep(0.1)
        if state["Running"]:
            return ProviderError("the connection to Docker was lost") if demultiplexer.done() else SandboxError(message)
        if state["OOMKilled"]:
            return SandboxError("out of memory")
        if state["ExitCode"] in EXTERNAL_EXIT_CODES:
            return ProviderError("the sandbox was killed from outside")
        return SandboxError(message)

    async with AsyncExitStack() as stack:
        try:
            path = f"/containers/{name}/attach?stream=1&stdin=1&stdout=1&stderr=1"
            streams, demultiplexer = await stack.enter_async_context(open_stdio(engine, path))
            if start:
                await _start(engine, name)
            connection = await stack.enter_async_context(connect(streams, classify_failure))
        except (OSError, EOFError, SandboxError) as error:  # no agent has acted yet
            raise ProviderError(f"could not start a container: {error}") from error
        yield connection
        # The supervisor exits when its stdin ends, which costs the engine less than to kill it.
        if streams[0].can_write_eof() and not streams[0].is_closing():
            with suppress(OSError):
                streams[0].write_eof()
                await asyncio.wait([demultiplexer], timeout=EXIT_SECONDS)


@asynccontextmanager
async def open_stdio(
    engine: DockerEngine, path: str, body: str = ""
) -> AsyncIterator[tuple[Streams, asyncio.Task[None]]]:
    """Make a request that the engine answers with a process's stdio. Yield that, and a task that ends with it."""
    reader, writer = await engine.open_socket()
    try:
        headers = "Host: docker\r\nConnection: Upgrade\r\nUpgrade: tcp\r\nContent-Type: application/json"
        writer.write(f"POST {path} HTTP/1.1\r\n{headers}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        async with asyncio.timeout(120):
            status = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")[0].decode()
        if " 101 " not in status:
            raise ProviderError(f"Docker would not attach: {status}")
        stdout = asyncio.StreamReader()
        stderr = asyncio.StreamReader()
        demultiplexer = asyncio.create_task(_demultiplex(reader, stdout, stderr))
        try:
            yield (writer, stdout, stderr), demultiplexer
        finally:
            demultiplexer.cancel()
    finally:
        writer.close()


async def _start(engine: DockerEngine, name: str) -> None:
    try:
        await run_shielded(engine.start(name))
    except ProviderError as error:
        raise ProviderError(describe_start_failure(error)) from error


async def _demultiplex(
    reader: asyncio.StreamReader, stdout: asyncio.StreamReader, stderr: asyncio.StreamReader
) -> None:
    """Split Docker's stream into stdout and stderr. Each frame starts with its stream's number and its length."""
    try:
        with suppress(EOFError, OSError):
            while True:
                header = await reader.readexactly(8)
                stream = stderr if header[0] == 2 else stdout
                stream.feed_data(await reader.readexactly(int.from_bytes(header[4:], "big")))
                # A reader that is fed by hand has no way to push back.
                while len(stream._buffer) > 2**19:  # type: ignore[attr-defined]
                    await asyncio.sleep(0.001)
    finally:
        stdout.feed_eof()
        stderr.feed_eof()
