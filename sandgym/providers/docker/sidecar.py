"""Brings the egress proxy to a container's loopback. A second container listens there, out of the agent's reach."""

import secrets
import shlex
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from sandgym.errors import ProviderError, SandboxError
from sandgym.providers.base import SandboxSpec
from sandgym.providers.docker.container import run_container
from sandgym.providers.docker.engine import SdkDockerEngine
from sandgym.providers.docker.settings import make_container_settings
from sandgym.providers.docker.streams import open_container_stream
from sandgym.providers.egress import tunnel
from sandgym.providers.egress.proxy import MAX_CONNECTIONS, PROXY_PORT, EgressProxy
from sandgym.providers.images.builders import Image
from sandgym.providers.shell.client import StreamShell
from sandgym.providers.shell.sandbox import ShellSandbox

SIDECAR_SPEC = SandboxSpec(workdir="/", memory_mb=256, processes=32)


@asynccontextmanager
async def run_egress_sidecar(
    engine: SdkDockerEngine, image: Image, container: str, sandbox: ShellSandbox, spec: SandboxSpec
) -> AsyncIterator[None]:
    """Serve the allowlist of `sandbox`, which is `container`, for the block. `image` must have a Python."""
    name = f"sandgym-{secrets.token_hex(8)}"
    settings = make_container_settings(SIDECAR_SPEC, image, f"container:{container}", engine.info)
    del settings["Hostname"]  # which goes with the network
    source = Path(tunnel.__file__).read_text()
    command = shlex.join(["python3", "-I", "-c", source, str(PROXY_PORT), str(MAX_CONNECTIONS)])
    async with AsyncExitStack() as stack:
        try:
            shell = StreamShell(await stack.enter_async_context(run_container(engine, name, settings)), "/")
            stream = await stack.enter_async_context(open_container_stream(engine, name, shell, "", command))
            if await stream.read() != tunnel.LISTENING:
                raise SandboxError(f"{image.name}, which is images.default, needs Python 3.7 or later")
        except SandboxError as error:
            raise ProviderError(f"could not start the egress proxy: {error}") from None
        proxy = await stack.enter_async_context(EgressProxy(sandbox, spec))
        proxy.keep_running(tunnel.Tunnel(stream.write).receive(stream.read, proxy.serve, 2 * MAX_CONNECTIONS))
        yield
