"""Makes a Sandbox out of any command line that starts one with its stdio attached, for writing providers."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from sandgym.errors import ProviderError, SandboxError
from sandgym.providers.base import DEFAULT_WORKDIR, Sandbox, SandboxSpec
from sandgym.providers.shell.client import STOP_SECONDS, StreamShell, connect, supervisor_argv
from sandgym.providers.shell.sandbox import make_in_place_sandbox
from sandgym.utils.aio import run_shielded
from sandgym.utils.processes import spawn, stop_gracefully


@asynccontextmanager
async def supervised(
    command: Sequence[str], spec: SandboxSpec, healthy: Callable[[], Awaitable[bool]]
) -> AsyncIterator[Sandbox]:
    """Start a sandbox with `command`, and run sandgym's supervisor in it for the shell, timeouts, files and grading.

    Arguments are appended to `command`. It must run them as root and as process 1 of a new sandbox, and exit when that
    process does. Give the process CAP_LEASE, with which it stops a root agent from tampering with it.

    If the sandbox stops responding, `healthy` says whether the provider still works, and so whose fault it was.
    """

    async def classify_failure(message: str) -> Exception:
        return SandboxError(message) if await healthy() else ProviderError(message)

    workdir = spec.workdir or DEFAULT_WORKDIR
    async with AsyncExitStack() as stack:
        try:
            argv = [*command, *supervisor_argv(workdir, keep=spec.keep_processes)]
            process = await stack.enter_async_context(spawn(argv))
            stack.push_async_callback(lambda: run_shielded(stop_gracefully(process, STOP_SECONDS)))
            assert process.stdin and process.stdout and process.stderr
            streams = (process.stdin, process.stdout, process.stderr)
            connection = await stack.enter_async_context(connect(streams, classify_failure))
        except (OSError, SandboxError) as error:  # no agent has acted yet
            raise ProviderError(f"could not start a sandbox: {error}") from error
        yield make_in_place_sandbox(partial(StreamShell, connection, workdir))
