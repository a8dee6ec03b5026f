"""The egress proxy: an HTTP proxy on the host, which is the only way out of a sandbox under an allowlist."""

import asyncio
import re
import socket
from collections.abc import Coroutine, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from ipaddress import IPv6Address, ip_address
from typing import Self
from urllib.parse import urlsplit

from sandgym.errors import ProviderError
from sandgym.providers.base import Network, SandboxSpec
from sandgym.providers.egress.allowlist import is_allowed, normalize_allowed_hosts, normalize_host
from sandgym.providers.egress.server_name import read_server_name
from sandgym.providers.shell.sandbox import ShellSandbox

PROXY_PORT = 18763  # on the sandbox's loopback
CHUNK_BYTES = 2**16
CONNECT_SECONDS = 30
MAX_CONNECTIONS = 64
MAX_RECORDED_HOSTS = 100
REPLACED_HEADERS = re.compile(rb"(?i)(host|connection|keep-alive|proxy-[a-z]+)\s*:")


def add_proxy_variables(spec: SandboxSpec) -> SandboxSpec:
    """Return `spec` with the variables that send programs to the proxy, if it has an allowlist in any phase."""
    if "allowlist" not in spec.networks:
        return spec
    url = f"http://127.0.0.1:{PROXY_PORT}"
    variables = {"http_proxy": url, "https_proxy": url, "no_proxy": "localhost,127.0.0.1,::1"}
    variables |= {name.upper(): value for name, value in variables.items()}
    return replace(spec, env={**variables, "NODE_USE_ENV_PROXY": "1", **spec.env})


class Refusal(Exception):
    """The proxy answers with this status and message, instead of connecting."""

    def __init__(self, status: str, message: str) -> None:
        body = f"sandgym: {message}\n".encode(errors="replace")
        head = f"HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nContent-Length: {len(body)}\r\nConnection: close"
        self.response = f"{head}\r\n\r\n".encode() + body


@dataclass(frozen=True)
class Request:
    """Where a client wants to go. `head` is what the server gets first, which is nothing for CONNECT."""

    host: str
    port: int
    head: bytes


class EgressProxy:
    """Serves one sandbox for an `async with` block. It follows that sandbox's network, and records its refusals."""

    def __init__(self, sandbox: ShellSandbox, spec: SandboxSpec) -> None:
        self._refused_hosts = sandbox.refused_hosts
        self._listener: socket.socket | None = None
        self._services: list[asyncio.Task[None]] = []
        self._connections: set[asyncio.Task[None]] = set()
        self._hosts_by_task: dict[asyncio.Task[None] | None, str] = {}
        self._free_connections = asyncio.Semaphore(MAX_CONNECTIONS)
        self._set_policy(spec.network, spec.allowed_hosts)
        sandbox.apply_allowlist = self._set_policy

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        has_failed = any(task.done() for task in self._services)
        tasks = [*self._services, *self._connections]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._listener:
            self._listener.close()
        if has_failed and not error_type:  # or the episode would be graded on an outage
            raise ProviderError("the egress proxy was lost")

    def keep_running(self, service: Coroutine[None, None, None]) -> None:
        """Run what brings connections to the proxy. If it ends before the proxy does, the sandbox has failed."""
        self._services.append(asyncio.create_task(service))

    def accept_from(self, listener: socket.socket) -> None:
        """Serve the connections of a listening socket, which is closed with the proxy."""
        listener.setblocking(False)
        self._listener = listener
        self.keep_running(self._accept(listener))

    def serve(self, connection: socket.socket) -> asyncio.Task[None]:
        """Serve one client's connection, in the background."""
        task = asyncio.create_task(self._serve(connection))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)
        return task

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            await self._free_connections.acquire()  # so that a sandbox cannot use up our descriptors
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            self.serve(connection).add_done_callback(lambda _: self._free_connections.release())

    def _set_policy(self, network: Network, allowed_hosts: Sequence[str]) -> None:
        """Take up a phase's network, and end the connections that it does not allow."""
        self._is_public = network == "public"
        self._allowed_hosts = normalize_allowed_hosts(network, allowed_hosts)
        for task, host in self._hosts_by_task.items():
            if task and not self._allows(host):
                task.cancel()

    def _allows(self, host: str) -> bool:
        return self._is_public or is_allowed(host, self._allowed_hosts)

    def _refuse(self, host: str, port: int, reason: str) -> Refusal:
        """Add `host:port` to the sandbox's refused hosts, and return the Refusal to answer with."""
        place = f"{host!a:.255}".strip("'\"") + f":{port}"
        if place not in self._refused_hosts and len(self._refused_hosts) < MAX_RECORDED_HOSTS:
            self._refused_hosts.append(place)
        return Refusal("403 Forbidden", f"{place} {reason}")

    async def _serve(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=connection)
        try:
            with suppress(OSError, EOFError, asyncio.LimitOverrunError):
                try:
                    await self._carry(_parse_request(await reader.readuntil(b"\r\n\r\n")), reader, writer)
                except Refusal as refusal:
                    writer.write(refusal.response)
                writer.close()
                await writer.wait_closed()
        finally:
            self._hosts_by_task.pop(asyncio.current_task(), None)
            if not writer.is_closing() or writer.transport.get_write_buffer_size():
                writer.transport.abort()

    async def _carry(self, request: Request, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Connect to the server, and copy both ways until it has finished."""
        if not self._allows(request.host):
            raise self._refuse(request.host, request.port, "is not on this task's network allowlist")
        self._hosts_by_task[asyncio.current_task()] = request.host
        server_reader, server_writer = await self._connect(request)
        if not request.head:
            writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")

        async def send() -> None:
            with suppress(OSError):
                # An allowed name may share its server with others, as on a CDN. The client says again which it wants.
                first_bytes, name = (request.head, None) if request.head else await read_server_name(reader)
                if name and not self._allows(name := normalize_host(name)):
                    self._refuse(name, request.port, "")
                    server_writer.transport.abort()
                    return
                server_writer.write(first_bytes)
                await _copy(reader, server_writer)
                server_writer.write_eof()

        sending = asyncio.create_task(send())
        with closing(server_writer):
            try:
                await _copy(server_reader, writer)
            finally:
                sending.cancel()

    async def _connect(self, request: Request) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Connect to an address of the request's host that is not private to this machine."""
        problem = "it has no address"
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                found = await asyncio.get_running_loop().getaddrinfo(request.host, None, type=socket.SOCK_STREAM)
                addresses = [str(address[0]) for *_, address in found if not _is_private_to_host(str(address[0]))]
                if not addresses:
                    raise self._refuse(request.host, request.port, "is a loopback or link-local address")
                for address in addresses:
                    try:
                        return await asyncio.open_connection(address, request.port)
                    except OSError as error:
                        problem = str(error)
        except (OSError, UnicodeError) as error:
            problem = str(error) or "it timed out"
        raise Refusal("502 Bad Gateway", f"could not connect to {request.host}: {problem}")


def _parse_request(head: bytes) -> Request:
    """Parse the head of `CONNECT host:port`, or of a request for an http:// URL."""
    request_line, *headers = head.rstrip().splitlines() or [b""]
    try:
        method, target, version = request_line.decode("ascii").split(" ")
        url = urlsplit(f"//{target}" if method == "CONNECT" else target)
        host, port = normalize_host(url.hostname or ""), url.port
    except ValueError:
        raise Refusal("400 Bad Request", "this is an HTTP proxy") from None
    if method == "CONNECT" and host and port:
        return Request(host, port, b"")
    if url.scheme != "http" or not host:
        raise Refusal("400 Bad Request", "this proxy takes CONNECT, or an http:// URL")
    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    # The server is asked to close after one reply, since the client may send its next request for any other host.
    lines = [f"{method} {path} {version}", f"Host: {url.netloc.rpartition('@')[2]}", "Connection: close"]
    kept_headers = [header for header in headers if not REPLACED_HEADERS.match(header)]
    return Request(host, port or 80, b"\r\n".join([*map(str.encode, lines), *kept_headers, b"", b""]))


def _is_private_to_host(text: str) -> bool:
    """Return whether an address leads to this machine's loopback services, or to a cloud's metadata service."""
    address = ip_address(text)
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    return address.is_loopback or address.is_link_local or address.is_unspecified


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(CHUNK_BYTES):
        writer.write(data)
        await writer.drain()
