"""An agent that runs an unmodified program inside the sandbox, and serves its model requests through the gateway.

The program talks to a relay in the sandbox, which exchanges files with the host: see `gateway/relay.py`.
"""

import asyncio
import json
import math
import secrets
import shlex
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel, Field, PositiveFloat, ValidationError

from sandgym.agents.gateway import relay
from sandgym.agents.gateway.session import MODEL, Session
from sandgym.envs.env import Env
from sandgym.errors import PolicyLimit, ProviderError, SandboxError
from sandgym.policy.chat import Chat
from sandgym.records import Turn
from sandgym.utils.aio import run_shielded
from sandgym.utils.settings import Settings

LONG_POLL_SECONDS = 20
COMMAND_TIMEOUT_SECONDS = 60
MAX_REQUESTS_IN_FLIGHT = 32
# While replies are being sampled, the sandbox is polled for further requests, with exponential backoff.
MIN_POLL_INTERVAL_SECONDS = 0.1
MAX_POLL_INTERVAL_SECONDS = 2

# Waits up to `seconds` for an event, and prints it between two copies of the folder's name. If none comes, it prints
# just those two. If the relay has died, it prints nothing. A line in the pipe wakes it early.
NEXT_EVENT_SCRIPT = """(cd {folder} && exec 3<>wakeup || exit; end=$((SECONDS + {seconds}))
until set -- *.event; [[ -e $1 ]]; do
    [[ -e pid && -e /proc/$(<pid) || -e exit.event ]] || exit
    ((SECONDS < end)) || {{ echo {folder}{folder}; exit; }}; read -t 0.5 <&3
done; echo {folder}; cat "$1"; rm "$1"; echo {folder})"""


class _Event(BaseModel):
    """A request from the program or, if it has a `status`, the program's exit. Untrusted: the sandbox wrote it."""

    number: int = 0
    key: str = ""
    body: str = ""
    status: int | None = None
    output: str = ""


class ExternalAgent(Settings):
    """Runs any program that uses OpenAI's chat completions."""

    needs_loopback: ClassVar[bool] = True

    command: str = Field(min_length=1)
    """The shell command that starts the program in the sandbox. It finds the task in `$SANDGYM_INSTRUCTION`, and the
    model through `$OPENAI_BASE_URL` and `$OPENAI_API_KEY`."""
    env: Mapping[str, str] = Field(default_factory=dict)
    """Extra environment variables for the program."""
    idle_seconds: PositiveFloat = 600
    """How long the program may go without a model request. After that it is stopped, and its work is graded."""
    python: str = "python3"
    """The Python in the sandbox, 3.7 or newer, that runs the relay between the program and the model."""

    async def run(self, env: Env, chat: Chat) -> None:
        """Start the program, and answer its requests until it exits or reaches a limit."""
        session = Session(env, chat)
        client = _RelayClient(env, session)
        variables = {"SANDGYM_INSTRUCTION": env.instruction, "OPENAI_API_KEY": session.secret, "OPENAI_MODEL": MODEL}
        try:
            await client.start_program(self.python, self.command, {**self.env, **variables})
            exit_event = await client.serve_until_exit(self.idle_seconds)
            session.check_client_timeout()
        except BaseException:
            await client.stop_program()  # or it would keep working during the grading
            raise
        finally:
            session.close()
            await client.cancel_requests()
        if not env.has_acted:
            output = exit_event.output.strip()[-400:]
            raise ProviderError(f"agent.command exited with {exit_event.status} before any reply: {output}")
        env.record(Turn(self.command, exit_event.output, exit_event.status))
        if session.overflowed:
            raise PolicyLimit("context")


class _RelayClient:
    """The host's side of one episode's relay, which it reaches through the sandbox's shell."""

    def __init__(self, env: Env, session: Session) -> None:
        self._env = env
        self._session = session
        self._folder = f"/dev/shm/.{secrets.token_hex(8)}"
        self._in_flight: dict[asyncio.Task[relay.Response], int] = {}  # each with its request's number

    async def start_program(self, python: str, command: str, variables: Mapping[str, str]) -> None:
        """Copy the relay into the sandbox and start it in the background. It then starts `command`."""
        folder = self._folder
        python = shlex.quote(python)
        source = shlex.quote(Path(relay.__file__).read_text())
        job = shlex.quote(json.dumps({"command": command, "env": variables}))
        result = await self._env.sandbox.exec(
            f"(type {python} && mkdir {folder} && mkfifo {folder}/wakeup || exit; "
            f"printf %s {source} >{folder}/relay.py; "
            f"printf %s {job} >{folder}/job.json; "
            f"{python} -I {folder}/relay.py {folder} &>/dev/null & echo $! >{folder}/pid)",
            timeout=COMMAND_TIMEOUT_SECONDS,
        )
        if result.exit_code:
            problem = f"the gateway's relay needs Python in the sandbox ({result.output.strip()[-200:]})"
            raise self._make_relay_error(f"{problem}; add it to the image, or set agent.python")

    async def serve_until_exit(self, idle_seconds: float) -> _Event:
        """Fetch requests and deliver their responses until the program exits, and return its exit event.

        The shell runs one command at a time, so a single command delivers what is ready and polls for the next event.
        """
        poll_interval: float = MIN_POLL_INTERVAL_SECONDS
        idle_deadline = time.monotonic() + idle_seconds
        while True:
            if self._in_flight:  # a further request may come meanwhile, but seldom does
                await asyncio.wait(self._in_flight, timeout=poll_interval, return_when=asyncio.FIRST_COMPLETED)
                poll_interval = min(2 * poll_interval, MAX_POLL_INTERVAL_SECONDS)
                idle_deadline = time.monotonic() + idle_seconds
            if time.monotonic() > idle_deadline:
                raise PolicyLimit("time")
            if self._session.ended.done():
                raise self._session.ended.result()

            command = self._pop_responses_as_script()
            if len(self._in_flight) >= MAX_REQUESTS_IN_FLIGHT:
                continue
            wait_seconds = 0 if self._in_flight else min(LONG_POLL_SECONDS, math.ceil(idle_seconds))
            command += NEXT_EVENT_SCRIPT.format(folder=self._folder, seconds=wait_seconds)
            max_bytes = 3 * relay.MAX_BODY_BYTES  # JSON escapes make an event longer than its body
            result = await self._env.sandbox.exec(command, timeout=COMMAND_TIMEOUT_SECONDS, limit=max_bytes)

            event = self._parse_event(result.output)
            if event is None:
                continue
            if event.status is not None:
                return event
            task = asyncio.create_task(self._session.answer(event.key, event.body.encode()))
            self._in_flight[task] = event.number
            poll_interval = MIN_POLL_INTERVAL_SECONDS

    async def stop_program(self) -> None:
        """Signal the relay, which kills the program, and wait for it to exit. A broken sandbox is ignored."""
        command = f"(p=$(<{self._folder}/pid); kill $p && while [[ -e /proc/$p ]]; do sleep 0.01; done) &>/dev/null"
        with suppress(SandboxError, ProviderError):
            await run_shielded(self._env.sandbox.exec(command, timeout=5))

    async def cancel_requests(self) -> None:
        """Cancel the requests in flight, and wait for them to end."""
        for task in self._in_flight:
            task.cancel()
        await asyncio.gather(*self._in_flight, return_exceptions=True)

    def _pop_responses_as_script(self) -> str:
        """Remove the requests that have been answered, and return shell commands that write their reply files."""
        script = ""
        for task in [task for task in self._in_flight if task.done()]:
            path = f"{self._folder}/{self._in_flight.pop(task)}.reply"
            script += f"printf %s {shlex.quote(json.dumps(task.result()))} >{path}~; mv {path}~ {path}\n"
        return script

    def _parse_event(self, output: str) -> _Event | None:
        """Parse the output of NEXT_EVENT_SCRIPT. Returns None if no event came, and raises if the relay has died."""
        text, closing_marker, _ = output.partition(self._folder)[2].rpartition(self._folder)
        if closing_marker:
            with suppress(ValidationError):
                return _Event.model_validate_json(text) if text.strip() else None
        raise self._make_relay_error("the gateway's relay in the sandbox has died")

    def _make_relay_error(self, message: str) -> Exception:
        """Return a SandboxError if the agent has acted and so may be to blame, or else a ProviderError."""
        return SandboxError(message) if self._env.has_acted else ProviderError(message)
