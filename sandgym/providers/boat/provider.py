"""The `boat` provider: each sandbox is a Docker container in one of a pool of Boat's cloud VMs."""

import logging
import math
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from sandgym.errors import ConfigError, ProviderError, RunError
from sandgym.providers.base import Capabilities, Provider, Sandbox, SandboxSpec
from sandgym.providers.boat import account
from sandgym.providers.boat.client import AccountLimits, Client
from sandgym.providers.boat.config import MACHINES, SANDBOXES_PER_VM, BoatConfig, Machine, choose_machine, divide_limit
from sandgym.providers.boat.pool import Pool
from sandgym.providers.boat.streams import open_vm_stream
from sandgym.providers.boat.vm import VmShell
from sandgym.providers.docker.settings import CAPABILITIES, make_container_settings, resolve_workdir
from sandgym.providers.images.catalog import ImageSpecCache
from sandgym.providers.images.config import ImageConfig
from sandgym.providers.shell.sandbox import make_in_place_sandbox
from sandgym.utils.aio import Once, run_shielded

log = logging.getLogger(__name__)

# The forecast's episode: a minute and ten turns, each a request, and nine requests to open, grade and close.
EPISODE_SECONDS = 60
EPISODE_REQUESTS = 19

UNHEALTHY_VM_MESSAGES = ("docker did not answer", "cannot connect to the docker daemon", "no space left")


class BoatProvider(Provider):
    """Runs sandboxes on Boat. `options` are BoatConfig's, and `shares` processes divide the account's limits."""

    def __init__(self, images: ImageConfig | None = None, shares: int = 1, **options: Any) -> None:
        self._config = BoatConfig.parse(options, "provider").divide(shares)
        self._shares = shares
        self._images = images or ImageConfig()
        self._image_specs = ImageSpecCache(self._images, "linux/amd64")
        self._client = Client(self._config)
        self._initial_limits = Once[AccountLimits]()
        self._pool: Pool | None = None
        self._sandboxes_per_vm = SANDBOXES_PER_VM

    def capabilities(self, spec: SandboxSpec) -> Capabilities:
        return CAPABILITIES

    async def check(self, spec: SandboxSpec) -> list[str]:
        warnings = await super().check(spec)
        self._choose_machine(spec, await self._limits())
        return warnings

    async def plan(self, specs: Sequence[SandboxSpec], concurrency: int) -> None:
        """Size the VMs for `concurrency` sandboxes, and log a forecast of the cost."""
        limits = await self._limits()
        max_vms = self._max_vms(limits)
        self._sandboxes_per_vm = max(min(concurrency, SANDBOXES_PER_VM), math.ceil(concurrency / max_vms))
        machines = [self._choose_machine(spec, limits) for spec in specs]
        capacities = [machine.capacity(spec) for machine, spec in zip(machines, specs, strict=True)]
        # The concurrency is too high only if even the smallest sandboxes cannot reach it.
        if concurrency > max_vms * max(capacities):
            raise ConfigError(
                f"concurrency: {concurrency} is more than Boat can serve, at {max_vms} VMs of {max(capacities)} "
                "sandboxes; lower it, or the tasks' memory_mb and cpus"
            )

        vms_per_sandbox = sum(1 / capacity for capacity in capacities) / len(specs)
        vms = min(max_vms, math.ceil(concurrency * vms_per_sandbox - 1e-9))
        dollars_per_hour = vms * sum(machine.dollars_per_hour for machine in machines) / len(specs)
        episodes_per_hour = min(
            concurrency * 3600 / EPISODE_SECONDS, self._config.requests_per_minute * 60 / EPISODE_REQUESTS
        )
        starts_left = min(limits.starts_left.values(), default=math.inf)
        caveat = f"; only {starts_left} starts are free now, so it will build up" if starts_left < vms else ""
        forecast = "Boat: about %d VMs at $%.2f an hour in all, for up to %d ten-turn episodes an hour%s"
        log.info(forecast, vms, dollars_per_hour, episodes_per_hour, caveat)

    @asynccontextmanager
    async def open(self, spec: SandboxSpec) -> AsyncIterator[Sandbox]:
        limits = await self._limits()
        image_spec = await self._image_specs.resolve(spec)
        if self._pool is None:
            run_account = account.Account(self._client, self._config, limits)
            self._pool = Pool(self._client, run_account, self._config, self._max_vms(limits), self._images.jobs)
        async with AsyncExitStack() as stack:
            vm = await stack.enter_async_context(
                self._pool.place(spec, image_spec.key, self._choose_machine(spec, limits))
            )
            container = f"sandgym-{secrets.token_hex(8)}"
            try:
                try:
                    image = await vm.images.obtain(image_spec, spec.build_seconds)
                    network = await stack.enter_async_context(vm.bridge.lend_network(spec))
                    engine_info = {"NCPU": vm.machine.cpus, "CpuCfsQuota": True}
                    settings = make_container_settings(spec, image, network, engine_info)
                    await vm.call("open", container=container, settings=settings)
                except ProviderError as error:
                    if any(message in str(error).lower() for message in UNHEALTHY_VM_MESSAGES):
                        vm.retired = True
                    raise
                workdir = resolve_workdir(spec, image)
                switch_network = await vm.bridge.prepare_switch(container, network, spec)
                open_stream = partial(open_vm_stream, vm, container, workdir, image.user)
                make_shell = partial(VmShell, vm, container, workdir)
                yield make_in_place_sandbox(make_shell, switch_network, open_stream=open_stream)
            finally:
                with suppress(ProviderError):  # the VM is then retired, and is deleted with its containers
                    await run_shielded(vm.call("close", container=container))

    async def sweep(self) -> list[str]:
        return await account.sweep(self._client)

    async def close(self) -> None:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._client.close)
            await self._initial_limits.close()
            if self._pool:
                await self._pool.close()

    async def _limits(self) -> AccountLimits:
        """Return this process's share of the account's limits, as they were when the run began."""
        try:
            limits = await self._initial_limits.get(None, self._client.limits)
        except (ProviderError, RunError) as error:
            raise ConfigError(f"{error}; check BOAT_API_KEY, the account's plan and the network") from None
        return replace(
            limits,
            max_active=divide_limit(limits.max_active, self._shares, "the plan's VMs"),
            starts={
                seconds: divide_limit(count, self._shares, "the plan's starts")
                for seconds, count in limits.starts.items()
            },
        )

    def _max_vms(self, limits: AccountLimits) -> int:
        if not limits.max_active:
            raise ConfigError("this Boat account may run no VMs; check its plan")
        return min(limits.max_active, self._config.max_vms or limits.max_active)

    def _choose_machine(self, spec: SandboxSpec, limits: AccountLimits) -> Machine:
        available = [machine for machine in MACHINES if machine.name not in limits.unavailable]
        offered = [machine for machine in available if self._config.machine in (None, machine.name)]
        return choose_machine(spec, offered, self._sandboxes_per_vm)
