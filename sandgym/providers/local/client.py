"""Calls a process of the runtime, as `runtime/wire.py` describes."""

import asyncio
import itertools
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sandgym.errors import ProviderError
from sandgym.providers.local.runtime import wire
from sandgym.utils.aio import run_shielded

KILLED_FROM_OUTSIDE = "the sandbox was killed from outside"
EXIT_SECONDS = 10


class CallError(OSError):
    """A call failed at the other end, which is still there."""

    def __str__(self) -> str:
        return self.strerror or ""


class Client:
    """Calls one process of the runtime over its socket. Calls may overlap. No agent can end that process."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._endpoint = wire.Endpoint(connection)
        self._loop = asyncio.get_running_loop()
        self._call_ids = itertools.count()
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._sending = asyncio.Lock()
        self._end_reason = ""
        self._ended: asyncio.Future[None] = self._loop.create_future()
        self._loop.add_reader(connection.fileno(), self._read_replies)

    @property
    def has_ended(self) -> bool:
        """Whether the socket is closed."""
        return self._ended.done()

    async def call(self, verb: str, *arguments: object, descriptors: Sequence[int] = ()) -> Any:
        """Call a method, and return its value. Raises CallError, or ProviderError if the process has ended."""
        return await (await self.send(verb, *arguments, descriptors=descriptors))

    async def connect(self, verb: str, *arguments: object, descriptors: Sequence[int] = ()) -> "Client":
        """Call a method that starts another process of the runtime, and return a client of that."""
        reply = await self.send(verb, *arguments, descriptors=descriptors)
        try:
            return Client(await reply)
        except asyncio.CancelledError:
            if reply.done() and not reply.cancelled() and not reply.exception():
                reply.result().close()
            raise

    async def send(self, verb: str, *arguments: object, descriptors: Sequence[int] = ()) -> asyncio.Future[Any]:
        """Send a request, and return the future of its reply."""
        call_id = next(self._call_ids)
        data, rights = wire.encode((call_id, verb, arguments), descriptors)
        reply = self._loop.create_future()
        async with self._sending:
            if self.has_ended:
                raise ProviderError(self._end_reason)
            self._replies[call_id] = reply
            with suppress(ConnectionError):  # the reader finds that too
                rest = self._send_some(memoryview(data), rights)
                if rest:
                    try:  # half a request would spoil the next
                        await run_shielded(self._send_rest(rest, rights if len(rest) == len(data) else []))
                    except asyncio.CancelledError:
                        reply.cancel()
                        raise
        return reply

    async def close(self) -> None:
        """Have the process end, and wait until it has."""
        if self.has_ended:
            return
        with suppress(OSError):
            self._endpoint.socket.shutdown(socket.SHUT_WR)
        giving_up = self._loop.call_later(EXIT_SECONDS, self._end, "the sandbox did not end")
        try:
            await run_shielded(self._ended)
        finally:
            giving_up.cancel()

    def _send_some(self, data: memoryview, rights: list[tuple[int, int, bytes]]) -> memoryview:
        """Send what the socket has room for, and return the rest."""
        try:
            return data[self._endpoint.socket.sendmsg([data], rights) :]
        except BlockingIOError:
            return data

    async def _send_rest(self, data: memoryview, rights: list[tuple[int, int, bytes]]) -> None:
        descriptor = self._endpoint.socket.fileno()
        while data:
            writable: asyncio.Future[None] = self._loop.create_future()
            if not self.has_ended:
                self._loop.add_writer(descriptor, writable.cancel)
            await asyncio.wait([writable, self._ended], return_when=asyncio.FIRST_COMPLETED)
            if self.has_ended:
                return
            self._loop.remove_writer(descriptor)
            rest = self._send_some(data, rights)
            rights = rights if len(rest) == len(data) else []
            data = rest

    def _read_replies(self) -> None:
        try:
            messages = self._endpoint.receive()
        except BlockingIOError:
            return
        except (EOFError, OSError) as error:
            self._end(str(error) or KILLED_FROM_OUTSIDE)
            return
        for (call_id, failure, value), descriptors in messages:
            reply = self._replies.pop(call_id)
            if reply.cancelled():
                for descriptor in descriptors:
                    os.close(descriptor)
            elif failure:
                reply.set_exception(CallError(*failure))
            else:
                reply.set_result(socket.socket(fileno=descriptors[0]) if descriptors else value)

    def _end(self, reason: str) -> None:
        if self.has_ended:
            return
        self._end_reason = reason
        self._loop.remove_reader(self._endpoint.socket.fileno())
        self._loop.remove_writer(self._endpoint.socket.fileno())
        self._endpoint.socket.close()
        self._ended.set_result(None)
        for reply in self._replies.values():
            if not reply.done():
                reply.set_exception(ProviderError(reason))
