"""Building a task set's images ahead of a run, and listing and removing stored ones."""

import asyncio
import os
import shutil
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain

from sandgym.envs.task import Task
from sandgym.errors import ConfigError, ProviderError
from sandgym.loops.config import Config
from sandgym.providers.base import SandboxSpec
from sandgym.providers.docker import compose
from sandgym.providers.images.builders import BuildahBuilder, Builder, DockerBuilder, choose_builder
from sandgym.providers.images.config import ImageConfig
from sandgym.providers.images.spec import ImageSpec, make_image_spec, to_docker_platform
from sandgym.providers.local.host import inspect_host
from sandgym.providers.local.images.store import Store


@dataclass(frozen=True)
class RequiredImage:
    """An image, and the ids of the tasks that run on it."""

    spec: ImageSpec
    build_seconds: float
    tasks: list[str]
    needs_docker: bool


@dataclass(frozen=True)
class StoredImage:
    """An image that sandgym made. `place` is `local` for an unpacked one, or else the builder that holds it."""

    place: str
    key: str
    source: str


async def list_required_images(config: Config) -> list[RequiredImage]:
    """List the images that the config's training and evaluation tasks need. A shared image is listed once."""
    provider = config.provider.name if config.provider else None
    platform = config.images.platform or (
        "linux/amd64" if provider == "boat" else to_docker_platform(os.uname().machine)
    )
    train_set = config.task_set()
    eval_set = config.task_set(config.eval.tasks) if config.eval.tasks else train_set
    drawn = (family.task("train", index, config.seed) for family in train_set.families for index in range(config.count))
    images: dict[str, RequiredImage] = {}
    for task in chain(train_set.fixed, drawn, eval_set.list_split("eval", config.count)):
        for spec in await _list_specs_with_images(task, provider):
            image_spec = await asyncio.to_thread(make_image_spec, spec, config.images, platform)
            if image_spec.key not in images:
                images[image_spec.key] = RequiredImage(image_spec, spec.build_seconds, [], bool(spec.compose))
            task_ids = images[image_spec.key].tasks
            if task_ids[-1:] != [task.id]:
                task_ids.append(task.id)
    return list(images.values())


async def _list_specs_with_images(task: Task, provider: str | None) -> list[SandboxSpec]:
    """List a spec for each of the task's sandboxes and compose services that needs an image on `provider`."""
    specs: list[SandboxSpec] = []
    for spec in task.specs:
        if spec.compose:
            specs += compose.make_service_specs(await compose.read_project(spec), spec).values()
        elif spec.has_image or provider not in (None, "local"):
            specs.append(spec)
    return specs


async def build_images(config: Config, *, push: bool) -> AsyncIterator[tuple[RequiredImage, str | None]]:
    """Build or pull the required images that are missing. Yields each when it is done, with its error or None."""
    if push and not config.images.registry:
        raise ConfigError("--push needs images.registry, a repository such as registry.example.com/team/tasks")
    default_provider = "local" if sys.platform == "linux" else "docker"
    provider = config.provider.name if config.provider else default_provider
    images = await list_required_images(config)
    build_slots = asyncio.Semaphore(config.images.jobs)
    store = Store(inspect_host(), config.images) if provider == "local" else None
    get_builder = cache(choose_builder)

    async def build(image: RequiredImage) -> tuple[RequiredImage, str | None]:
        spec = image.spec
        builder = get_builder("docker" if provider == "docker" or image.needs_docker else config.images.builder)
        runs_here = not image.needs_docker and spec.platform == to_docker_platform(os.uname().machine)
        try:
            async with build_slots, AsyncExitStack() as stack:
                if store and runs_here:
                    await store.acquire(spec, image.build_seconds, stack)
                if push or not (store and runs_here):
                    await builder.obtain(spec, image.build_seconds)
                if push and spec.published:
                    await builder.push(spec)
        except ProviderError as error:
            return image, str(error)
        return image, None

    builds = [asyncio.create_task(build(image)) for image in images]
    try:
        for finished in asyncio.as_completed(builds):
            yield await finished
    finally:
        for unfinished in builds:
            unfinished.cancel()
        await asyncio.gather(*builds, return_exceptions=True)
        if store:
            await store.close()


async def list_stored_images() -> list[StoredImage]:
    """List sandgym's images in the local provider's store and in each installed builder."""
    images = []
    store = _open_store()
    if store:
        images += [StoredImage("local", key, source) for key, source in store.list_sources().items()]
    for builder in _list_installed_builders():
        with suppress(ProviderError):  # a client with no engine has no images
            images += [
                StoredImage(builder.program, name.rpartition(":")[2], name) for name in await builder.list_task_images()
            ]
    return images


async def prune_images(keep: set[str]) -> AsyncIterator[tuple[StoredImage, bool]]:
    """Remove the stored images whose keys are not in `keep`. Yields each, and whether it could be removed."""
    builders = {builder.program: builder for builder in _list_installed_builders()}
    for image in await list_stored_images():
        if image.key in keep:
            continue
        if image.place == "local":
            store = Store(inspect_host(), ImageConfig())
            is_removed = await store.discard(image.key)
            await store.close()
            yield image, is_removed
            continue
        try:
            await builders[image.place].remove(image.source)
        except ProviderError:
            yield image, False
        else:
            yield image, True


def _open_store() -> Store | None:
    """Open the local provider's image store, or return None if this host cannot run that provider."""
    try:
        return Store(inspect_host(), ImageConfig())
    except ConfigError:
        return None


def _list_installed_builders() -> list[Builder]:
    return [builder() for builder in (BuildahBuilder, DockerBuilder) if shutil.which(builder.program)]
