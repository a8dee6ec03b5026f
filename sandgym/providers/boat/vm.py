"""One running VM: calls to its relay, and the shells and images that are reached through it."""

import asyncio
import base64
import itertools
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandgym.errors import ProviderError, SandboxError
from sandgym.providers.base import DOWNLOAD_LIMIT, OUTPUT_LIMIT, Files, Result, SandboxSpec
from sandgym.providers.boat.client import COMMAND_SECONDS, Client, OutcomeUnknown, RequestRefused, is_outcome_unknown
from sandgym.providers.boat.config import Machine
from sandgym.providers.boat.relay import PARTS_DIR, SLICE_BYTES, SOCKET
from sandgym.providers.docker.bridge import Bridge
from sandgym.providers.images.builders import DockerBuilder
from sandgym.providers.images.catalog import ImageCatalog
from sandgym.providers.shell.archive import pack_files
from sandgym.providers.waits import stopwatch
from sandgym.utils.aio import run_shielded

INLINE_BYTES = 40_000  # a command line holds 128 KB
CURL_CANNOT_CONNECT = 7
# All that the relay imports. A VM gets only these files, so they may import only each other and the standard library.
RELAY_FILES = """
    errors.py utils/aio.py utils/processes.py providers/base.py providers/shell/archive.py providers/shell/framing.py
    providers/shell/client.py providers/shell/clipping.py providers/shell/streams.py providers/shell/supervisor.sh
    providers/egress/allowlist.py providers/docker/api.py providers/docker/streams.py
    providers/docker/container.py providers/boat/relay.py
"""
# The lock makes it safe to send twice. As root, the relay can delete whatever a build leaves behind.
START_RELAY = f"""
    mkdir -p {PARTS_DIR} && exec 9>.sandgym/lock && flock -n 9 && tar -xf sandgym.tar -C .sandgym || exit
    docker version >/dev/null 2>&1 || sudo='sudo -n'
    exec $sudo env PYTHONPATH=.sandgym python3 -m sandgym.providers.boat.relay
"""
AWAIT_RELAY = f"""
    for _ in $(seq 600); do
        [ -w {SOCKET} ] && {{ docker version || sudo -n docker version; }} >/dev/null 2>&1 && exit
        sleep 0.1
    done
    exit 1
"""


def read_relay_files() -> dict[str, bytes]:
    """Return the files that the relay needs in a VM, by path."""
    package = Path(__file__).parents[2]
    files = {f"sandgym/{name}": (package / name).read_bytes() for name in RELAY_FILES.split()}
    return files | {"sandgym/__init__.py": b""}


class Vm:
    """A running VM, with the sandboxes placed on it, its images and its Docker network."""

    def __init__(self, client: Client, name: str, machine: Machine, jobs: int) -> None:
        self.name = name
        self.machine = machine
        self.sandboxes: list[SandboxSpec] = []
        self.retired = False
        """A retired VM takes no more sandboxes, and is deleted when its last one ends."""
        self.images = ImageCatalog(DockerBuilder(self._run).obtain, jobs)
        self.bridge = Bridge(self._run, f"sandgym-{name}")
        self._client = client
        self._call_ids = itertools.count()

    async def set_up(self) -> None:
        """Upload and start the relay, and wait until both it and Docker answer."""
        async with pack_files(read_relay_files()) as tar:
            await self._client.write(self.name, "sandgym.tar", tar.read())
        with suppress(OutcomeUnknown):
            if await self._client.retrying(is_outcome_unknown)(self._start_relay):
                return
        raise ProviderError(f"Docker and the relay did not come up in VM {self.name}")

    async def call(self, verb: str, **arguments: Any) -> Any:
        """Have the relay run `verb` exactly once, however long it takes. Cancelling this also cancels the call."""
        call_id = str(next(self._call_ids))
        try:
            result = json.loads(await self._exchange(call_id, {"verb": verb, **arguments}))
        except asyncio.CancelledError:
            with suppress(ProviderError):
                await run_shielded(self._exchange(f"{call_id}-cancel", {"verb": "cancel", "call_id": call_id}))
            raise
        if "error" in result:
            error_type = SandboxError if result["error"] == "SandboxError" else ProviderError
            raise error_type(result["message"])
        return result["value"]

    async def _start_relay(self) -> bool:
        """Start the relay and return whether it came up. Both commands are harmless if they run twice."""
        await self._client.command(self.name, START_RELAY, detached=True)
        reply = await self._client.command(self.name, AWAIT_RELAY)
        return bool(reply["exitCode"] == 0)

    async def _exchange(self, call_id: str, call: dict[str, Any]) -> str:
        """Submit `call`, poll until it is done, and return the JSON of its result. relay.py gives the protocol."""
        try:
            submission = await self._prepare_submission(call_id, call)
            wait_seconds = self._client.clock.to_real_seconds(0.9 * COMMAND_SECONDS)
            result = ""
            is_new = True
            while True:
                request = {"id": call_id, "wait": wait_seconds, "offset": len(result)}
                reply = await self._poll(request, submission, is_new=is_new)
                is_new = False
                result += reply[1:]
                if reply.startswith("D"):
                    return result
        except ProviderError:
            self.retired = True  # we no longer know what runs there
            raise

    async def _poll(self, request: dict[str, Any], submission: dict[str, Any], *, is_new: bool) -> str:
        """Send `request` until the relay answers and knows the call. A new call goes along with the first attempt."""
        async for attempt in self._client.retrying(is_outcome_unknown):
            with attempt:
                # After a failure, ask before submitting again: only "unknown" proves that the call did not run.
                submit = is_new and attempt.retry_state.attempt_number == 1
                reply = await self._post_to_relay((request | submission) if submit else request)
                while reply == "U":
                    reply = await self._post_to_relay(request | submission)
        return reply

    async def _prepare_submission(self, call_id: str, call: dict[str, Any]) -> dict[str, Any]:
        """Return the request fields that submit `call`. One too long for a command line is first written to files."""
        data = json.dumps(call).encode()
        if len(data) <= INLINE_BYTES:
            return {"call": call}
        offsets = range(0, len(data), SLICE_BYTES)
        for part, start in enumerate(offsets):
            await self._client.write(self.name, f"{PARTS_DIR}/{call_id}.{part}", data[start : start + SLICE_BYTES])
        return {"parts": len(offsets)}

    async def _post_to_relay(self, request: dict[str, Any]) -> str:
        """Send one request to the relay, by running `curl` in the VM, and return the reply."""
        body = base64.b64encode(json.dumps(request).encode()).decode()
        curl = f"exec curl -sS --noproxy '*' --http1.0 --unix-socket {SOCKET} --data-binary {body} http://relay/"
        reply = await self._client.command(self.name, curl)
        if reply.get("exitCode") == CURL_CANNOT_CONNECT:
            raise RequestRefused(f"the relay in VM {self.name} has died")
        if reply.get("exitCode") != 0 or reply.get("stdoutTruncated"):
            raise OutcomeUnknown(f"the relay in VM {self.name} did not answer: {reply.get('stderr', '').strip()}")
        return str(reply["stdout"])

    async def _run(self, argv: Sequence[str], stdin: str, cwd: Path | None) -> str:
        """Run a program on the VM, in a copy of the host's folder `cwd`. This is the VM's CommandRunner."""
        folder = await _pack_as_base64(cwd) if cwd else None
        return str(await self.call("run", argv=list(argv), stdin=stdin, folder=folder))


@dataclass(frozen=True)
class VmShell:
    """The Shell of one role in a container, reached through its VM's relay."""

    vm: Vm
    container: str
    workdir: str
    role: int

    async def exec(self, command: str, *, timeout: float | None = None, limit: int = OUTPUT_LIMIT) -> Result:
        # The agent's clock is paused during a call, as a slow or lost reply is not its fault. It is charged for the
        # time that the command took in the VM, and the VM kills a command that would outlast the agent's time.
        agent_seconds = max(0, stopwatch.get().seconds_left) + 1
        timeout = min(math.inf if timeout is None else timeout, agent_seconds, 1e9)
        result, seconds = await self._call("exec", command=command, timeout=timeout, limit=limit)
        stopwatch.get().charge("quota", seconds)
        return Result(**result)

    async def upload(self, files: Files, target: str) -> None:
        await self._call("upload", tar=await _pack_as_base64(files), target=target)

    async def download(self, path: str, *, limit: int = DOWNLOAD_LIMIT) -> bytes | None:
        data = await self._call("download", path=path, limit=limit)
        return None if data is None else base64.b64decode(data)

    async def become(self, user: str | None) -> None:
        await self._call("become", user=user)

    async def _call(self, verb: str, **arguments: Any) -> Any:
        with stopwatch.get().paused("quota"):
            return await self.vm.call(verb, shell=[self.container, self.workdir, self.role], **arguments)


async def _pack_as_base64(files: Files) -> str:
    async with pack_files(files) as tar:
        return await asyncio.to_thread(lambda: base64.b64encode(tar.read()).decode())
