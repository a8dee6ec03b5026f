"""The host's end of the shell protocol. The other end is `supervisor.sh`, and a provider joins the two."""

import asyncio
import posixpath
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from typing import IO

from sandgym.errors import SandboxError
from sandgym.providers.archive import write_tar
from sandgym.providers.base import DOWNLOAD_LIMIT, OUTPUT_LIMIT, Files, Result, Shell
from sandgym.providers.output import Channel, Reply

ANSWER_SECONDS = 60
STOP_SECONDS = 20
NO_SUCH_FILE = 44


SUPERVISOR = Path(__file__).with_name("supervisor.sh")


def supervisor_argv(workdir: str) -> list[str]:
    """What to run as process 1. The script follows on stdin, where `ps` and `pgrep -f` do not find it."""
    return ["/bin/bash", "-c", f'read -rN{SUPERVISOR.stat().st_size}; eval "$REPLY"', "sandgym", workdir]


class StreamShell:
    """A Shell over a supervisor's three streams.

    Only the provider can tell whose fault it is when the supervisor falls silent, so `blame` makes that error.
    """

    def __init__(
        self,
        stdin: asyncio.StreamWriter,
        stdout: asyncio.StreamReader,
        stderr: asyncio.StreamReader,
        workdir: str,
        blame: Callable[[str], Awaitable[Exception]],
    ) -> None:
        self.workdir = workdir
        self._stdin = stdin
        self._commands = Channel(stdout)
        self._transfers = Channel(stderr)
        self._blame = blame
        self._turn = asyncio.Lock()
        self._in_step = True  # false from a request to its reply, and for good if that never comes

    async def start(self) -> None:
        self._stdin.write(SUPERVISOR.read_bytes())
        await self._transfer("ping")

    async def exec(self, command: str, *, timeout: float | None = None, limit: int = OUTPUT_LIMIT) -> Result:
        if "\0" in command:
            return Result("bash: a command cannot hold a NUL byte\n", 2)
        async with self._turn:
            reply = await self._request(self._commands, limit, "run", command)
            timed_out = False
            try:
                async with asyncio.timeout(timeout):
                    await self._commands.answered()
            except TimeoutError:
                timed_out = True
            finally:
                if reply.status is None:  # also when cancelled, or the command would run on into the grading
                    self._send("stop")
                    with suppress(TimeoutError):
                        async with asyncio.timeout(STOP_SECONDS):
                            await self._commands.answered()
                self._in_step = reply.status is not None
        if reply.status is None:
            raise await self._blame("the shell was lost")
        return Result(bytes(reply.output).decode(errors="replace"), reply.status, timed_out and reply.status == 124)

    async def upload(self, files: Files, target: str) -> None:
        with tempfile.SpooledTemporaryFile(2**22) as tar:
            if isinstance(files, Path):
                await asyncio.to_thread(write_tar, files, tar)
            else:
                write_tar(files, tar)
            reply = await self._transfer("put", posixpath.join(self.workdir, target), tar.tell(), tar)
        if reply.status:
            raise SandboxError(f"could not upload to {target}: {_last_line(reply)}")

    async def download(self, path: str, *, limit: int = DOWNLOAD_LIMIT) -> bytes | None:
        reply = await self._transfer("get", posixpath.join(self.workdir, path), limit + 1, limit=limit)
        if reply.status == NO_SUCH_FILE:
            return None
        if reply.status:
            raise SandboxError(f"could not read {path}")
        if reply.output.cut:
            raise SandboxError(f"{path} is larger than {limit} bytes")
        return bytes(reply.output)

    async def close(self) -> None:
        """Stop reading. The streams are then the provider's again."""
        await asyncio.gather(self._commands.close(), self._transfers.close())

    async def _transfer(
        self, verb: str, path: str = "", size: int = 0, body: IO[bytes] | None = None, limit: int = OUTPUT_LIMIT
    ) -> Reply:
        if "\0" in path:
            raise SandboxError(f"{path!r} is not a path")
        async with self._turn:
            reply = await self._request(self._transfers, limit, verb, path, str(size))
            with suppress(TimeoutError, ConnectionError):
                if body:
                    body.seek(0)
                    while chunk := body.read(2**20):
                        self._stdin.write(chunk)
                        async with asyncio.timeout(ANSWER_SECONDS):
                            await self._stdin.drain()
                async with asyncio.timeout(ANSWER_SECONDS):
                    await self._transfers.answered()
            self._in_step = reply.status is not None
        if reply.status is None:
            raise await self._blame(_last_line(reply) or "the shell was lost")
        return reply

    async def _request(self, channel: Channel, limit: int, verb: str, first: str, second: str = "") -> Reply:
        if not self._in_step:
            raise await self._blame("the shell was lost")
        self._in_step = False
        reply = channel.expect(limit)
        self._send(verb, reply.marker.decode(), first, second)
        return reply

    def _send(self, verb: str, marker: str = "", first: str = "", second: str = "") -> None:
        if not self._stdin.is_closing():
            self._stdin.write(f"{verb}\0{marker}\0{first}\0{second}\0".encode(errors="replace"))


class ShellSandbox:
    """A Sandbox made of the agent's shell and a way to open the grader's."""

    def __init__(self, shell: Shell, grading: Callable[[], AbstractAsyncContextManager[Shell]]) -> None:
        self.workdir = shell.workdir
        self.exec, self.upload, self.download = shell.exec, shell.upload, shell.download
        self.grading = grading


def _last_line(reply: Reply) -> str:
    return bytes(reply.output).decode(errors="replace").strip().rpartition("\n")[2]
