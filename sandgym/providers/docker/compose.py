"""Tasks with sidecars. Compose reads the task's file and starts the services, on our images and within our limits."""

import asyncio
import copy
import json
import os
import secrets
import tempfile
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from sandgym.errors import ConfigError, ProviderError
from sandgym.providers.base import SandboxSpec
from sandgym.providers.images.builders import Image
from sandgym.providers.owner import OWNER_KEY, own_label
from sandgym.providers.processes import run, to_the_end
from sandgym.providers.shell import supervisor_argv
from sandgym.settings import read_yaml

Project = dict[str, Any]

# Anything else could give a service a way to the host, and is refused.
ALLOWED = """
    build image pull_policy platform command entrypoint environment env_file working_dir user depends_on healthcheck
    networks network_mode links hostname extra_hosts expose ports volumes tmpfs shm_size init tty stdin_open read_only
    restart stop_grace_period stop_signal labels logging container_name cap_drop ulimits deploy cpus mem_limit
    pids_limit
"""
# Dropped: they would open the host's ports, collide between episodes, or outlive the run.
DROPPED = ("build", "pull_policy", "platform", "ports", "container_name", "restart", "deploy")

# However we end, stdin closes, and this takes the project down, also if it was still coming up.
UP_THEN_DOWN = """
    trap '' PIPE
    compose() { docker compose --project-name "$0" --file "$folder/compose.json" "$@"; }
    folder=$1
    (compose up --detach --no-build --pull never >"$folder/log" 2>&1; echo $?) &
    cat >/dev/null
    # An `up` that still waits on a healthcheck ends when that service goes.
    while kill -0 $! 2>/dev/null; do compose down --timeout 0 >/dev/null 2>&1; jobs >/dev/null; done
    compose down --timeout 0 --volumes >/dev/null 2>&1
    rm -r "$folder"
"""


def _environment() -> dict[str, str]:
    """Compose fills in ${VAR} from here, so it gets only what it needs to reach the engine."""
    wanted = ("PATH", "DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY")
    config = os.environ.get("DOCKER_CONFIG") or str(Path.home() / ".docker")
    return {name: os.environ[name] for name in wanted if name in os.environ} | {"DOCKER_CONFIG": config}


async def read_project(spec: SandboxSpec) -> Project:
    assert spec.compose
    folder = spec.compose.parent
    if problems := list(_reads_host_files(read_yaml(spec.compose), folder)):
        raise ConfigError(f"{spec.compose}: not supported: {', '.join(problems)}")
    # Harbor lays the task's file over one that defines `main`.
    base = json.dumps({"services": {"main": {"image": spec.image} if spec.image else {"build": str(folder)}}})
    command = ["docker", "compose", "--project-name", "task", "--project-directory", str(folder)]
    command += ["--file", "-", "--file", str(spec.compose), "config", "--format", "json"]
    try:
        project: Project = json.loads(await run(command, base, env=_environment()))
    except ProviderError as error:
        raise ConfigError(f"{spec.compose}: Docker's compose plug-in could not read it: {error}") from None
    if problems := list(_reaches_out(project, folder)):
        raise ConfigError(f"{spec.compose}: not supported: {', '.join(problems)}")
    return project


def _inside(path: str, folder: Path) -> bool:
    return Path(folder, path).resolve().is_relative_to(folder.resolve())


def _reads_host_files(written: Project, folder: Path) -> Iterator[str]:
    """Compose follows these as it reads the file, and leaves no trace of them in its result."""
    if "include" in written:
        yield "include"
    if not _inside(".env", folder):
        yield ".env, a link out of the task"
    services = written.get("services")
    for name, service in services.items() if isinstance(services, dict) else ():
        service = service if isinstance(service, dict) else {}
        yield from (f"{name}.{key}" for key in ("extends", "label_file") if key in service)
        files = service.get("env_file", [])
        for file in files if isinstance(files, list) else [files]:
            path = str(file.get("path") if isinstance(file, dict) else file)
            if "$" in path or path.startswith("~") or not _inside(path, folder):
                yield f"{name}.env_file outside the task's environment folder"


def _reaches_out(project: Project, folder: Path) -> Iterator[str]:
    for kind in ("networks", "volumes"):
        for name, item in project.get(kind, {}).items():
            if (
                item.get("external")
                or item.get("driver_opts")
                or item.get("driver", "local") not in ("bridge", "local")
            ):
                yield f"{kind}.{name}, which is not the task's own"
    for name, service in project["services"].items():
        yield from (f"{name}.{key}" for key in service if key not in ALLOWED.split() and not key.startswith("x-"))
        if not service.get("network_mode", "none").startswith(("none", "service:")):
            yield f"{name}.network_mode"
        build = service.get("build", {})
        if build.keys() - {"context", "dockerfile"} or Path(build.get("dockerfile", "Dockerfile")) != Path(
            "Dockerfile"
        ):
            yield f"{name}.build with more than a folder that holds a Dockerfile"
        paths = [volume["source"] for volume in service.get("volumes", ()) if volume["type"] == "bind"]
        for path in (*paths, build.get("context", ".")):
            if not _inside(path, folder):
                yield f"{name}: {path}, which is outside the task's environment folder"


def image_specs(project: Project, spec: SandboxSpec) -> dict[str, SandboxSpec]:
    """What each service's image is made of."""
    specs = {}
    for name, service in project["services"].items():
        context = Path(service["build"]["context"]) if "build" in service else None
        if (
            context
            and ((context / "Dockerfile").exists() or "image" not in service)
            and not (name == "main" and spec.image)
        ):
            specs[name] = replace(spec, image=None, build=context)
        else:
            specs[name] = replace(spec, image=service["image"], build=None)
    return specs


def confine(project: Project, spec: SandboxSpec, images: dict[str, Image], cores: float) -> tuple[Project, str]:
    """The project as it is started, and the agent's working directory."""
    project = {key: copy.deepcopy(project[key]) for key in ("services", "networks", "volumes") if key in project}
    labels = {OWNER_KEY: own_label()}
    for kind in ("networks", "volumes"):
        for item in project.get(kind, {}).values():
            item.pop("name", None)
            item["labels"] = labels
    for network in project.get("networks", {}).values():
        if spec.network != "public":
            # An internal network still reaches the host, unless its bridge has no address.
            network |= {"internal": True, "driver_opts": {"com.docker.network.bridge.inhibit_ipv4": "true"}}
    for name, service in project["services"].items():
        for key in DROPPED:
            service.pop(key, None)
        for volume in service.get("volumes", ()):
            volume["read_only"] = volume.get("read_only", False) or volume["type"] == "bind"
        if spec.network != "public":  # raw packets would need no address
            service["cap_drop"] = sorted({*service.get("cap_drop", ()), "NET_RAW"})
        service |= {"image": images[name].name, "labels": labels, "logging": {"driver": "none"}}
        service |= {"mem_limit": service.get("mem_limit", f"{spec.memory_mb}m"), "pids_limit": spec.processes}

    main, image = project["services"]["main"], images["main"]
    workdir = spec.workdir or main.get("working_dir") or image.workdir
    entrypoint = image.entrypoint if main.get("entrypoint") is None else [_unquoted(w) for w in main["entrypoint"]]
    argv = supervisor_argv(workdir, main.get("user", image.user), entrypoint, keep=spec.keep_processes)
    main |= {"entrypoint": [*map(_quoted, argv)], "command": [], "user": "0:0", "healthcheck": {"disable": True}}
    main |= {"stdin_open": True, "tty": False, "init": False, "cpus": min(spec.cpus or 0, cores)}
    main |= {"mem_limit": f"{spec.memory_mb}m", "memswap_limit": f"{spec.memory_mb}m"}
    main["environment"] = main.get("environment", {}) | {name: _quoted(value) for name, value in spec.env.items()}
    return project, workdir


def _quoted(text: str) -> str:
    return text.replace("$", "$$")


def _unquoted(text: str) -> str:
    return text.replace("$$", "$")


@asynccontextmanager
async def project_up(project: Project) -> AsyncIterator[str]:
    """Start the services, and give the project's name."""
    name = f"sandgym-{secrets.token_hex(8)}"
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-"))
    (folder / "compose.json").write_text(json.dumps(project))
    starting = asyncio.ensure_future(
        asyncio.create_subprocess_exec(
            *("sh", "-c", UP_THEN_DOWN, name, folder),
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            env=_environment(),
            start_new_session=True,
        )
    )

    async def down() -> None:
        await (await starting).communicate(b"\n")

    try:
        process = await asyncio.shield(starting)
        assert process.stdout
        if await process.stdout.readline() != b"0\n":
            complaint = (folder / "log").read_text(errors="replace").strip().rpartition("\n")[2]
            raise ProviderError(f"the task's services did not start: {complaint}")
        yield name
    finally:
        await to_the_end(down())
