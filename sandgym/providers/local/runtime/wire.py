"""Calls over a Unix socket, with descriptors attached. No sandboxed program ever holds either end.

A request is (id, verb, arguments), and its descriptors become the last arguments. A reply is (id, error, value), where
an error is (errno, message). A value that is a socket travels as a descriptor.
"""

import array
import errno
import marshal
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import closing

from sandgym.providers.local.runtime import linux

TYPE_CHECKING = False  # importing `typing` would add a fifth to the launcher's start
if TYPE_CHECKING:
    from typing import Any

HEADER = struct.Struct("QB")  # the message's length, and how many descriptors come with it
READ_BYTES = 2**16
TRUNCATED = int(socket.MSG_CTRUNC)
ANCILLARY_BYTES = socket.CMSG_SPACE(8 * 4)


def encode(message: "Any", descriptors: Sequence[int] = ()) -> tuple[bytes, list[tuple[int, int, bytes]]]:
    """Return the bytes of `message`, and the ancillary data with which `sendmsg` attaches `descriptors`."""
    body = marshal.dumps(message)
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors).tobytes())] if descriptors else []
    return HEADER.pack(len(body), len(descriptors)) + body, rights


class Endpoint:
    """One end of a Unix socket that carries calls. It frames messages, and answers requests."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._data = bytearray()
        self._descriptors = array.array("i")
        self.requests: list[tuple[Any, list[int]]] = []
        """The requests that have been read and not yet answered, each with its descriptors."""

    def receive(self) -> "list[tuple[Any, list[int]]]":
        """Read once, and return the messages that this completes, each with its descriptors. May raise EOFError."""
        try:
            data, ancillary, flags, _ = self.socket.recvmsg(READ_BYTES, ANCILLARY_BYTES, socket.MSG_CMSG_CLOEXEC)
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        if flags & TRUNCATED:
            raise OSError(errno.EMFILE, "too many open files")
        self._data += data
        for _, _, rights in ancillary:
            self._descriptors.frombytes(rights)
        messages = []
        while len(self._data) >= HEADER.size:
            length, count = HEADER.unpack_from(self._data)
            end = HEADER.size + length
            if len(self._data) < end:
                break
            messages.append((marshal.loads(self._data[HEADER.size : end]), self._descriptors[:count].tolist()))
            del self._data[:end], self._descriptors[:count]
        return messages

    def answer_requests(self, server: object) -> None:
        """Answer each request with the method of `server` that it names. If none is waiting, read once."""
        if not self.requests:
            self.requests = self.receive()
        while self.requests:
            (request_id, verb, arguments), descriptors = self.requests.pop(0)
            try:
                value = getattr(server, verb)(*arguments, *descriptors)
            except EOFError:
                raise
            except Exception as error:  # our own end would pass for a kill from outside
                self.reply(request_id, error=error)
            else:
                self.reply(request_id, value)

    def reply(self, request_id: int, value: object = None, *, error: Exception | None = None) -> None:
        """Send a reply. A socket that is sent is closed here."""
        failure = error and (getattr(error, "errno", None) or errno.EINVAL, describe_error(error))
        if isinstance(value, socket.socket):
            with closing(value):
                self.send((request_id, None, None), [value.fileno()])
        else:
            self.send((request_id, failure, value))

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """Send any message. Raises EOFError if the other end has closed."""
        data, rights = encode(message, descriptors)
        try:
            sent = self.socket.sendmsg([data], rights)
            if sent < len(data):
                self.socket.sendall(memoryview(data)[sent:])
        except ConnectionError:
            raise EOFError from None


def describe_error(error: Exception) -> str:
    """Say what failed, and on which file."""
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    return f"{error.filename}: {error.strerror}" if isinstance(error.filename, str) else error.strerror


def serve(endpoint: Endpoint, server: object) -> None:
    """Answer requests until sandgym closes the socket."""
    try:
        while True:
            endpoint.answer_requests(server)
    except EOFError:
        return


def fork_server(
    main: Callable[[Endpoint], object], namespaces: int = 0, keep: Sequence[int] = ()
) -> tuple[int, socket.socket]:
    """Run `main` in a child that has no descriptor but a new socket and `keep`. Return its id, and the other end."""
    ours, theirs = socket.socketpair()

    def child() -> None:
        linux.close_other_descriptors([theirs.fileno(), *keep])
        main(Endpoint(theirs))

    with closing(theirs):
        return linux.fork(child, namespaces), ours
