"""Chooses each task's provider: the config's, the task's, HARBOR_ENV_TYPE's, or the first that can run it."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import replace
from pathlib import Path

from sandgym import plugins
from sandgym.errors import ConfigError, ProviderError
from sandgym.plugins import Choice
from sandgym.providers import PROVIDERS
from sandgym.providers.base import Capabilities, Provider, Sandbox, SandboxSpec
from sandgym.providers.images.config import ImageConfig

log = logging.getLogger(__name__)


def build_provider(choice: Choice, images: ImageConfig, shares: int = 1) -> Provider:
    """Create the provider that `choice` names. `shares` processes divide its account's limits."""
    provider = choice.build("provider", PROVIDERS, images=images, shares=shares)
    if not isinstance(provider, Provider):
        raise ConfigError(f"provider: '{choice.name}' is not a subclass of sandgym.Provider")
    return provider


class Router(Provider):
    """A provider that passes each spec on to the provider chosen for it.

    A spec must be checked before it is opened, since that is when its provider is chosen.
    """

    def __init__(self, choice: Choice | None, images: ImageConfig, shares: int = 1) -> None:
        """`shares` is how many processes of the run have a provider each, and so divide an account's limits."""
        self.mounts: dict[str, Path] = {}  # for every sandbox whose provider has that capability
        self._choice = choice
        self._images = images
        self._shares = shares
        self._providers = {choice.name: build_provider(choice, images, shares)} if choice else {}
        self._chosen: dict[tuple[object, ...], Provider] = {}
        self._announced_names: set[str] = set()

    def capabilities(self, spec: SandboxSpec) -> Capabilities:
        return self._chosen[_routing_key(spec)].capabilities(spec)

    def open(self, spec: SandboxSpec) -> AbstractAsyncContextManager[Sandbox]:
        provider = self._chosen[_routing_key(spec)]
        if self.mounts and provider.capabilities(spec).mounts:
            spec = replace(spec, mounts={**spec.mounts, **self.mounts})
        return provider.open(spec)

    async def fetch_image(self, spec: SandboxSpec) -> None:
        await self._chosen[_routing_key(spec)].fetch_image(spec)

    async def check(self, spec: SandboxSpec) -> list[str]:
        key = _routing_key(spec)
        if key not in self._chosen:
            self._chosen[key] = await self._choose(spec)
        provider = self._chosen[key]
        warnings = await provider.check(spec)
        if self._images.disk_gb and provider is not self._providers.get("local"):
            return [*warnings, "images.disk_gb is enforced only on the local provider"]
        return warnings

    async def plan(self, specs: Sequence[SandboxSpec], concurrency: int) -> None:
        specs_by_provider = defaultdict(list)
        for spec in specs:
            specs_by_provider[self._chosen[_routing_key(spec)]].append(spec)
        await self.sweep_or_warn()
        for provider, provider_specs in specs_by_provider.items():
            await provider.plan(provider_specs, concurrency)

    async def sweep_or_warn(self) -> None:
        """Sweep, and log a warning instead of raising if that fails."""
        try:
            removed = await self.sweep()
        except ProviderError as error:
            log.warning("could not sweep up after dead processes: %s", error)
            return
        if removed:
            log.info("swept up %d things that dead processes left", len(removed))

    async def sweep(self) -> list[str]:
        return [item for provider in set(self._chosen.values()) for item in await provider.sweep()]

    async def close(self) -> None:
        async with AsyncExitStack() as stack:  # one that fails must not keep another's VMs alive
            for provider in self._providers.values():
                stack.push_async_callback(provider.close)

    async def _choose(self, spec: SandboxSpec) -> Provider:
        if self._choice:
            return self._providers[self._choice.name]
        for name, source in ((spec.provider, "the task"), (os.environ.get("HARBOR_ENV_TYPE"), "HARBOR_ENV_TYPE")):
            if name:
                # Never module:attr, or task data could run code on the host.
                if name not in PROVIDERS and name not in plugins.registered("providers"):
                    raise ConfigError(f"{source} names the provider '{name}', and none is registered by that name")
                return self._select(name, f"{source} names it")
        try:
            await self._get_provider("local").check(spec)
        except ConfigError as local_problem:
            docker_problem = await self._find_docker_problem(spec)
            if docker_problem is not None:
                raise ConfigError(f"no provider can run it. local: {local_problem}. docker: {docker_problem}") from None
            return self._select("docker", f"local cannot run a task: {local_problem}")
        # Nearly every image needs a second user at some point, if only for apt.
        lacks_users = spec.has_image and not self._get_provider("local").capabilities(spec).several_users
        if lacks_users and await self._find_docker_problem(spec) is None:
            return self._select("docker", "images need several users, and this user has no subordinate ids")
        return self._select("local", "the default")

    async def _find_docker_problem(self, spec: SandboxSpec) -> str | None:
        try:
            await self._get_provider("docker").check(spec)
        except ConfigError as error:
            return str(error)
        return None

    def _get_provider(self, name: str) -> Provider:
        if name not in self._providers:
            self._providers[name] = build_provider(Choice(name=name), self._images, self._shares)
        return self._providers[name]

    def _select(self, name: str, reason: str) -> Provider:
        """Return the provider called `name`, and log the choice the first time that it is made."""
        if name not in self._announced_names:
            self._announced_names.add(name)
            log.info("using the %s provider (%s)", name, reason)
        return self._get_provider(name)


def _routing_key(spec: SandboxSpec) -> tuple[object, ...]:
    """Return the parts of `spec` on which the choice of provider depends."""
    needs = spec.has_image, bool(spec.compose), spec.networks, spec.other_users, spec.keep_processes, bool(spec.mounts)
    return spec.provider, spec.workdir, *needs
