"""Carries many connections over one stream, from a sandbox's loopback to the host.

This file also runs at the sandbox's end, as `python3 -c SOURCE PORT MAX_CONNECTIONS` on its stdin and stdout. So it
must keep to Python 3.8 and the standard library.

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

    async def receive(self, read: Callable[[], Awaitable[bytes]], serve: Callable[[socket.socket], object]) -> None:
        """Take frames from `read` until the other end closes. `serve` is given each connection that it opens."""
        data = bytearray()
        try:
            while more := await read():
                data += more
                while len(data) >= HEADER.size:
                    kind, number, length = HEADER.unpack_from(data)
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
        while data := await self._inboxes[DATA, number].get():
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


async def main(port: int, max_connections: int) -> None:
    """Listen on loopback, and carry each connection over stdin and stdout."""
    loop = asyncio.get_running_loop()
    listener = socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN)
    listener.setblocking(False)
    stdin = asyncio.StreamReader()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(stdin), sys.stdin)
    stdout, _ = await loop.connect_write_pipe(asyncio.Protocol, sys.stdout)

    async def write(data: bytes) -> None:
        stdout.write(data)  # the acknowledgements bound what waits here

    async def accept() -> None:
        free_connections = asyncio.Semaphore(max_connections)
        for number in itertools.count():
            await free_connections.acquire()
            connection, _ = await loop.sock_accept(listener)
            (await tunnel.open(number, connection)).add_done_callback(lambda _: free_connections.release())

    tunnel = Tunnel(write)
    stdout.write(LISTENING)
    await asyncio.gather(accept(), tunnel.receive(lambda: stdin.read(CHUNK_BYTES), socket.socket.close))


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
