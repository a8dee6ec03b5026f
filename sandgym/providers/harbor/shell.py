"""Emulates a persistent shell with Harbor's separate commands. The sandbox's half is `verbs.sh`."""

import asyncio
import base64
import binascii
import itertools
import posixpath
import re
import secrets
import shlex
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sandgym.errors import ProviderError, SandboxError
from sandgym.providers.base import DOWNLOAD_LIMIT, OUTPUT_LIMIT, Files, Result
from sandgym.providers.harbor.client import HostClient
from sandgym.providers.shell.archive import pack_files
from sandgym.providers.shell.client import AGENT_ROLE, NO_SUCH_FILE, NUL_IN_COMMAND, REPLY_SECONDS, SHELL_LOST
from sandgym.providers.shell.clipping import ClippedBuffer
from sandgym.utils.aio import run_shielded

VERBS = re.sub(r"(?m)^ *#.*\n", "", Path(__file__).with_name("verbs.sh").read_text())
# Most ~/.bashrc files stop early unless bash is interactive. So an interactive bash reads it, and prints what it set.
READ_BASHRC = (
    """[[ -f ~/.bashrc ]] && eval "$(timeout -s KILL 30 "$BASH" +m -ic '{ declare -px; declare -f; } >&9' """
    """9>&1 </dev/null &>/dev/null)\""""
)
INLINE_BYTES = 48_000  # a command line holds 128 KB
UPLOAD_ATTEMPTS = 3


@dataclass(frozen=True)
class VerbReply:
    """What a function of `verbs.sh` printed: its named values, and any other output."""

    values: Mapping[str, str]
    other_output: str

    @property
    def status(self) -> int | None:
        """The function's exit status, or None if the reply was cut off."""
        return self.parse_status("status")

    def parse_status(self, name: str) -> int | None:
        """Return the value `name` as an exit status, or None if it is missing or malformed."""
        value = self.values.get(name, "")
        return int(value) if re.fullmatch(r"[0-9]{1,3}", value) else None

    def decode(self, name: str) -> bytes:
        """Return the bytes of the base64 value `name`."""
        try:
            return base64.b64decode(self.values.get(name, ""))
        except (binascii.Error, ValueError):
            raise SandboxError(SHELL_LOST) from None


@dataclass
class HarborSandbox:
    """One Harbor environment, which the agent's shell and the graders' take turns to use."""

    client: HostClient
    name: str
    keep_processes: bool
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    pids: list[str] = field(default_factory=list)  # the processes that ran as the last call ended
    spared_pids: list[str] = field(default_factory=list)  # those that survive the next change of role
    role: int = AGENT_ROLE

    async def call(
        self, *words: object, user: str | None = "root", cwd: str | None = "/", seconds: float | None = REPLY_SECONDS
    ) -> VerbReply:
        """Run a function of `verbs.sh`, whose name and arguments are `words`. After `seconds`, the reply is empty."""
        marker = secrets.token_hex(16)
        output = ""
        verb = shlex.join(map(str, words))
        if "\0" in verb:
            raise SandboxError("a path or a variable holds a NUL byte")
        stderr_redirect = "2>/dev/null" if words[0] in ("run", "kill_new", "change_role") else "2>&1"
        script = f"exec {stderr_redirect}; marker={marker}\n{VERBS}\n{verb}\nsay status $?; say pids $(pids)"
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                output = await self.client.call(
                    "exec", sandbox_id=self.name, command=f"exec bash -c {shlex.quote(script)}", user=user, cwd=cwd
                )
        line = re.compile(rf"{marker} (\w+) ?(.*)\n?")
        reply = VerbReply(dict(line.findall(output)), line.sub("", output).strip())
        self.pids = [pid for pid in reply.values.get("pids", "").split() if pid.isdecimal()] or self.pids
        return reply

    async def call_checked(self, failure: str, *words: object) -> None:
        """Run a function of `verbs.sh` as root. If it fails, raise an error that starts with `failure`."""
        reply = await self.call(*words)
        if reply.status is None:
            raise await self.classify_failure(f"{failure}: {reply.other_output[-200:] or SHELL_LOST}")
        if reply.status:
            raise SandboxError(f"{failure}: {reply.other_output[-200:]}")

    async def switch_role(self, role: int) -> None:
        """Hand the sandbox to `role`, killing the outgoing role's processes and clearing the grading folders."""
        if role != self.role:
            keeps_agent_processes = self.keep_processes and self.role == AGENT_ROLE
            spared_pids = self.pids if keeps_agent_processes else self.spared_pids
            await self.call_checked("could not clear the sandbox for grading", "change_role", *spared_pids)
            self.role = role
            self.spared_pids = spared_pids

    async def stage_bytes(self, data: bytes) -> str:
        """Return a command that prints `data` in the sandbox, once. Large data is first uploaded as a file."""
        if len(data) <= INLINE_BYTES:
            return f"base64 -d <<<'{base64.b64encode(data).decode()}'"
        target = f"/.{secrets.token_hex(8)}"
        with tempfile.NamedTemporaryFile() as file:
            await asyncio.to_thread(Path(file.name).write_bytes, data)
            Path(file.name).chmod(0o644)
            for attempt in itertools.count(1):
                try:
                    await self.client.call("upload", sandbox_id=self.name, source=file.name, target=target)
                    break
                except ProviderError as error:
                    if attempt == UPLOAD_ATTEMPTS:  # as on a disk that the agent has filled
                        await self.call_checked(str(error), "true")
                        raise SandboxError(f"could not upload: {error}") from None
        return f"cat {target}; rm -f {target}"

    async def classify_failure(self, message: str) -> Exception:
        """Return a ProviderError if Harbor's own check fails, and otherwise a SandboxError."""
        try:
            await self.client.call("preflight")
        except ProviderError as error:
            return error
        return SandboxError(message)


def _new_state_path() -> str:
    return f"/dev/shm/.{secrets.token_hex(8)}"


@dataclass
class ExecShell:
    """The Shell of one role. Each command is a new bash, which restores the last one's state from `state_path`."""

    sandbox: HarborSandbox
    workdir: str
    env: Mapping[str, str]
    role: int
    user: str | None = None
    state_path: str = field(default_factory=_new_state_path)

    def list_exports(self) -> list[str]:
        """Return the commands that set the task's variables."""
        return [shlex.join(["export", f"{name}={value}"]) for name, value in self.env.items()]

    async def exec(self, command: str, *, timeout: float | None = None, limit: int = OUTPUT_LIMIT) -> Result:
        if "\0" in command:
            return NUL_IN_COMMAND
        read_bashrc = [READ_BASHRC] if self.role == AGENT_ROLE else []
        first_shell_setup = "; ".join([*self.list_exports(), *read_bashrc, f"cd -- {shlex.quote(self.workdir)}"])
        seconds = None if timeout is None else min(max(timeout, 0.001), 1e8)
        timeout_argument = f"{seconds:.3f}" if seconds else ""
        reply_seconds = seconds + REPLY_SECONDS if seconds else None
        async with self.sandbox.lock:
            await self.sandbox.switch_role(self.role)
            source = await self.sandbox.stage_bytes(command.encode(errors="replace"))
            arguments = (source, self.state_path, first_shell_setup, timeout_argument, limit)
            pids_before = self.sandbox.pids
            try:
                reply = await self.sandbox.call("run", *arguments, user=self.user, seconds=reply_seconds)
            except asyncio.CancelledError:  # or the command would run on into the grading
                with suppress(ProviderError):
                    await run_shielded(self.sandbox.call("kill_new", *pids_before))
                raise
            if reply.status is None:  # the command killed or stopped what ran it
                await self.sandbox.call_checked(SHELL_LOST, "kill_new", *pids_before)
        return _parse_result(reply, limit)

    async def upload(self, files: Files, target: str) -> None:
        async with pack_files(files) as tar, self.sandbox.lock:
            await self.sandbox.switch_role(self.role)
            source = await self.sandbox.stage_bytes(await asyncio.to_thread(tar.read))
            folder = posixpath.join(self.workdir, target)
            await self.sandbox.call_checked(f"could not upload to {target}", "put", source, folder)

    async def download(self, path: str, *, limit: int = DOWNLOAD_LIMIT) -> bytes | None:
        async with self.sandbox.lock:
            await self.sandbox.switch_role(self.role)
            reply = await self.sandbox.call("get", posixpath.join(self.workdir, path), limit + 1)
        if reply.status == NO_SUCH_FILE:
            return None
        if reply.status != 0:
            raise await self.sandbox.classify_failure(f"could not read {path}")
        data = reply.decode("data")
        if len(data) > limit:
            raise SandboxError(f"{path} is larger than {limit} bytes")
        return data

    async def become(self, user: str | None) -> None:
        if user and (await self.sandbox.call("true", user=user)).status != 0:
            raise await self.sandbox.classify_failure(f"cannot become the user {user}")
        self.user = user
        self.state_path = _new_state_path()


def _parse_result(reply: VerbReply, limit: int) -> Result:
    """Assemble a command's Result from the head and the tail of its output, as `run` sent them."""
    head = reply.decode("head")
    tail = reply.decode("tail")
    output = ClippedBuffer(limit)
    output.add(head + tail)
    # `dd` reports how many bytes followed the head. All but the tail were dropped in the sandbox.
    if match := re.search(r"(?m)^([0-9]{1,18}) bytes? ", reply.other_output):
        output.bytes_cut += max(0, int(match[1]) - len(tail))
    exit_code = reply.parse_status("exit")
    if exit_code is None:
        exit_code = 137  # killed
    return Result(bytes(output).decode(errors="replace"), exit_code, timed_out="late" in reply.values)
