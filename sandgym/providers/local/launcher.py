"""Starts the launcher, the process of the runtime from which sandboxes are forked."""

import asyncio
import os
import socket
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from sandgym.errors import ProviderError
from sandgym.providers.local import mounts
from sandgym.providers.local.client import CallError, Client
from sandgym.providers.local.host import RUNTIME_ENV, HostInfo, runtime_argv
from sandgym.providers.local.runtime.filesystem import Step
from sandgym.utils.aio import Once, run_shielded

STDIN = 0
STDOUT = 1


class Launcher:
    """A launcher process. It starts when it is first needed, and again if it was killed.

    `prepare` is given its client and its process id, before anything else.
    """

    def __init__(self, prepare: Callable[[Client, int], Awaitable[None]] | None = None) -> None:
        self._prepare = prepare
        self._started = Once[Client]()
        self._running: tuple[Client, subprocess.Popen[bytes]] | None = None

    def spawn(self) -> tuple[Client, subprocess.Popen[bytes]]:
        """Start the process, unless it runs, and do not wait for it. Its Python takes some 40 ms to load."""
        if self._running and self._running[0].has_ended:
            self._reap()
        if not self._running:
            ours, theirs = socket.socketpair()
            with theirs:  # its own session keeps it out of Ctrl-C's reach
                process = subprocess.Popen(
                    runtime_argv(), stdin=theirs.fileno(), env=RUNTIME_ENV, start_new_session=True
                )
            self._running = Client(ours), process
        return self._running

    async def get_client(self) -> Client:
        """Return the client of the running process."""
        client = await self._started.get(None, self._start)
        if client.has_ended:
            self._started.forget(None)
            client = await self._started.get(None, self._start)
        return client

    async def close(self) -> None:
        """End the process, if it runs."""
        await self._started.close()
        self._started = Once[Client]()
        if self._running:
            try:
                await self._running[0].close()
            finally:
                self._reap()

    async def _start(self) -> Client:
        client, process = self.spawn()
        if self._prepare:
            try:
                await self._prepare(client, process.pid)
            except (OSError, ProviderError) as error:
                await client.close()
                raise ProviderError(f"could not prepare the sandboxes' root: {error}") from error
        return client

    def _reap(self) -> None:
        if self._running:
            _, process = self._running
            self._running = None
            process.kill()  # its sandboxes do not depend on it
            process.wait()


@dataclass(frozen=True)
class NamespaceInit:
    """The running init of a sandbox in namespaces. `pid` is its id on the host."""

    client: Client
    pid: int

    async def run(self, argv: Sequence[str], stream: int = STDIN, file: Path = Path(os.devnull)) -> str:
        """Run one of the host's tools in the init's namespaces, and return its output. `file` is its `stream`."""
        with file.open("rb" if stream == STDIN else "wb") as opened:
            try:
                return str(await self.client.call("run", list(argv), stream, descriptors=[opened.fileno()]))
            except CallError as error:
                raise ProviderError(" ".join(str(error).split())) from None

    async def pack(self, folder: str, archive: IO[bytes]) -> None:
        """Write the init's `folder` to the host file `archive`, as a tar archive."""
        options = ["--create", "--sparse", "--format=posix", "--atime-preserve=system"]
        await self._tar(STDOUT, archive, *options, "-C", folder, ".")

    async def unpack(self, archive: IO[bytes], folder: str) -> None:
        """Extract an archive that `pack` wrote into the init's `folder`."""
        await self._tar(STDIN, archive, "--extract", "--same-permissions", "-C", folder)

    async def _tar(self, stream: int, archive: IO[bytes], *arguments: str) -> None:
        # The file is opened anew, so that several can read it at once. An overlay keeps deletions in attributes.
        tar = ["/bin/tar", "--file=-", "--numeric-owner", "--xattrs", "--xattrs-include=user.*", *arguments]
        await self.run(tar, stream, Path(f"/proc/self/fd/{archive.fileno()}"))


class NamespaceLauncher:
    """Starts inits in namespaces. Each begins with the host's tools, and with the host's `folders` by path."""

    def __init__(self, host: HostInfo, folders: Callable[[], dict[str, Path]] = dict) -> None:
        self._host = host
        self._list_folders = folders
        self._launchers: dict[frozenset[tuple[str, Path]], Launcher] = {}  # one can reach only what it started with

    def spawn(self) -> None:
        """Start the launcher of sandboxes with no mounts, and do not wait for it."""
        self._get_launcher({}).spawn()

    @asynccontextmanager
    async def start_init(
        self, steps: Sequence[Step], spec_mounts: Mapping[str, Path] | None = None
    ) -> AsyncIterator[NamespaceInit]:
        """Start an init that has taken `steps`, and keep it running for the block."""
        launcher = await self._get_launcher(spec_mounts or {}).get_client()
        client = await launcher.connect("start_namespace_init")
        try:
            yield NamespaceInit(client, await client.call("prepare", steps))
        finally:
            await client.close()

    async def close(self) -> None:
        """End the launchers."""
        await run_shielded(asyncio.gather(*(launcher.close() for launcher in self._launchers.values())))

    def _get_launcher(self, spec_mounts: Mapping[str, Path]) -> Launcher:
        key = frozenset(spec_mounts.items())
        if key not in self._launchers:
            self._launchers[key] = Launcher(partial(self._enter_namespaces, spec_mounts))
        return self._launchers[key]

    async def _enter_namespaces(self, spec_mounts: Mapping[str, Path], launcher: Client, pid: int) -> None:
        id_map = self._host.id_map
        if id_map is None:
            raise ProviderError(f"this host forbids namespaces ({self._host.namespace_problem})")
        folders = {mounts.MOUNTS + target: Path(folder).resolve() for target, folder in spec_mounts.items()}
        binds, steps = mounts.plan_launcher_root(self._list_folders() | folders)
        await launcher.call("unshare")
        await id_map.write(pid)
        if id_map.root_ids[0] == os.geteuid():
            await launcher.call("protect_interpreter")
        await launcher.call("enter_root", id_map.identity, binds, steps)
