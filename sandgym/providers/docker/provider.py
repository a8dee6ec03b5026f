"""The `docker` provider: one container for each sandbox, with one attached shell."""

import asyncio
import json
import secrets
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sandgym.errors import ConfigError, ProviderError
from sandgym.providers.base import Capabilities, Provider, Sandbox, SandboxSpec
from sandgym.providers.docker import compose, services
from sandgym.providers.docker.bridge import Bridge
from sandgym.providers.docker.container import run_container
from sandgym.providers.docker.engine import SdkDockerEngine
from sandgym.providers.docker.settings import CAPABILITIES, make_container_settings, resolve_workdir
from sandgym.providers.docker.sidecar import SIDECAR_SPEC, run_egress_sidecar
from sandgym.providers.docker.streams import open_container_stream
from sandgym.providers.egress.proxy import add_proxy_variables
from sandgym.providers.images.builders import DockerBuilder, Image
from sandgym.providers.images.catalog import ImageCatalog, ImageSpecCache
from sandgym.providers.images.config import ImageConfig
from sandgym.providers.images.spec import to_docker_platform
from sandgym.providers.shell.client import StreamShell
from sandgym.providers.shell.sandbox import make_in_place_sandbox
from sandgym.providers.shell.snapshots import SavedFiles
from sandgym.utils import processes
from sandgym.utils.aio import Once, run_shielded
from sandgym.utils.owner import OWNER_KEY, is_dead, owner_label


class DockerProvider(Provider):
    """Runs sandboxes as containers, or as compose projects, on a Docker engine."""

    def __init__(self, images: ImageConfig | None = None) -> None:
        self._config = images or ImageConfig()
        self._catalog = ImageCatalog(DockerBuilder(self._run_docker).obtain, self._config.jobs)
        self._projects = Once[compose.Project]()
        self._connected = Once[tuple[SdkDockerEngine, ImageSpecCache]]()
        self._bridge = Bridge(processes.run, f"sandgym-{secrets.token_hex(8)}", [f"{OWNER_KEY}={owner_label()}"])
        self._cleanup = AsyncExitStack()
        self._is_engine_local = True  # until it is connected to

    def capabilities(self, spec: SandboxSpec) -> Capabilities:
        common = replace(CAPABILITIES, compose=True, mounts=self._is_engine_local)
        if spec.compose:
            return replace(common, switches_network=False)
        return replace(common, networks=common.networks | {"allowlist"}, snapshots=True)

    async def check(self, spec: SandboxSpec) -> list[str]:
        warnings = await super().check(spec)
        if not shutil.which("docker"):
            raise ConfigError("the docker provider builds and pulls with the docker command, which is not on PATH")
        engine, _ = await self._connect()
        if spec.mounts and not self._is_engine_local:
            raise ConfigError(f"the Docker engine at {engine.address} cannot mount this machine's folders")
        info_keys = {"memory_mb": "MemoryLimit", "the process limit": "PidsLimit", "cpus": "CpuCfsQuota"}
        for limit, key in info_keys.items():
            if not engine.info.get(key):
                warnings.append(f"this Docker engine cannot enforce {limit}")
        leaves_public_network = "public" in spec.networks and len(spec.networks) > 1
        if leaves_public_network and _parse_major_version(engine.info) < 26:
            warnings.append("before Docker 26, a sandbox that has left a public network may still look up names")
        if spec.compose:
            await self._read_project(spec)
        return warnings

    async def fetch_image(self, spec: SandboxSpec) -> None:
        await self._obtain_images(spec)
        if "allowlist" in spec.networks:
            await self._obtain_images(SIDECAR_SPEC)

    @asynccontextmanager
    async def open(self, spec: SandboxSpec) -> AsyncIterator[Sandbox]:
        engine, _ = await self._connect()
        async with AsyncExitStack() as stack:
            images = await self._obtain_images(spec)
            if spec.compose:
                project = await self._read_project(spec)
                yield await stack.enter_async_context(services.run_services(engine, project, spec, images))
            else:
                yield await stack.enter_async_context(self._open_container(spec, images["main"]))

    @asynccontextmanager
    async def _open_container(self, spec: SandboxSpec, image: Image) -> AsyncIterator[Sandbox]:
        """Open a sandbox that is a single container of `image`, which may be a snapshot."""
        engine, _ = await self._connect()
        name = f"sandgym-{secrets.token_hex(8)}"

        async def remove_snapshot(image_id: str) -> None:
            with suppress(ProviderError):  # it has our label, so a sweep will remove it
                await engine.call(engine.api.remove_image, image_id, force=True, noprune=True)

        async def save_files() -> SavedFiles | None:
            volumes = (await engine.call(engine.api.inspect_container, name))["Mounts"]
            if any(volume["Destination"] not in spec.mounts for volume in volumes):  # a commit leaves them out
                return None
            try:
                image_id = (await run_shielded(engine.call(engine.api.commit, name, pause=False)))["Id"]
            except ProviderError:  # such as too much to store in time, which must not earn the agent a retry
                return None
            open_copy = partial(self._open_container, spec, replace(image, name=image_id))
            return SavedFiles(open_copy, partial(remove_snapshot, image_id))

        async with AsyncExitStack() as stack:
            network = await stack.enter_async_context(self._bridge.lend_network(spec))
            settings = make_container_settings(add_proxy_variables(spec), image, network, engine.info)
            connection = await stack.enter_async_context(run_container(engine, name, settings))
            make_shell = partial(StreamShell, connection, resolve_workdir(spec, image))
            switch_network = await self._bridge.prepare_switch(name, network, spec)
            open_stream = partial(open_container_stream, engine, name, make_shell(), image.user)
            sandbox = make_in_place_sandbox(make_shell, switch_network, save_files, open_stream)
            if "allowlist" in spec.networks:
                sidecar_image = (await self._obtain_images(SIDECAR_SPEC))["main"]
                await stack.enter_async_context(run_egress_sidecar(engine, sidecar_image, name, sandbox, spec))
            yield sandbox

    async def _obtain_images(self, spec: SandboxSpec) -> dict[str, Image]:
        """Build or pull the task's images, and return them by service. The agent's service is `main`."""
        _, image_specs = await self._connect()
        service_specs = (
            compose.make_service_specs(await self._read_project(spec), spec) if spec.compose else {"main": spec}
        )
        images = {}
        for service, service_spec in service_specs.items():
            images[service] = await self._catalog.obtain(await image_specs.resolve(service_spec), spec.build_seconds)
        return images

    async def sweep(self) -> list[str]:
        engine, _ = await self._connect()
        api = engine.api
        owned = {"label": OWNER_KEY}
        removed = []
        containers, snapshots, networks, volumes = await asyncio.gather(
            engine.call(api.containers, all=True, filters=owned),
            engine.call(api.images, all=True, filters=owned),
            engine.call(api.networks, filters=owned),
            engine.call(api.volumes, owned),
        )
        kinds: list[tuple[str, Any, str, Any]] = [
            ("container", containers, "Id", engine.remove),
            ("snapshot", snapshots, "Id", partial(engine.call, api.remove_image)),
            ("network", networks, "Name", partial(engine.call, api.remove_network)),
            ("volume", volumes["Volumes"], "Name", partial(engine.call, api.remove_volume)),
        ]
        for kind, items, key, remove in kinds:
            for item in items or ():
                if is_dead(item["Labels"][OWNER_KEY]):
                    with suppress(ProviderError):  # another sweep is removing it too
                        await remove(item[key])
                        removed.append(f"{kind} {item[key]}")
        return removed

    async def close(self) -> None:
        for resource in (self._bridge, self._catalog, self._projects, self._connected):
            await resource.close()
        await self._cleanup.aclose()

    async def _connect(self) -> tuple[SdkDockerEngine, ImageSpecCache]:
        """Connect to the engine, once. Return it, and the image specs for its platform."""

        async def connect() -> tuple[SdkDockerEngine, ImageSpecCache]:
            engine = await asyncio.to_thread(SdkDockerEngine)
            self._cleanup.callback(engine.close)
            self._is_engine_local = engine.address.startswith("unix:")
            self._cleanup.push_async_callback(engine.remove_leftovers)
            return engine, ImageSpecCache(self._config, to_docker_platform(engine.info["Architecture"]))

        return await self._connected.get(None, connect)

    async def _run_docker(self, argv: Sequence[str], stdin: str, cwd: Path | None) -> str:
        """Run the docker command. An image's inspection goes through the SDK, which is ten times as fast."""
        match argv:
            case ["docker", "image", "inspect", "--", name]:
                engine, _ = await self._connect()
                return json.dumps([await engine.call(engine.api.inspect_image, name)])
        return await processes.run(argv, stdin, cwd)

    async def _read_project(self, spec: SandboxSpec) -> compose.Project:
        return await self._projects.get((spec.compose, spec.image), lambda: compose.read_project(spec))


def _parse_major_version(engine_info: dict[str, Any]) -> int:
    major = str(engine_info.get("ServerVersion")).partition(".")[0]
    return int(major) if major.isdecimal() else 0
