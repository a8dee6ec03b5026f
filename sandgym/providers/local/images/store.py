"""The images that are unpacked on this machine, within a disk budget. This user's runs share them."""

import asyncio
import fcntl
import json
import logging
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from sandgym.errors import ConfigError, ProviderError
from sandgym.providers.images.builders import Builder, Image, choose_builder
from sandgym.providers.images.catalog import ImageCatalog
from sandgym.providers.images.config import ImageConfig
from sandgym.providers.images.spec import ImageSpec
from sandgym.providers.local.host import HostInfo
from sandgym.providers.local.images.layers import Layers, list_layer_names
from sandgym.providers.local.images.scratch import Scratch
from sandgym.utils.aio import run_shielded
from sandgym.utils.settings import cache_home

log = logging.getLogger(__name__)

GB = 10**9


@dataclass(frozen=True)
class Entry:
    """A stored image. `fetched_with` names the builder that got a copy for sandgym's sake, if one did."""

    key: str
    image: Image
    fetched_with: str | None


class Store:
    """Gets images into the store, lends them to sandboxes, and evicts the least recently used.

    `images/KEY` holds `source`, `entry.json` and, once its layers are all there, `ready`. The folder's time is that of
    its last use, and whoever uses or fills it holds a shared lock on it. A layer goes when no entry names it.
    """

    def __init__(self, host: HostInfo, config: ImageConfig) -> None:
        # Files unpacked for one user all belong to that user, so they cannot serve where there are several.
        self._images = cache_home() / "sandgym" / ("images" if host.has_several_users else "single-user-images")
        self._config = config
        self._catalog = ImageCatalog(self._add, config.jobs)
        self._has_warned = False
        self.scratch = Scratch(host, self._images / "layers")
        self.layers = Layers(self._images / "layers", self.scratch)

    @cached_property
    def builder(self) -> Builder:
        """The program that builds and pulls. Raises ConfigError if none is installed."""
        return choose_builder(self._config.builder)

    async def acquire(self, image_spec: ImageSpec, seconds: float, stack: AsyncExitStack) -> Image:
        """Return the image, built or pulled within `seconds` if need be. It is not evicted until `stack` closes."""
        folder = self._images / image_spec.key
        while not _try_to_use(folder, stack):
            self._catalog.forget(image_spec.key)
            await self._catalog.obtain(image_spec, seconds)
        return _parse_entry((folder / "entry.json").read_bytes()).image

    def list_sources(self) -> dict[str, str]:
        """Return the folder or name that each stored image was made from, by key."""
        return {path.parent.name: path.read_text() for path in sorted(self._images.glob("*/source"))}

    async def discard(self, key: str) -> bool:
        """Delete an image from the store. Return False, and keep it, if a run is using it."""
        await self._remove_entries(lambda entry_key, _: entry_key == key)
        return not (self._images / key).exists()

    async def close(self) -> None:
        """Cancel the builds and pulls that are still running, and end the launcher."""
        await self._catalog.close()
        await self.scratch.launcher.close()

    async def _add(self, image_spec: ImageSpec, seconds: float) -> None:
        image = await self.builder.find(image_spec)
        is_users_own = image is not None and image_spec.context is None
        image = image or await self.builder.obtain(image_spec, seconds)
        entry = Entry(image_spec.key, image, None if is_users_own else self.builder.program)
        folder = self._images / image_spec.key
        with ExitStack() as in_use:
            with self._lock_store():  # so that an eviction sees which layers it needs, or has already removed them
                folder.mkdir(exist_ok=True)
                in_use.enter_context(_lock_folder(folder, fcntl.LOCK_SH))
                (folder / "source").write_text(image_spec.source)
                (folder / "entry.new").write_text(json.dumps(asdict(entry)))
                (folder / "entry.new").replace(folder / "entry.json")
            await self.layers.add(image, self.builder)
            (folder / "ready").touch()
            await run_shielded(self._evict())

    async def _evict(self) -> None:
        """Remove the least recently used images, and the builder's copies of them, until the rest fit the budget."""
        used = sum((await asyncio.to_thread(self.layers.read_sizes)).values())
        budget = (
            GB * self._config.disk_gb if self._config.disk_gb else (used + shutil.disk_usage(self._images).free) / 2
        )
        if used <= budget:
            return
        evicted, used = await self._remove_entries(lambda _, bytes_left: bytes_left > budget)
        for entry in evicted:
            if entry.fetched_with:
                with suppress(ConfigError, ProviderError):  # it is gone, or another image is built on it
                    await choose_builder(entry.fetched_with).remove(entry.image.name)
        if used > budget and not self._has_warned:
            self._has_warned = True
            log.warning(
                "the images in use take %.3g GB, over the budget of %.3g GB (images.disk_gb)", used / GB, budget / GB
            )

    async def _remove_entries(self, should_remove: Callable[[str, int], bool]) -> tuple[list[Entry], int]:
        """Offer each key to `should_remove`, oldest first, with the bytes still stored. Those in use always stay.

        Returns the entries that went, and the bytes that are left.
        """
        async with self.scratch.folder() as trash:
            return await run_shielded(asyncio.to_thread(self._move_entries, should_remove, trash))

    def _move_entries(self, should_remove: Callable[[str, int], bool], trash: Path) -> tuple[list[Entry], int]:
        with self._lock_store():
            folders = sorted((path.parent for path in self._images.glob("*/source")), key=os.path.getmtime)
            files = [folder / "entry.json" for folder in folders]
            entries = {file.parent: _parse_entry(file.read_bytes()) for file in files if file.exists()}
            references = Counter(name for entry in entries.values() for name in list_layer_names(entry.image))
            sizes = self.layers.read_sizes()
            bytes_left = sum(size for name, size in sizes.items() if references[name])
            removed = []
            for folder in folders:
                if not (should_remove(folder.name, bytes_left) and _move_if_unused(folder, trash)):
                    continue
                if entry := entries.get(folder):
                    removed.append(entry)
                    names = list_layer_names(entry.image)
                    references.subtract(names)
                    bytes_left -= sum(sizes.get(name, 0) for name in names if not references[name])
            for name in sizes:
                if not references[name]:
                    self.layers.move_out(name, trash)
            return removed, bytes_left

    @contextmanager
    def _lock_store(self) -> Iterator[None]:
        self._images.mkdir(parents=True, exist_ok=True)
        self._images.chmod(0o700)  # an image has setuid programs
        with _lock_folder(self._images, fcntl.LOCK_EX):
            yield


@contextmanager
def _lock_folder(folder: Path, kind: int) -> Iterator[None]:
    """Hold a `flock` on a folder. Raise FileNotFoundError if it is missing, as after an eviction."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)


def _try_to_use(folder: Path, stack: AsyncExitStack) -> bool:
    """If an image is ready, mark it as used just now, and keep it from eviction until `stack` closes."""
    with suppress(FileNotFoundError), ExitStack() as lock:
        lock.enter_context(_lock_folder(folder, fcntl.LOCK_SH))
        if (folder / "ready").exists():
            os.utime(folder, (time.time(),) * 2)  # the file system's own clock is too coarse to order two uses
            stack.enter_context(lock.pop_all())
            return True
    return False


def _move_if_unused(folder: Path, trash: Path) -> bool:
    with suppress(BlockingIOError), _lock_folder(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
        folder.rename(trash / folder.name)
        return True
    return False


@lru_cache(256)
def _parse_entry(text: bytes) -> Entry:
    fields = json.loads(text)
    return Entry(**fields | {"image": Image(**fields["image"])})
