"""Starting the next step's sandboxes while the learner works."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from sandgym.errors import SandgymError
from sandgym.providers.base import Capabilities, Provider, Sandbox, SandboxSpec
from sandgym.providers.quota import Quota
from sandgym.utils.aio import run_shielded

log = logging.getLogger(__name__)


@dataclass
class _Prestarted:
    """A sandbox that waits for an episode. `holder` keeps it open until `released` is set."""

    spec: SandboxSpec
    sandbox: Sandbox | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # it has started, or failed to
    released: asyncio.Event = field(default_factory=asyncio.Event)
    holder: asyncio.Task[None] = field(init=False)


class PrestartingProvider(Provider):
    """Hands out sandboxes that were started ahead, where it has one of the same spec. Each serves one episode.

    Those that wait and those that `quota` has admitted never number more than its cap.
    """

    def __init__(self, provider: Provider, quota: Quota) -> None:
        self._provider = provider
        self._quota = quota
        self._waiting: list[_Prestarted] = []
        self._holders: set[asyncio.Task[None]] = set()

    def capabilities(self, spec: SandboxSpec) -> Capabilities:
        return self._provider.capabilities(spec)

    async def fetch_image(self, spec: SandboxSpec) -> None:
        await self._provider.fetch_image(spec)

    def prestart(self, specs: list[SandboxSpec]) -> None:
        """Have a sandbox waiting for each of `specs`, as far as there is room. Any others that wait are closed."""
        missing = list(specs)
        for entry in list(self._waiting):
            if entry.spec in missing:
                missing.remove(entry.spec)
            else:
                self._waiting.remove(entry)
                entry.holder.cancel()
        for spec in missing:
            if self._count_free_places() < 1:
                return
            entry = _Prestarted(spec)
            entry.holder = asyncio.create_task(self._hold(entry))
            self._holders.add(entry.holder)
            entry.holder.add_done_callback(self._holders.discard)
            entry.holder.add_done_callback(partial(_settle, entry))
            self._waiting.append(entry)

    @asynccontextmanager
    async def open(self, spec: SandboxSpec) -> AsyncIterator[Sandbox]:
        entry = next((entry for entry in self._waiting if entry.spec == spec), None)
        if entry:
            self._waiting.remove(entry)
            try:
                await entry.settled.wait()
                if entry.sandbox:
                    yield entry.sandbox
                    return
            finally:
                await _release(entry)
        while self._waiting and self._count_free_places() < 0:
            await _discard(self._waiting.pop())
        async with self._provider.open(spec) as sandbox:
            yield sandbox

    async def close(self) -> None:
        """Close the sandboxes that no episode took."""
        self._waiting.clear()
        for holder in self._holders:
            holder.cancel()
        await asyncio.gather(*self._holders, return_exceptions=True)

    def _count_free_places(self) -> float:
        return self._quota.cap - self._quota.active - len(self._waiting)

    async def _hold(self, entry: _Prestarted) -> None:
        try:
            await self._provider.check(entry.spec)
            async with self._provider.open(entry.spec) as entry.sandbox:
                entry.settled.set()
                await entry.released.wait()
        except (SandgymError, OSError) as error:
            if entry.released.is_set():
                raise
            log.debug("a sandbox did not start ahead, so its episode will start its own: %s", error)


def _settle(entry: _Prestarted, _: object) -> None:
    entry.settled.set()


async def _release(entry: _Prestarted) -> None:
    """Close the sandbox of an episode, and raise what its provider raises then."""
    if entry.sandbox:
        entry.released.set()
        await run_shielded(entry.holder)
    else:
        await _discard(entry)


async def _discard(entry: _Prestarted) -> None:
    entry.holder.cancel()
    await run_shielded(asyncio.gather(entry.holder, return_exceptions=True))
