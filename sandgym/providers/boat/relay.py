"""The relay: a server inside each VM that holds the connections to its containers. It uses only the standard library.

Boat's commands are short-lived and their replies can be lost. So each command is only a `curl` to this server, which
runs each call at most once and keeps its result under the call's id.

A request is base64 JSON with `id`, `wait` and `offset`. To submit a call it also has `call`, or for a long one `parts`,
the number of files that hold it. With neither, it polls an earlier call. The reply is one letter followed by a slice of
the result's JSON: U for unknown id, P for pending, M for more to come, and D for done.
"""

import asyncio
import base64
import io
import json
import os
import tarfile
import tempfile
import time
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sandgym.errors import SandboxError
from sandgym.providers.base import Stream
from sandgym.providers.docker.api import DockerEngine
from sandgym.providers.docker.container import run_container
from sandgym.providers.docker.streams import open_container_stream
from sandgym.providers.shell.client import AGENT_ROLE, Connection, StreamShell
from sandgym.utils import processes

SOCKET = ".sandgym/relay.sock"
PARTS_DIR = ".sandgym/parts"
SLICE_BYTES = 4 * 2**20  # Boat cuts a command's output at 8 MiB, and a file at 5
KEEP_RESULT_SECONDS = 900


class Relay:
    """Serves calls from the host. A call's `verb` names one of the methods from `cancel` to `close_stream`.

    The `shell` argument of a call is the container's name, the working directory and the role.
    """

    def __init__(self) -> None:
        self._calls: dict[str, asyncio.Future[bytes]] = {}
        self._expired: asyncio.Future[bytes] = asyncio.Future()  # takes an old result's place: its call did run
        self._expired.cancel()
        self._containers: dict[str, tuple[Connection, AsyncExitStack]] = {}
        self._streams: dict[str, tuple[Stream, AsyncExitStack]] = {}

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer one HTTP request."""
        with closing(writer), suppress(OSError, EOFError):
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            body = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
            reply = await self._handle_request(json.loads(base64.b64decode(body)))
            writer.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(reply), reply))
            await writer.drain()

    async def _handle_request(self, request: dict[str, Any]) -> bytes:
        """Start the call if it is new, wait up to `wait` seconds for it, and return the reply."""
        call_id = request["id"]
        if call_id not in self._calls:
            if "parts" in request:
                paths = [Path(PARTS_DIR, f"{call_id}.{part}") for part in range(request["parts"])]
                request["call"] = json.loads(b"".join(path.read_bytes() for path in paths))
                for path in paths:
                    path.unlink()
            if "call" not in request:
                return b"U"
            self._remember(call_id, asyncio.create_task(self._dispatch(**request["call"])))
        call = self._calls[call_id]
        await asyncio.wait([call], timeout=request["wait"])
        if not call.done():
            return b"P"
        result = b'{"error": "ProviderError", "message": "cancelled or expired"}' if call.cancelled() else call.result()
        end = request["offset"] + SLICE_BYTES
        return (b"M" if end < len(result) else b"D") + result[request["offset"] : end]

    def _remember(self, call_id: str, call: asyncio.Future[bytes]) -> None:
        """Keep `call` under its id, and drop its result some time after it finishes."""
        self._calls[call_id] = call
        call.add_done_callback(
            lambda _: call.get_loop().call_later(KEEP_RESULT_SECONDS, self._calls.update, {call_id: self._expired})
        )

    async def _dispatch(self, verb: str, **arguments: Any) -> bytes:
        """Run the method `verb`, and return its value or its error as JSON."""
        try:
            return json.dumps({"value": await getattr(self, verb)(**arguments)}).encode()
        except Exception as error:
            kind = "SandboxError" if isinstance(error, SandboxError) else "ProviderError"
            return json.dumps({"error": kind, "message": str(error) or repr(error)}).encode()

    async def cancel(self, call_id: str) -> None:
        """Cancel a call, and wait for it to end."""
        if call_id not in self._calls:  # it may be on its way, and must then not start
            self._remember(call_id, asyncio.get_running_loop().create_future())
        self._calls[call_id].cancel()
        await asyncio.wait([self._calls[call_id]])

    async def run(self, argv: list[str], stdin: str, folder: str | None) -> str:
        """Run a program on the VM and return its output. `folder` is a base64 tar of its working directory."""
        with tempfile.TemporaryDirectory() as cwd:
            if folder:  # our own archive, of a build's context
                with tarfile.open(fileobj=io.BytesIO(base64.b64decode(folder))) as tar:
                    tar.extraction_filter = getattr(tarfile, "fully_trusted_filter", None)
                    await asyncio.to_thread(tar.extractall, cwd)
            return await processes.run(argv, stdin, Path(cwd))

    async def open(self, container: str, settings: dict[str, Any]) -> None:
        """Start a container, and keep the connection to its supervisor."""
        stack = AsyncExitStack()
        connection = await stack.enter_async_context(run_container(DockerEngine(), container, settings))
        self._containers[container] = connection, stack

    async def close(self, container: str) -> None:
        """Remove a container, if it is open."""
        if container in self._containers:
            _, stack = self._containers.pop(container)
            await stack.aclose()

    async def exec(self, shell: list[Any], command: str, timeout: float | None, limit: int) -> tuple[Any, float]:
        """Run a command, and return its Result as a dict and the seconds that it took."""
        start = time.monotonic()
        result = await self._shell(*shell).exec(command, timeout=timeout, limit=limit)
        return asdict(result), time.monotonic() - start

    async def upload(self, shell: list[Any], tar: str, target: str) -> None:
        """Extract the base64 archive `tar` into the folder `target`."""
        await self._shell(*shell).unpack(io.BytesIO(base64.b64decode(tar)), target)

    async def download(self, shell: list[Any], path: str, limit: int) -> str | None:
        """Return a file's bytes as base64, or None if there is no such file."""
        data = await self._shell(*shell).download(path, limit=limit)
        return None if data is None else base64.b64encode(data).decode()

    async def become(self, shell: list[Any], user: str | None) -> None:
        """Switch the shell to `user`."""
        await self._shell(*shell).become(user)

    async def open_stream(self, name: str, container: str, workdir: str, user: str, target: str | int) -> None:
        """Open a stream into a container, and keep it under `name`."""
        stack = AsyncExitStack()
        shell = self._shell(container, workdir, AGENT_ROLE)
        opening = open_container_stream(DockerEngine(), container, shell, user, target)
        self._streams[name] = await stack.enter_async_context(opening), stack

    async def read_stream(self, name: str) -> str:
        """Wait for a stream's next bytes, and return them as base64."""
        return base64.b64encode(await self._streams[name][0].read()).decode()

    async def write_stream(self, name: str, data: str) -> None:
        """Send the base64 `data` on a stream."""
        await self._streams[name][0].write(base64.b64decode(data))

    async def close_stream(self, name: str) -> None:
        """Close a stream, if it is open."""
        if name in self._streams:
            await self._streams.pop(name)[1].aclose()

    def _shell(self, container: str, workdir: str, role: int) -> StreamShell:
        connection, _ = self._containers[container]
        return StreamShell(connection, workdir, role)


async def main() -> None:
    """Serve on the relay's socket until the VM stops."""
    server = await asyncio.start_unix_server(Relay().serve, SOCKET)
    os.chmod(SOCKET, 0o666)  # we may be root, and Boat's commands are not
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
