"""Streams into a container. Each is a `docker exec` beside the supervisor, and so works while the shell is busy.

Boat's relay imports this module inside a VM, so it may use only the standard library.
"""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from sandgym.errors import ProviderError
from sandgym.providers.base import Stream
from sandgym.providers.docker.api import DockerEngine
from sandgym.providers.docker.container import open_stdio
from sandgym.providers.shell.client import AGENT_ROLE, REPLY_SECONDS, StreamShell
from sandgym.providers.shell.streams import SocketStream, make_stream_script, start_stream

# Runs the script $0 in the folder $1. For CAP_LEASE, see drop_lease_capability in supervisor.sh.
START = """
    exec 2>/dev/null
    cd -- "$1"
    ((EUID == 0)) && type -P setpriv >/dev/null && exec setpriv --inh-caps=-lease --bounding-set=-lease bash -c "$0"
    exec bash -c "$0"
"""


@asynccontextmanager
async def open_container_stream(
    engine: DockerEngine, name: str, shell: StreamShell, image_user: str, target: str | int
) -> AsyncIterator[Stream]:
    """Open a stream to `target` in the container `name`, as the user of the agent's `shell`."""
    if shell.connection.role != AGENT_ROLE:  # the supervisor clears a grader's files at the agent's next request
        await shell.exec("", timeout=REPLY_SECONDS)
    argv = ["bash", "-c", START, make_stream_script(target), shell.workdir]
    exec_id = await engine.create_exec(name, argv, shell.connection.agent_user or image_user or "0:0")
    async with AsyncExitStack() as stack:
        try:
            (stdin, stdout, _), _ = await stack.enter_async_context(open_stdio(engine, f"/exec/{exec_id}/start", "{}"))
        except (OSError, EOFError) as error:
            raise ProviderError(f"could not open a stream: {error}") from error
        yield await start_stream(SocketStream(stdout, stdin), target)
