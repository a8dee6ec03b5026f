"""The host's side of the relay: it copies that into the sandbox, gives it the program, and learns how that ended."""

import json
import secrets
import shlex
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from socket import socket

from pydantic import BaseModel, ValidationError

from sandgym.agents.gateway import relay
from sandgym.envs.env import Env
from sandgym.errors import ProviderError, SandboxError
from sandgym.providers.base import Stream
from sandgym.providers.egress import tunnel
from sandgym.providers.shell.polled_stream import open_polled_stream
from sandgym.utils.aio import run_shielded

COMMAND_SECONDS = 60
STOP_SECONDS = 5

# A stream's command starts afresh, so the shell's exported variables and its folder are saved for it.
INSTALL_SCRIPT = """\
(type {python} && mkdir -p {folder}/sandgym/providers/egress || exit
printf %s {tunnel} >{folder}/sandgym/providers/egress/tunnel.py
printf %s {relay} >{folder}/__main__.py
{{ declare -px; umask -p; printf 'cd -- %q\\n' "$PWD"; }} >{folder}/state)"""
START_SCRIPT = "unset $(compgen -e); . {folder}/state; exec {python} -I -S -B {folder} 2>{folder}/errors"
STOP_SCRIPT = "(p=$(<{folder}/pid); kill -KILL -- -$p && while [[ -e /proc/$p ]]; do sleep 0.01; done) &>/dev/null"


@dataclass(frozen=True)
class Launch:
    """How to start a program: its shell command, its extra variables, and files to write first, by absolute path."""

    command: str
    variables: Mapping[str, str]
    files: Mapping[str, str] = field(default_factory=dict)


class ProgramExit(BaseModel):
    """How the program ended. Untrusted: the sandbox wrote it."""

    status: int
    output: str


class RelayClient:
    """One episode's relay. `python` is the interpreter in the sandbox that runs it."""

    def __init__(self, env: Env, python: str) -> None:
        self._env = env
        self._folder = f"/dev/shm/.{secrets.token_hex(8)}"
        self._names = {"folder": self._folder, "python": shlex.quote(python)}

    async def run_program(self, make_launch: Callable[[str], Launch], accept: Callable[[socket], None]) -> ProgramExit:
        """Run a program to its end. `make_launch` is given the relay's URL, and `accept` each connection to that."""
        await self._install()
        try:
            async with self._open_stream() as stream:
                port = await _read_line(stream)
                if port.isdigit():
                    launch = make_launch(f"http://127.0.0.1:{int(port)}")
                    await stream.write(json.dumps(asdict(launch)).encode() + b"\n")
                    # A connection closes a little later here than there.
                    await tunnel.Tunnel(stream.write).receive(stream.read, accept, 2 * relay.MAX_CONNECTIONS)
            return await self._read_exit()
        except BaseException:
            with suppress(SandboxError, ProviderError):  # the program must not keep working during the grading
                await run_shielded(self._env.sandbox.exec(STOP_SCRIPT.format_map(self._names), timeout=STOP_SECONDS))
            raise

    async def _install(self) -> None:
        sources = {"relay": Path(relay.__file__).read_text(), "tunnel": Path(tunnel.__file__).read_text()}
        script = INSTALL_SCRIPT.format(**self._names, **{name: shlex.quote(text) for name, text in sources.items()})
        result = await self._env.sandbox.exec(script, timeout=COMMAND_SECONDS)
        if result.exit_code:
            problem = f"the gateway's relay needs Python in the sandbox ({result.output.strip()[-200:]})"
            raise self._env.make_sandbox_error(f"{problem}; add it to the image, or set agent.python")

    def _open_stream(self) -> AbstractAsyncContextManager[Stream]:
        command = START_SCRIPT.format_map(self._names)
        if self._env.capabilities.streams:
            return self._env.sandbox.open_stream(command)
        return open_polled_stream(self._env.sandbox, command)

    async def _read_exit(self) -> ProgramExit:
        folder = self._folder
        command = f"(echo {folder}; cat {folder}/exit || tail -c 300 {folder}/errors; echo {folder}) 2>/dev/null"
        result = await self._env.sandbox.exec(command, timeout=COMMAND_SECONDS)
        text = result.output.partition(folder)[2].rpartition(folder)[0].strip()
        try:
            return ProgramExit.model_validate_json(text)
        except ValidationError:
            problem = f"the gateway's relay in the sandbox has died. {text[-300:]}"
            raise self._env.make_sandbox_error(problem.strip()) from None


async def _read_line(stream: Stream) -> bytes:
    line = b""
    while len(line) < 10 and not line.endswith(b"\n") and (data := await stream.read()):
        line += data
    return line.strip()[:10]
