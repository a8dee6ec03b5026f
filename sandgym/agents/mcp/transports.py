"""Transports for the official MCP client that go through the sandbox, and so reach only what its agent could."""

import asyncio
import shlex
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
from mcp import types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from sandgym.agents.mcp.servers import LOOPBACK_HOSTS, McpServer
from sandgym.envs.env import Env
from sandgym.errors import ProviderError, SandboxError
from sandgym.providers.base import Stream
from sandgym.providers.egress.proxy import PROXY_PORT
from sandgym.providers.shell.streams import SocketStream
from sandgym.utils.aio import run_until_first

MAX_MESSAGE_BYTES = 16 * 2**20
LISTEN_POLL_SECONDS = 0.2
OUTAGE_STATUSES = 401, 404, 408, 429, 502, 503, 504  # with 404, the session is lost
CONNECTED = b"."
CONNECT_SCRIPT = "exec 3<>{address} || exit; printf .; exec 4<&0; cat <&4 >&3 & cat <&3; kill $!"


def open_transport(env: Env, server: McpServer, on_outage: Callable[[int], None]) -> AbstractAsyncContextManager[Any]:
    """Open the pair of message streams that the client reads from and writes to.

    `on_outage` is given each HTTP status that no call's arguments could have caused.
    """
    return _open_stdio(env, server) if server.transport == "stdio" else _open_http(env, server, on_outage)


@asynccontextmanager
async def _open_stdio(env: Env, server: McpServer) -> AsyncIterator[Any]:
    to_client, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, from_client = anyio.create_memory_object_stream[SessionMessage]()

    async def read_messages() -> None:
        unread = b""
        with to_client, suppress(anyio.BrokenResourceError):
            while len(unread) < MAX_MESSAGE_BYTES and (data := await stream.read()):
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    with suppress(ValueError):  # many servers log to stdout
                        await to_client.send(SessionMessage(types.jsonrpc_message_adapter.validate_json(line)))

    async def write_messages() -> None:
        with from_client:
            async for sent in from_client:
                await stream.write(sent.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")

    command = shlex.join([server.command, *server.args])
    async with env.sandbox.open_stream(command) as stream, anyio.create_task_group() as tasks:
        tasks.start_soon(read_messages)
        tasks.start_soon(write_messages)
        with incoming, outgoing:
            yield incoming, outgoing
        tasks.cancel_scope.cancel()


@asynccontextmanager
async def _open_http(env: Env, server: McpServer, on_outage: Callable[[int], None]) -> AsyncIterator[Any]:
    async def check_status(response: httpx2.Response) -> None:
        if response.request.method == "POST" and response.status_code in OUTAGE_STATUSES:
            on_outage(response.status_code)

    await _wait_until_listening(env, server)
    async with _forward_socket(env, server) as path:

        def make_client(headers: Any = None, timeout: Any = None, auth: Any = None) -> httpx2.AsyncClient:
            transport = httpx2.AsyncHTTPTransport(uds=path)
            return httpx2.AsyncClient(
                transport=transport,
                headers=server.headers,
                timeout=None,
                trust_env=False,
                event_hooks={"response": [check_status]},
            )

        if server.transport == "sse":
            async with sse_client(server.url, httpx_client_factory=make_client) as streams:
                yield streams
        else:
            async with (
                make_client() as client,
                streamable_http_client(server.url, http_client=client, keep_open_on_network_error=True) as streams,
            ):
                yield streams


async def _wait_until_listening(env: Env, server: McpServer) -> None:
    while True:
        with suppress(SandboxError):
            async with _connect(env, server):
                return
        await asyncio.sleep(LISTEN_POLL_SECONDS)


@asynccontextmanager
async def _forward_socket(env: Env, server: McpServer) -> AsyncIterator[str]:
    """Yield the path of a socket on the host, each of whose connections goes on to the server."""
    connections: set[asyncio.Task[None]] = set()

    async def carry(client: SocketStream) -> None:
        try:
            with suppress(SandboxError, ProviderError):  # the client sees its connection close
                async with _connect(env, server) as upstream:
                    await _join(client, upstream)
        finally:
            client.writer.close()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(carry(SocketStream(reader, writer)))
        connections.add(task)
        task.add_done_callback(connections.discard)

    with tempfile.TemporaryDirectory(prefix="sandgym-", dir="/tmp") as folder:  # a socket's path must be short
        listener = await asyncio.start_unix_server(accept, f"{folder}/mcp")
        try:
            yield f"{folder}/mcp"
        finally:
            listener.close()
            for task in connections:
                task.cancel()
            await asyncio.gather(*connections, return_exceptions=True)


@asynccontextmanager
async def _connect(env: Env, server: McpServer) -> AsyncIterator[Stream]:
    """Connect to the server from inside the sandbox. Raises SandboxError if that fails."""
    network = env.current_step.acting.network or env.task.sandbox.network
    if network == "allowlist" and server.host not in LOOPBACK_HOSTS:
        async with env.sandbox.open_stream(PROXY_PORT) as stream:
            await stream.write(f"CONNECT {server.host}:{server.port} HTTP/1.1\r\n\r\n".encode())
            if b" 200 " not in await stream.read():
                raise SandboxError(f"the allowlist's proxy cannot reach {server.host}")
            yield stream
        return
    address = shlex.quote(f"/dev/tcp/{server.host}/{server.port}")
    async with env.sandbox.open_stream(CONNECT_SCRIPT.format(address=address)) as stream:
        if await stream.read() != CONNECTED:  # an HTTP server says nothing first
            raise SandboxError(f"nothing answers at {server.host}:{server.port}")
        yield stream


async def _join(first: Stream, second: Stream) -> None:
    """Copy bytes both ways until either stream ends."""

    async def copy(source: Stream, target: Stream) -> None:
        while data := await source.read():
            await target.write(data)

    await run_until_first(copy(first, second), copy(second, first))
