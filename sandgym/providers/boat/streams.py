"""Streams into a container in a VM. The relay holds each, and every read or write is one request to Boat."""

import base64
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from sandgym.errors import ProviderError
from sandgym.providers.base import Stream
from sandgym.providers.boat.vm import Vm
from sandgym.providers.shell.streams import RemoteStream, make_stream_script
from sandgym.utils.aio import run_shielded


@asynccontextmanager
async def open_vm_stream(vm: Vm, container: str, workdir: str, user: str, target: str | int) -> AsyncIterator[Stream]:
    """Open a stream to `target` in `container`, whose image's user is `user`."""
    make_stream_script(target)  # which refuses a bad target here, with its own error
    name = secrets.token_hex(8)

    async def read() -> bytes:
        return base64.b64decode(await vm.call("read_stream", name=name))

    async def write(data: bytes) -> None:
        await vm.call("write_stream", name=name, data=base64.b64encode(data).decode())

    try:
        await vm.call("open_stream", name=name, container=container, workdir=workdir, user=user, target=target)
        async with RemoteStream(read, write) as stream:
            yield stream
    finally:
        with suppress(ProviderError):  # it ends with its container
            await run_shielded(vm.call("close_stream", name=name))
