"""The `boat` provider's options, and Boat's machines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt

from sandgym.errors import ConfigError
from sandgym.providers.base import SandboxSpec
from sandgym.utils.settings import Settings

# Kept back for the VM's own system, Docker and our relay.
SYSTEM_MB = 768
# A task that asks for no CPUs mostly waits for the model.
IDLE_CPUS = 0.25
# Starts run out long before money does, so a VM should hold several sandboxes where that many are wanted.
SANDBOXES_PER_VM = 4


class BoatConfig(Settings):
    """The `boat` provider's options. They are written to the run folder, so the key comes only from BOAT_API_KEY."""

    base_url: str | None = Field(default=None, pattern=r"^https?://[^@]+$")
    """The URL of Boat's API. Unset, it is the variable BOAT_BASE_URL, or else Boat's own."""
    machine: str | None = Field(default=None, pattern=r"^(small|default|large|xlarge)$")
    """The size of the VMs: `small`, `default`, `large` or `xlarge`. Unset, it is chosen to fit each task."""
    max_vms: PositiveInt | None = None
    """The most VMs that the run keeps at once. Unset, the account's cap applies."""
    max_dollars: PositiveFloat | None = None
    """The run ends, and its VMs are deleted, before their cost at list prices reaches this. Unset, there is no cap."""
    allow_billed_starts: bool = False
    """Start VMs beyond the plan's start limits, which Boat bills for, instead of waiting."""
    lease_seconds: int = Field(default=600, ge=120, le=7200)
    """How long a VM outlives a run that was killed. A live run keeps renewing the lease."""
    idle_seconds: PositiveFloat = 600
    """How long a VM with no sandboxes is kept before it is deleted."""
    requests_per_minute: PositiveInt = 540
    """The cap on requests to Boat, which allows about 600 a minute from one address: divide that among runs that
    share one. A turn is one request, and an episode about nine more."""
    clock_speed: PositiveFloat = 1
    """For tests against a fake server: how many times faster than real time its clock runs."""

    def divide(self, shares: int) -> Self:
        """Return the config for one of `shares` processes that divide these limits equally."""
        limits = {
            "max_vms": self.max_vms and divide_limit(self.max_vms, shares, "provider.max_vms"),
            "max_dollars": self.max_dollars and self.max_dollars / shares,
            "requests_per_minute": divide_limit(self.requests_per_minute, shares, "provider.requests_per_minute"),
        }
        return self.model_copy(update=limits)


def divide_limit(limit: int, shares: int, name: str) -> int:
    """Return one process's share of the limit called `name`. Raise ConfigError if that rounds down to nothing."""
    if 0 < limit < shares:
        raise ConfigError(f"{shares} workers cannot share {name} ({limit}); lower workers, or verl's trainer.workers")
    return limit // shares


@dataclass(frozen=True)
class Machine:
    """One of Boat's VM sizes."""

    name: str
    cpus: int
    memory_mb: int
    dollars_per_hour: float

    def capacity(self, spec: SandboxSpec, others: Sequence[SandboxSpec] = ()) -> int:
        """Return how many sandboxes like `spec` fit beside `others`."""
        free_memory = self.memory_mb - SYSTEM_MB - sum(other.memory_mb for other in others)
        cpus = self.cpus - sum(other.cpus or IDLE_CPUS for other in others)
        return int(min(free_memory // spec.memory_mb, (cpus + 1e-9) // (spec.cpus or IDLE_CPUS)))


MACHINES = (
    Machine("small", 2, 4096, 0.018),
    Machine("default", 4, 8192, 0.036),
    Machine("large", 8, 16384, 0.072),
    Machine("xlarge", 16, 32768, 0.20),
)


def choose_machine(spec: SandboxSpec, offered: Sequence[Machine], wanted: int) -> Machine:
    """Choose a VM size for `spec`.

    It is the smallest that fits `wanted` sandboxes, else the largest at the standard price, else any that fits one.
    """
    fitting = [machine for machine in offered if machine.capacity(spec)]
    if not fitting:
        names = ", ".join(machine.name for machine in offered) or "none"
        raise ConfigError(f"no Boat VM on offer ({names}) has room for {spec.memory_mb} MB and {spec.cpus or 0:g} cpus")
    standard = [machine for machine in fitting if machine.name != "xlarge"] or fitting
    return next((machine for machine in standard if machine.capacity(spec) >= wanted), standard[-1])
