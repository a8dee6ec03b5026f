"""The host's end of the shell protocol. The other end is `supervisor.sh`, and a provider joins the two."""

import asyncio
import os
import posixpath
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from sandgym.errors import SandboxError
from sandgym.providers.base import DOWNLOAD_LIMIT, OUTPUT_LIMIT, Files, Result
from sandgym.providers.shell.archive import pack_files
from sandgym.providers.shell.framing import Channel, ShellReply

# Without its comment lines, which bash would read anew for each sandbox.
SUPERVISOR = re.sub(rb"(?m)^ *(#.*\n)?", b"", Path(__file__).with_name("supervisor.sh").read_bytes())
REPLY_SECONDS = 60
STOP_SECONDS = 20
TIMEOUT_SLICES = 10
NO_SUCH_FILE = 44  # the exit status of `get`
TIMED_OUT = 124
AGENT_ROLE = 0  # each grader has a role of its own, numbered from 1
SHELL_LOST = "the shell was lost"
NUL_IN_COMMAND = Result("bash: a command cannot hold a NUL byte\n", 2)
BASH_NOT_FOUND = re.compile(r"bash\W* (executable file )?not found in \$PATH")

Streams = tuple[asyncio.StreamWriter, asyncio.StreamReader, asyncio.StreamReader]
"""The supervisor's stdin, stdout and stderr."""

ClassifyFailure = Callable[[str], Awaitable[Exception]]
"""Makes the error to raise when the supervisor stops responding. Only the provider can tell whose fault that is."""


def supervisor_argv(workdir: str, user: str = "", entrypoint: Sequence[str] = (), *, keep: bool = False) -> list[str]:
    """Return the command line that a provider runs as root and as process 1 of a sandbox.

    The script itself follows on stdin, where `pgrep -f` does not find it. With `keep`, the agent's processes stay alive
    during grading.
    """
    loader = f'read -rN{len(SUPERVISOR)}; eval "$REPLY"'
    return ["bash", "-c", loader, "sandgym", workdir, user, "keep" if keep else "", *entrypoint]


def describe_start_failure(error: Exception) -> str:
    """Say why a sandbox did not start, in plain words if its image lacks the supervisor's interpreter."""
    if BASH_NOT_FOUND.search(str(error)):
        return "the image has no bash, which sandgym needs; add it to the image (Alpine: RUN apk add bash)"
    return str(error)


class Connection:
    """Sends requests to one supervisor, one at a time."""

    def __init__(self, streams: Streams, classify_failure: ClassifyFailure) -> None:
        stdin, stdout, stderr = streams
        self._stdin = stdin
        self._stdout = Channel(stdout)
        self._stderr = Channel(stderr)
        self._classify_failure = classify_failure
        self.role = AGENT_ROLE
        """The role that sent the last request."""
        self.agent_user: str | None = None
        """The user that the agent's shell has become, or None for the image's."""
        self._lock = asyncio.Lock()
        self._in_sync = True  # false from a request to its reply, and permanently if that never comes

    async def run(self, role: int, command: str, timeout: float | None, limit: int) -> Result:
        """Run `command` in the shell of `role`. On a timeout or a cancellation, the supervisor kills it."""
        channel = self._stdout if role == AGENT_ROLE else self._stderr
        async with self._lock:
            reply = await self._begin_request(channel, limit, "run", role, command)
            timed_out = False
            try:
                timed_out = not await _wait_for_reply(channel, timeout)
            finally:
                if reply.status is None:  # also when cancelled, or the command would run on into the grading
                    self._send("stop", "", "", "", "")
                    with suppress(TimeoutError):
                        async with asyncio.timeout(STOP_SECONDS):
                            await channel.wait_for_reply()
                self._in_sync = reply.status is not None
        if reply.status is None:
            raise await self._classify_failure(SHELL_LOST)
        output = bytes(reply.output).decode(errors="replace")
        return Result(output, reply.status, timed_out and reply.status == TIMED_OUT)

    async def request(
        self,
        verb: str,
        role: int,
        path: str = "",
        size: int = 0,
        body: IO[bytes] | None = None,
        limit: int = OUTPUT_LIMIT,
    ) -> ShellReply:
        """Send a request other than `run`, followed by any `body`, and return the reply."""
        if "\0" in path:
            raise SandboxError(f"{path!r} is not a path")
        async with self._lock:
            if verb == "get" and role != AGENT_ROLE:  # see `pause` in supervisor.sh
                await self._transfer("pause", role, "", 0, None, OUTPUT_LIMIT)
            return await self._transfer(verb, role, path, size, body, limit)

    async def _transfer(
        self, verb: str, role: int, path: str, size: int, body: IO[bytes] | None, limit: int
    ) -> ShellReply:
        reply = await self._begin_request(self._stderr, limit, verb, role, path, str(size))
        with suppress(TimeoutError, ConnectionError):
            while body and not self._stdin.is_closing() and (chunk := body.read(2**20)):
                self._stdin.write(chunk)
                async with asyncio.timeout(REPLY_SECONDS):
                    await self._stdin.drain()
            async with asyncio.timeout(REPLY_SECONDS):
                await self._stderr.wait_for_reply()
        self._in_sync = reply.status is not None
        if reply.status is None:
            raise await self._classify_failure(_last_line(reply) or SHELL_LOST)
        return reply

    async def close(self) -> None:
        """Stop reading the supervisor's output."""
        await asyncio.gather(self._stdout.close(), self._stderr.close())

    async def _begin_request(
        self, channel: Channel, limit: int, verb: str, role: int, first: str, second: str = ""
    ) -> ShellReply:
        """Send a request's five fields, and return the reply that `channel` will fill in."""
        if not self._in_sync:
            raise await self._classify_failure(SHELL_LOST)
        self._in_sync = False
        self.role = role
        reply = channel.expect(limit)
        self._send(verb, str(role), reply.marker.decode(), first, second)
        return reply

    def _send(self, *fields: str) -> None:
        if not self._stdin.is_closing():
            self._stdin.write("".join(f"{field}\0" for field in fields).encode(errors="replace"))


@asynccontextmanager
async def connect(streams: Streams, classify_failure: ClassifyFailure) -> AsyncIterator[Connection]:
    """Boot the supervisor at the other end of `streams`. After the block, closing them is up to the provider."""
    connection = Connection(streams, classify_failure)
    try:
        streams[0].write(SUPERVISOR)
        reply = await connection.request("boot", AGENT_ROLE)
        if reply.status:
            raise SandboxError(_last_line(reply))
        yield connection
    finally:
        await connection.close()


@dataclass(frozen=True)
class StreamShell:
    """The Shell of one role, over a connection to a supervisor."""

    connection: Connection
    workdir: str
    role: int = AGENT_ROLE

    async def exec(self, command: str, *, timeout: float | None = None, limit: int = OUTPUT_LIMIT) -> Result:
        if "\0" in command:
            return NUL_IN_COMMAND
        return await self.connection.run(self.role, command, timeout, limit)

    async def upload(self, files: Files, target: str) -> None:
        async with pack_files(files) as tar:
            await self.unpack(tar, target)

    async def unpack(self, tar: IO[bytes], target: str) -> None:
        """Extract the archive `tar` into the sandbox's folder `target`."""
        size = tar.seek(0, os.SEEK_END)
        tar.seek(0)
        reply = await self.connection.request("put", self.role, posixpath.join(self.workdir, target), size, tar)
        if reply.status:
            raise SandboxError(f"could not upload to {target}: {_last_line(reply)}")

    async def download(self, path: str, *, limit: int = DOWNLOAD_LIMIT) -> bytes | None:
        full_path = posixpath.join(self.workdir, path)
        reply = await self.connection.request("get", self.role, full_path, limit + 1, limit=limit)
        if reply.status == NO_SUCH_FILE:
            return None
        if reply.status:
            raise SandboxError(f"could not read {path}")
        if reply.output.bytes_cut:
            raise SandboxError(f"{path} is larger than {limit} bytes")
        return bytes(reply.output)

    async def become(self, user: str | None) -> None:
        reply = await self.connection.request("become", self.role, user or "")
        if reply.status:
            raise SandboxError(_last_line(reply))
        if self.role == AGENT_ROLE:
            self.connection.agent_user = user


def _last_line(reply: ShellReply) -> str:
    return bytes(reply.output).decode(errors="replace").strip().rpartition("\n")[2]


async def _wait_for_reply(channel: Channel, timeout: float | None) -> bool:
    """Wait for a reply, and return whether it came in time.

    The time is counted in slices. A blocked event loop then uses up only one, and does not time out a command whose
    reply has been waiting to be read.
    """
    for _ in range(TIMEOUT_SLICES):
        with suppress(TimeoutError):
            async with asyncio.timeout(None if timeout is None else timeout / TIMEOUT_SLICES):
                await channel.wait_for_reply()
                return True
    return False
