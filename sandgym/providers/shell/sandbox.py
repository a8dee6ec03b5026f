"""Assembles a Sandbox from the parts that a provider has: shells, a network switch, saved files and streams."""

import itertools
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext

from sandgym.errors import ProviderError
from sandgym.providers.base import Network, Shell, Snapshot, Stream
from sandgym.providers.shell.client import AGENT_ROLE
from sandgym.providers.shell.snapshots import SaveFiles, take_snapshot

SwitchNetwork = Callable[[Network], Coroutine[None, None, None]]
OpenStream = Callable[[str | int], AbstractAsyncContextManager[Stream]]


async def _cannot_switch(network: Network) -> None:
    raise ProviderError("this sandbox cannot change its network")


def _cannot_stream(target: str | int) -> AbstractAsyncContextManager[Stream]:
    raise ProviderError("this sandbox has no streams")


class ShellSandbox:
    """A Sandbox made of the agent's shell and a way to open the grader's."""

    def __init__(
        self,
        shell: Shell,
        grading: Callable[[], AbstractAsyncContextManager[Shell]],
        switch_network: SwitchNetwork,
        save_files: SaveFiles | None,
        open_stream: OpenStream,
    ) -> None:
        self.workdir = shell.workdir
        self.exec = shell.exec
        self.upload = shell.upload
        self.download = shell.download
        self.grading = grading
        self.refused_hosts: list[str] = []
        self.apply_allowlist: Callable[[Network, Sequence[str]], None] | None = None
        """Set by an egress proxy, which must hear of each change of network."""
        self._switch_network = switch_network
        self._shell = shell
        self._save_files = save_files
        self._open_stream = open_stream
        self._user: str | None = None

    async def become(self, user: str | None) -> None:
        await self._shell.become(user)
        self._user = user

    async def connect(self, network: Network, /, allowed_hosts: Sequence[str] = ()) -> None:
        if self.apply_allowlist:
            self.apply_allowlist(network, allowed_hosts)
        await self._switch_network(network)

    def open_stream(self, target: str | int) -> AbstractAsyncContextManager[Stream]:
        return self._open_stream(target)

    async def snapshot(self) -> Snapshot | None:
        return await take_snapshot(self._shell, self._user, self._save_files) if self._save_files else None


def make_in_place_sandbox(
    make_shell: Callable[[int], Shell],
    switch_network: SwitchNetwork = _cannot_switch,
    save_files: SaveFiles | None = None,
    open_stream: OpenStream = _cannot_stream,
) -> ShellSandbox:
    """Return a Sandbox whose graders share the agent's supervisor. `make_shell` gives the shell of a role."""
    grader_roles = itertools.count(1)

    def open_grader_shell() -> AbstractAsyncContextManager[Shell]:
        return nullcontext(make_shell(next(grader_roles)))

    return ShellSandbox(make_shell(AGENT_ROLE), open_grader_shell, switch_network, save_files, open_stream)
