"""The networks of a run's `public` containers. On Docker's default network they could reach each other."""

import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from sandgym.errors import ProviderError
from sandgym.providers.base import Network, SandboxSpec
from sandgym.providers.images.builders import CommandRunner
from sandgym.providers.shell.sandbox import SwitchNetwork
from sandgym.utils.aio import Once, run_shielded

log = logging.getLogger(__name__)

FORBID_TRAFFIC_WITHIN = "--opt=com.docker.network.bridge.enable_icc=false"
# What an engine says when that option needs a kernel module that it cannot load, as a rootless one cannot.
LACKS_BRIDGE_FILTER = "br_netfilter", "bridge-nf-call", "inter-container communication"


class Bridge:
    """One Docker network that forbids traffic between containers or, if the engine cannot, a network for each."""

    def __init__(self, run: CommandRunner, name: str, labels: Sequence[str] = ()) -> None:
        self._run = run
        self._name = name
        self._labels = labels
        self._can_share = Once[bool]()
        self._created: list[str] = []
        self._idle: list[str] = []  # networks for one container, which have none just now

    @asynccontextmanager
    async def lend_network(self, spec: SandboxSpec) -> AsyncIterator[str]:
        """Yield the name of the network that a container for `spec` starts on, creating it if necessary."""
        if "public" not in spec.networks:
            yield "none"
        elif await self._can_share.get(None, self._create_shared_network):
            yield self._name
        else:
            name = self._idle.pop() if self._idle else await self._create(f"{self._name}-{len(self._created)}")
            try:
                yield name
            finally:
                self._idle.append(name)

    async def prepare_switch(self, container: str, network_name: str, spec: SandboxSpec) -> SwitchNetwork:
        """Put `container` in its first network mode, and return a function that switches the mode.

        A container that is created with no network can never get one. So one that needs the network later starts on it,
        and is disconnected here.
        """
        is_connected = "public" in spec.networks

        async def switch(network: Network) -> None:
            nonlocal is_connected
            if is_connected != (network == "public"):
                verb = "disconnect" if is_connected else "connect"
                await self._run(["docker", "network", verb, network_name, container], "", None)
                is_connected = not is_connected

        await switch(spec.network)
        return switch

    async def close(self) -> None:
        """Remove the networks that were created."""
        await self._can_share.close()
        if self._created:
            with suppress(ProviderError):  # a sweep will remove them
                await self._run(["docker", "network", "rm", *self._created], "", None)

    async def _create_shared_network(self) -> bool:
        try:
            await self._create(self._name, FORBID_TRAFFIC_WITHIN)
        except ProviderError as error:
            if not any(words in str(error) for words in LACKS_BRIDGE_FILTER):
                raise
            log.warning(
                "this Docker engine lacks br_netfilter, so each public sandbox gets a network of its own; "
                "by default an engine has room for about 30"
            )
            return False
        return True

    async def _create(self, name: str, *options: str) -> str:
        self._created.append(name)
        argv = ["docker", "network", "create", *options, *(f"--label={label}" for label in self._labels), name]
        await run_shielded(self._run(argv, "", None))
        return name
