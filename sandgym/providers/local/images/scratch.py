"""Scratch folders, which hold what sandboxes write over their images, and whatever is being unpacked or deleted."""

import asyncio
import itertools
import os
import shutil
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path

from sandgym.errors import ProviderError
from sandgym.providers.local import mounts
from sandgym.providers.local.host import HostInfo
from sandgym.providers.local.launcher import NamespaceInit, NamespaceLauncher
from sandgym.utils.aio import run_shielded
from sandgym.utils.owner import is_dead, owner_label
from sandgym.utils.processes import run
from sandgym.utils.settings import cache_home

MIN_FREE_BYTES = 2**20

_counter = itertools.count()


class Scratch:
    """Makes and removes folders that are named after this process, so that a sweep finds those of dead runs."""

    def __init__(self, host: HostInfo, layers: Path) -> None:
        self.host = host
        self.path = cache_home() / "sandgym/scratch"
        self.launcher = NamespaceLauncher(host, self._list_launcher_folders)
        """Starts inits that see the scratch folders, and the folder `layers`."""
        self._layers = layers

    @asynccontextmanager
    async def folder(self, *subfolders: str) -> AsyncIterator[Path]:
        """Yield a temporary folder whose `subfolders` belong to a sandbox's root user."""
        folder = self.path / f"{owner_label()}-{next(_counter)}"
        folder.mkdir(mode=0o700, parents=True)  # an image has setuid programs
        try:
            self._give_to_sandbox_root(folder)
            for name in subfolders:
                path = f"{folder}/{name}"
                os.mkdir(path)
                os.chmod(path, 0o755)
                self._give_to_sandbox_root(path)
            yield folder
        finally:
            await run_shielded(self._remove(folder))

    def start_init(
        self, folders: Mapping[str, Path], spec_mounts: Mapping[str, Path] | None = None
    ) -> AbstractAsyncContextManager[NamespaceInit]:
        """Start an init that has these scratch `folders`, by path, and sees no other."""
        binds = [
            ("bind", path, f"{mounts.SCRATCH}/{folder.relative_to(self.path)}") for path, folder in folders.items()
        ]
        return self.launcher.start_init([*binds, ("hide", mounts.SCRATCH)], spec_mounts)

    def check_disk_space(self) -> None:
        """Raise ProviderError if the disk is full."""
        if shutil.disk_usage(self.path).free < MIN_FREE_BYTES:
            raise ProviderError(f"the disk of {self.path} is full")

    async def sweep(self) -> list[str]:
        """Remove the scratch folders of dead runs, and return a description of each."""
        dead = [folder for folder in self.path.glob("*") if is_dead(folder.name.partition("-")[0])]
        for folder in dead:
            await self._remove(folder)
        return [f"scratch folder {folder}" for folder in dead if not folder.exists()]

    async def _remove(self, folder: Path) -> None:
        if not folder.exists():
            return
        with suppress(ProviderError, OSError):  # what stays is left to a later sweep
            if "DAC_OVERRIDE" in self.host.capabilities:
                try:
                    await asyncio.to_thread(shutil.rmtree, folder)
                except (OSError, RecursionError):  # an agent can nest folders deeper than Python goes
                    await run(["rm", "-rf", "--one-file-system", "--", str(folder)])
                return
            # Only a sandbox's root may delete what its other users made.
            async with self.start_init({mounts.SANDBOX_ROOT: folder}) as init:
                await init.run(["/bin/sh", "-c", "rm -rf /box/*"])
            folder.rmdir()

    def _give_to_sandbox_root(self, path: str | Path) -> None:
        if self.host.id_map:
            os.chown(path, *self.host.id_map.root_ids)

    def _list_launcher_folders(self) -> dict[str, Path]:
        self._layers.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # an image has setuid programs
        folders = {mounts.SCRATCH: self.path, mounts.LAYERS: self._layers}
        for folder in folders.values():
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)
        return folders
