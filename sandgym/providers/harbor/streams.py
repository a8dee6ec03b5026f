"""Streams into one of Harbor's environments. Each read or write is a command. The other half is in `verbs.sh`."""

import secrets
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from sandgym.errors import ProviderError, SandboxError
from sandgym.providers.base import Stream
from sandgym.providers.harbor.shell import ExecShell
from sandgym.providers.shell.client import AGENT_ROLE
from sandgym.providers.shell.streams import RemoteStream, make_stream_script, start_stream
from sandgym.utils.aio import run_shielded

LOST_READS = 3  # in a row. A command's timeout can kill a read that began beside it


@asynccontextmanager
async def open_harbor_stream(shell: ExecShell, target: str | int) -> AsyncIterator[Stream]:
    """Open a stream to `target`, as the user of the agent's `shell`."""
    sandbox = shell.sandbox
    if sandbox.role != AGENT_ROLE:
        async with sandbox.lock:
            await sandbox.switch_role(AGENT_ROLE)
    folder = f"/tmp/.{secrets.token_hex(8)}"
    script = "; ".join([*shell.list_exports(), f"cd -- {shlex.quote(shell.workdir)}", make_stream_script(target)])
    reply = await sandbox.call("open_stream", folder, script, user=shell.user)
    pid = reply.values.get("pid", "")
    if not pid.isdecimal():
        raise await sandbox.classify_failure(f"could not open a stream: {reply.other_output[-200:]}")
    offset = 0

    async def read() -> bytes:
        nonlocal offset
        lost_reads = 0
        while lost_reads < LOST_READS:
            reply = await sandbox.call("read_stream", folder, pid, offset)
            lost_reads = lost_reads + 1 if reply.status is None else 0
            data = reply.decode("data") if reply.status == 0 else b""
            if data or "ended" in reply.values:
                offset += len(data)
                return data
        raise await sandbox.classify_failure("could not read from a stream")

    async def write(data: bytes) -> None:
        source = await sandbox.stage_bytes(data)
        if (await sandbox.call("write_stream", folder, source, seconds=None)).status != 0:
            raise await sandbox.classify_failure("could not write to a stream")

    try:
        async with RemoteStream(read, write) as stream:
            yield await start_stream(stream, target)
    finally:
        with suppress(ProviderError, SandboxError):  # it ends with its sandbox
            await run_shielded(sandbox.call("close_stream", folder, pid))
