"""Placing sandboxes on VMs, which are kept and shared because starts are scarce."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from sandgym.errors import ProviderError, RunError
from sandgym.providers.base import SandboxSpec
from sandgym.providers.boat.account import Account
from sandgym.providers.boat.client import Client, Refused
from sandgym.providers.boat.config import BoatConfig, Machine
from sandgym.providers.boat.vm import Vm

log = logging.getLogger(__name__)

TICK_SECONDS = 10


@dataclass(eq=False)
class _Waiter:
    spec: SandboxSpec
    image: str
    machine: Machine
    vm: asyncio.Future[Vm]


class Pool:
    def __init__(self, client: Client, account: Account, config: BoatConfig, max_vms: int, jobs: int) -> None:
        self._client, self._account, self._config, self._max_vms, self._jobs = client, account, config, max_vms, jobs
        self._waiters: list[_Waiter] = []
        self._last_used: dict[Vm, float] = {}  # the VMs that run
        self._starting: list[Machine] = []
        self._deleting = 0
        self._chores: set[asyncio.Task[None]] = set()
        self._ended: RunError | None = None
        self._begin(self._watch())

    @asynccontextmanager
    async def place(self, spec: SandboxSpec, image: str, machine: Machine) -> AsyncIterator[Vm]:
        """Room for `spec` on a VM: one that has `image` if possible, and a new `machine` if none has room."""
        waiter = _Waiter(spec, image, machine, asyncio.get_running_loop().create_future())
        self._waiters.append(waiter)
        try:
            self._balance()
            yield await waiter.vm
        except ProviderError:
            if self._ended:  # the cause of this failure, as the VMs were deleted
                raise self._ended from None
            raise
        finally:
            if waiter.vm.done() and not waiter.vm.cancelled() and not waiter.vm.exception():
                vm = waiter.vm.result()
                vm.tenants.remove(spec)
                if vm in self._last_used:
                    self._last_used[vm] = self._account.now()
            self._balance()

    async def close(self) -> None:
        self._ended = self._ended or RunError("the Boat provider is closed")
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, *(vm.images.close() for vm in self._last_used), return_exceptions=True)
        await self._account.close()
        log.info("Boat: %d starts, about $%.3f", self._account.starts, self._account.dollars())

    def _balance(self) -> None:
        for waiter in self._waiters:
            if waiter.vm.done():
                continue
            fitting = [vm for vm in self._last_used if not vm.retired and vm.machine.holds(waiter.spec, vm.tenants)]
            if self._ended:
                waiter.vm.set_exception(self._ended)
            elif fitting:
                # The fullest, so that spare VMs fall idle and are deleted.
                vm = max(fitting, key=lambda vm: (waiter.image in vm.images, len(vm.tenants)))
                vm.tenants.append(waiter.spec)
                waiter.vm.set_result(vm)
        self._waiters = [waiter for waiter in self._waiters if not waiter.vm.done()]
        if self._ended:
            return
        self._grow()
        blocked = self._waiters and not self._starting and not self._deleting  # by idle VMs that are too small
        for vm, since in list(self._last_used.items()):
            if not vm.tenants and (vm.retired or blocked or self._account.now() - since > self._config.idle_seconds):
                del self._last_used[vm]
                self._deleting += 1
                self._begin(self._delete(vm))

    def _grow(self) -> None:
        """Start VMs for those who will not fit on the ones that are starting."""
        promised: list[tuple[Machine, list[SandboxSpec]]] = [(machine, []) for machine in self._starting]
        for waiter in self._waiters:
            room = next((specs for machine, specs in promised if machine.holds(waiter.spec, specs)), None)
            if room is not None:
                room.append(waiter.spec)
            elif len(self._last_used) + len(self._starting) + self._deleting < self._max_vms:
                promised.append((waiter.machine, [waiter.spec]))
                self._starting.append(waiter.machine)
                self._begin(self._start(waiter.machine))

    async def _start(self, machine: Machine) -> None:
        def served() -> list[_Waiter]:
            return [waiter for waiter in self._waiters if not waiter.vm.done() and machine.holds(waiter.spec)]

        name = None
        try:
            if name := await self._account.start(machine, lambda: bool(served())):
                vm = Vm(self._client, name, machine, self._jobs)
                await vm.set_up()
                self._last_used[vm] = self._account.now()
        except ProviderError as error:
            if name:
                await self._account.delete(name)
            # Whoever it was for hears of it, or a start that always fails would be tried for ever.
            waiters = served()
            for waiter in waiters[: machine.holds(waiters[0].spec) if waiters else 0]:
                waiter.vm.set_exception(error)
        finally:
            self._starting.remove(machine)

    async def _delete(self, vm: Vm) -> None:
        try:
            await vm.images.close()
            await self._account.delete(vm.name)
        finally:
            self._deleting -= 1

    async def _watch(self) -> None:
        """Renew leases, delete idle VMs, and stop before the spending cap."""
        renewed = self._account.now()
        while True:
            await self._client.pause(TICK_SECONDS)
            self._account.check_spending(ahead=2 * TICK_SECONDS)
            if self._account.now() - renewed > self._config.lease_seconds / 3:
                renewed = self._account.now()
                for vm in self._last_used:
                    self._begin(self._renew(vm))
            self._balance()

    async def _renew(self, vm: Vm) -> None:
        try:
            await self._client.renew(vm.name, self._config.lease_seconds)
        except ProviderError as error:
            vm.retired |= isinstance(error, Refused) and error.wait is None

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        def finished(chore: asyncio.Task[None]) -> None:
            self._chores.discard(chore)
            if not chore.cancelled() and (error := chore.exception()) and not self._ended:
                self._ended = error if isinstance(error, RunError) else RunError(f"Boat: {error!r}")
                for other in self._chores:
                    other.cancel()
                self._begin(self._account.close())  # nobody renews or watches the VMs any more
            self._balance()

        # A fresh context, or the chore's waits would stop the clock of whichever agent set it off.
        chore = asyncio.create_task(work, context=contextvars.Context())
        self._chores.add(chore)
        chore.add_done_callback(finished)
