"""The one network that a run's `public` containers share. On Docker's default one they could reach each other."""

from collections.abc import Sequence
from contextlib import suppress

from sandgym.errors import ProviderError
from sandgym.providers.base import SandboxSpec
from sandgym.providers.images.builders import Run
from sandgym.providers.once import Once
from sandgym.providers.processes import to_the_end


class Bridge:
    def __init__(self, run: Run, name: str, labels: Sequence[str] = ()) -> None:
        self._run, self._name, self._labels = run, name, labels
        self._made = Once[str]()

    async def network_for(self, spec: SandboxSpec) -> str:
        if spec.network != "public":
            return "none"
        argv = ["docker", "network", "create", "--opt=com.docker.network.bridge.enable_icc=false"]
        argv += [*(f"--label={label}" for label in self._labels), self._name]
        await self._made.get(None, lambda: to_the_end(self._run(argv, "", None)))
        return self._name

    async def close(self) -> None:
        wanted = None in self._made
        await self._made.close()
        if wanted:
            with suppress(ProviderError):  # a sweep will remove it
                await self._run(["docker", "network", "rm", self._name], "", None)
