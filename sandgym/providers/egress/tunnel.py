"""Carries many connections over one stream, from a sandbox's loopback to the host.

This file also runs at the sandbox's end, as `python3 -c SOURCE PORT MAX_CONNECTIONS` on its stdin and stdout. So it
must keep to Python 3.7 and the standard library.

A frame is its kind, its connection's number, and a length, followed by that many bytes. The sender of DATA waits for
an ACK before it sends more, so a client that does not read holds up only its own connection. Empty DATA says that no
more will come, and an empty ACK that no more is wanted.
"""

from __future__ import annotations

import asyncio
import itertools
import socket
import struct
import sys
from contextlib import suppress
from typing import Awaitable, Callable

HEADER = struct.Struct("!BII")
OPEN, DATA, ACK = range(3)
CHUNK_BYTES = 2**18
LISTENING = b"!"
MAX_LINE_BYTES = 2**26


class Tunnel:
    """One end of a tunnel. `write` sends bytes to the other end."""

    def __init__(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        self._write = write
        self._writing = asyncio.Lock()
        self._inboxes: dict[tuple[int, int], asyncio.Queue[bytes]] = {}  # by kind and connection
        self._tasks: set[asyncio.Future[None]] = set()

    async def open(self, number: int, connection: socket.socket) -> asyncio.Future[None]:
        """Start to carry a client's connection to the other end. Return a future that ends with it."""
        await self._send(OPEN, number, b"")
        return self._start(number, connection)

    async def receive(
        self, read: Callable[[], Awaitable[bytes]], serve: Callable[[socket.socket], object], max_connections: int
    ) -> None:
        """Take frames from `read` until the other end closes, or breaks the rules: a sandbox's is not trusted.

        `serve` is given each connection that it opens, of which there may be `max_connections` at once.
        """
        data = bytearray()
        try:
            while True:
                more = await read()
                if not more:
                    return
                data += more
                while len(data) >= HEADER.size:
                    kind, number, length = HEADER.unpack_from(data)
                    if not self._is_valid_frame(kind, number, length, max_connections):
                        return
                    end = HEADER.size + length
                    if len(data) < end:
                        break
                    if kind == OPEN:
                        ours, theirs = socket.socketpair()
                        self._start(number, ours)
                        serve(theirs)
                    elif (kind, number) in self._inboxes:
                        self._inboxes[kind, number].put_nowait(bytes(data[HEADER.size : end]))
                    del data[:end]
        finally:
            for task in self._tasks:
                task.cancel()

    def _is_valid_frame(self, kind: int, number: int, length: int, max_connections: int) -> bool:
        if length > CHUNK_BYTES:
            return False
        if kind == OPEN:
            return (DATA, number) not in self._inboxes and len(self._tasks) < max_connections
        return (kind, number) not in self._inboxes or self._inboxes[kind, number].empty()

    def _start(self, number: int, connection: socket.socket) -> asyncio.Future[None]:
        connection.setblocking(False)
        for kind in (DATA, ACK):
            self._inboxes[kind, number] = asyncio.Queue()
        task = asyncio.ensure_future(self._carry(number, connection))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _carry(self, number: int, connection: socket.socket) -> None:
        with connection:
            await asyncio.gather(self._send_from(number, connection), self._deliver_to(number, connection))
        del self._inboxes[DATA, number], self._inboxes[ACK, number]

    async def _send_from(self, number: int, connection: socket.socket) -> None:
        while True:
            try:
                data = await asyncio.get_running_loop().sock_recv(connection, CHUNK_BYTES)
            except OSError:
                data = b""
            await self._send(DATA, number, data)
            if not data or not await self._inboxes[ACK, number].get():
                return

    async def _deliver_to(self, number: int, connection: socket.socket) -> None:
        while True:
            data = await self._inboxes[DATA, number].get()
            if not data:
                break
            try:
                await asyncio.get_running_loop().sock_sendall(connection, data)
            except OSError:
                await self._send(ACK, number, b"")
                return
            await self._send(ACK, number, b".")
        with suppress(OSError):
            connection.shutdown(socket.SHUT_WR)

    async def _send(self, kind: int, number: int, data: bytes) -> None:
        async with self._writing:
            await self._write(HEADER.pack(kind, number, len(data)) + data)


def listen(port: int) -> socket.socket:
    """Listen on loopback. With port 0, the system chooses one."""
    listener = socket.socket()
    listener.bind(("127.0.0.1", port))
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return listener


async def open_stdio() -> tuple[asyncio.StreamReader, asyncio.WriteTransport]:
    """Return this process's stdin and stdout."""
    loop = asyncio.get_running_loop()
    stdin = asyncio.StreamReader(MAX_LINE_BYTES)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(stdin), sys.stdin)
    stdout, _ = await loop.connect_write_pipe(asyncio.Protocol, sys.stdout)
    return stdin, stdout


async def carry_connections(
    listener: socket.socket, max_connections: int, stdin: asyncio.StreamReader, stdout: asyncio.WriteTransport
) -> None:
    """Carry each connection that `listener` gets over `stdin` and `stdout`."""

    async def write(data: bytes) -> None:
        stdout.write(data)  # the acknowledgements bound what waits here

    async def accept() -> None:
        free_connections = asyncio.Semaphore(max_connections)
        for number in itertools.count():
            await free_connections.acquire()
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            (await tunnel.open(number, connection)).add_done_callback(lambda _: free_connections.release())

    tunnel = Tunnel(write)
    await asyncio.gather(accept(), tunnel.receive(lambda: stdin.read(CHUNK_BYTES), socket.socket.close, 0))


async def main(port: int, max_connections: int) -> None:
    """Listen on `port`, say so, and carry its connections."""
    listener = listen(port)
    stdin, stdout = await open_stdio()
    stdout.write(LISTENING)
    await carry_connections(listener, max_connections, stdin, stdout)


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
