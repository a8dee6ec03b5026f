"""Splits a sandbox's output into replies, in bounded memory."""

import asyncio
import secrets

from sandgym.providers.shell.clipping import IDLE_LIMIT, ClippedBuffer

STATUS_BYTES = 3


class ShellReply:
    """Parses one reply of the supervisor: output, then a random marker, then three digits of exit status.

    `status` is None until the whole reply has arrived.
    """

    def __init__(self, limit: int) -> None:
        self.marker = secrets.token_hex(16).encode()
        self.output = ClippedBuffer(limit)
        self.status: int | None = None
        self._pending = b""  # may be the start of the marker

    def feed(self, data: bytes) -> bytes:
        """Consume `data`, and return whatever follows the end of the reply."""
        data = self._pending + data
        self._pending = b""
        start = data.find(self.marker)
        end = start + len(self.marker) + STATUS_BYTES
        if start < 0 or end > len(data):
            trailer_size = len(self.marker) + STATUS_BYTES
            self.output.add(data[:-trailer_size])
            self._pending = data[-trailer_size:]
            return b""
        self.output.add(data[:start])
        digits = data[end - STATUS_BYTES : end]
        self.status = int(digits) if digits.isdigit() else 255
        return data[end:]

    def flush(self) -> None:
        """Move the bytes that were held back into the output, once the stream has ended with no marker."""
        self.output.add(self._pending)


class Channel:
    """Reads a stream of replies. It reads continuously, or a server that logs would block on a full pipe."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        self._background_output = ClippedBuffer(IDLE_LIMIT)
        self._reply: ShellReply | None = None
        self._answered = asyncio.Event()
        self._reader_task = asyncio.create_task(self._read(reader))

    def expect(self, limit: int) -> ShellReply:
        """Begin the next reply. As in a terminal, it starts with what background jobs wrote meanwhile."""
        self._reply = ShellReply(limit)
        self._reply.output.add(bytes(self._background_output))
        self._background_output = ClippedBuffer(IDLE_LIMIT)
        self._answered.clear()
        return self._reply

    async def wait_for_reply(self) -> None:
        """Wait for the end of the reply or of the stream."""
        if not self._reader_task.done():
            await self._answered.wait()

    async def close(self) -> None:
        """Stop reading the stream."""
        self._reader_task.cancel()
        await asyncio.wait([self._reader_task])

    async def _read(self, reader: asyncio.StreamReader) -> None:
        try:
            while data := await reader.read(2**18):
                if self._reply is None:
                    self._background_output.add(data)
                    await asyncio.sleep(0.005)  # a flood in the background must not take over the event loop
                    continue
                self._background_output.add(self._reply.feed(data))
                if self._reply.status is not None:
                    self._reply = None
                    self._answered.set()
        finally:
            if self._reply:  # the last output of a shell that died says why
                self._reply.flush()
            self._answered.set()
