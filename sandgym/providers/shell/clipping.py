"""Keeps a command's output within a limit."""

# What is kept of background output while no command is running.
IDLE_LIMIT = 4096


class ClippedBuffer:
    """Keeps the first and last bytes of a stream, `limit` in all, and counts the bytes cut between them."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._data = bytearray()
        self.bytes_cut = 0

    def add(self, data: bytes) -> None:
        """Append `data`, and cut from the middle whatever exceeds the limit."""
        self._data += data
        excess = len(self._data) - self._limit
        if excess > 0:
            middle = self._limit // 2
            del self._data[middle : middle + excess]
            self.bytes_cut += excess

    def __bytes__(self) -> bytes:
        data = bytes(self._data)
        if not self.bytes_cut:
            return data
        middle = self._limit // 2
        return join_around_cut(data[:middle], self.bytes_cut, data[middle:])


def join_around_cut(head: bytes, bytes_cut: int, tail: bytes) -> bytes:
    """Join the two ends of an output, with a line between them that says how much is missing."""
    return b"%b\n[... %d bytes cut ...]\n%b" % (head, bytes_cut, tail)


def clip_text(text: str, limit: int) -> str:
    """Keep the first and last bytes of `text`, `limit` in all."""
    buffer = ClippedBuffer(limit)
    buffer.add(text.encode(errors="replace"))
    return bytes(buffer).decode(errors="replace")
