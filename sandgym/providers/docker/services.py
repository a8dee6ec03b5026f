"""Runs a compose task's services, on the images that sandgym built and within the task's limits."""

import asyncio
import copy
import json
import secrets
import shlex
import tempfile
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from sandgym.errors import ProviderError, SandboxError
from sandgym.providers.base import Sandbox, SandboxSpec
from sandgym.providers.docker.compose import Project, compose_environment
from sandgym.providers.docker.container import attach
from sandgym.providers.docker.engine import SdkDockerEngine
from sandgym.providers.docker.settings import choose_cpus
from sandgym.providers.docker.streams import open_container_stream
from sandgym.providers.images.builders import Image
from sandgym.providers.shell.client import StreamShell, supervisor_argv
from sandgym.providers.shell.sandbox import make_in_place_sandbox
from sandgym.utils.aio import run_shielded
from sandgym.utils.owner import OWNER_KEY, owner_label

# These would open the host's ports, collide between episodes, or outlive the run.
DROPPED_SERVICE_KEYS = ("build", "pull_policy", "platform", "ports", "container_name", "restart", "deploy")

# However we exit, stdin closes, and this takes the project down, even if it was still coming up.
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


@asynccontextmanager
async def run_services(
    engine: SdkDockerEngine, project: Project, spec: SandboxSpec, images: dict[str, Image]
) -> AsyncIterator[Sandbox]:
    """Start the services, wait until all are healthy, and yield the sandbox that is `main`."""
    confined, workdir = _confine_project(project, spec, images, choose_cpus(spec, engine.info))
    async with AsyncExitStack() as stack:
        try:
            async with asyncio.timeout(spec.build_seconds):
                name = await stack.enter_async_context(_start_project(confined))
                connection = await stack.enter_async_context(attach(engine, f"{name}-main-1", start=False))
                await _wait_for_sidecars(engine, name, project)
                await _wait_for_main(StreamShell(connection, workdir), project["services"]["main"])
        except (TimeoutError, SandboxError) as error:  # no agent has acted yet
            raise ProviderError(f"the task's services did not get ready: {str(error) or 'timed out'}") from None
        make_shell = partial(StreamShell, connection, workdir)
        user = project["services"]["main"].get("user", images["main"].user)
        open_stream = partial(open_container_stream, engine, f"{name}-main-1", make_shell(), user)
        yield make_in_place_sandbox(make_shell, open_stream=open_stream)


async def _wait_for_sidecars(engine: SdkDockerEngine, name: str, project: Project) -> None:
    """Wait for each service's healthcheck. Compose's own --wait fails on a service that finishes its job."""
    for service in project["services"]:
        while True:
            state = await engine.state(f"{name}-{service}-1")
            health = state.get("Health", {}).get("Status")
            if health != "starting":
                break
            await asyncio.sleep(0.1)
        if state["ExitCode"] or health == "unhealthy":
            raise ProviderError(f"the task's service '{service}' failed or is unhealthy")


async def _wait_for_main(shell: StreamShell, main: dict[str, Any]) -> None:
    """Run `main`'s healthcheck until it passes. Left to Docker, it would keep running beside the grader."""
    kind, *words = map(_unescape_dollars, main.get("healthcheck", {}).get("test") or ["NONE"])
    if kind != "NONE" and not main["healthcheck"].get("disable"):
        check = shlex.join(["sh", "-c", *words] if kind == "CMD-SHELL" else words)
        await shell.exec(f"until {check}; do sleep 0.2; done &>/dev/null")


def _confine_project(project: Project, spec: SandboxSpec, images: dict[str, Image], cpus: float) -> tuple[Project, str]:
    """Return a copy of `project` with our images, labels and limits applied, and the agent's working directory."""
    project = {key: copy.deepcopy(project[key]) for key in ("services", "networks", "volumes") if key in project}
    labels = {OWNER_KEY: owner_label()}
    for kind in ("networks", "volumes"):
        for item in project.get(kind, {}).values():
            item.pop("name", None)
            item["labels"] = labels
    for network in project.get("networks", {}).values():
        if spec.network != "public":
            # An internal network still reaches the host, unless its bridge has no address.
            network |= {"internal": True, "driver_opts": {"com.docker.network.bridge.inhibit_ipv4": "true"}}
    for name, service in project["services"].items():
        for key in DROPPED_SERVICE_KEYS:
            service.pop(key, None)
        for volume in service.get("volumes", ()):
            volume["read_only"] = volume.get("read_only", False) or volume["type"] == "bind"
        if spec.network != "public":  # raw packets would need no address
            service["cap_drop"] = sorted({*service.get("cap_drop", ()), "NET_RAW"})
        service |= {"image": images[name].name, "labels": labels, "logging": {"driver": "none"}}
        service |= {"mem_limit": service.get("mem_limit", f"{spec.memory_mb}m"), "pids_limit": spec.processes}
    workdir = _install_supervisor(project["services"]["main"], spec, images["main"], cpus)
    return project, workdir


def _install_supervisor(main: dict[str, Any], spec: SandboxSpec, image: Image, cpus: float) -> str:
    """Change the service `main` in place to run the supervisor as process 1, and return its working directory."""
    workdir = spec.workdir or main.get("working_dir") or image.workdir
    entrypoint = image.entrypoint
    if main.get("entrypoint") is not None:
        entrypoint = [_unescape_dollars(word) for word in main["entrypoint"]]
    command = [_unescape_dollars(word) for word in main.get("command") or ()]
    if command:
        entrypoint = ["sh", "-c", f'{shlex.join([*entrypoint, *command])} & exec "$@"', "sh"]
    argv = supervisor_argv(workdir, main.get("user", image.user), entrypoint, keep=spec.keep_processes)
    main |= {
        "entrypoint": [*map(_escape_dollars, argv)],
        "command": [],
        "user": "0:0",
        "healthcheck": {"disable": True},
    }
    main |= {"stdin_open": True, "tty": False, "init": False, "cpus": cpus}
    main |= {"cap_add": ["LEASE"], "mem_limit": f"{spec.memory_mb}m", "memswap_limit": f"{spec.memory_mb}m"}
    for target, folder in spec.mounts.items():
        mount = {"type": "bind", "source": _escape_dollars(str(folder.resolve())), "target": target, "read_only": True}
        main.setdefault("volumes", []).append(mount)
    task_env = {name: _escape_dollars(value) for name, value in spec.env.items()}
    main["environment"] = main.get("environment", {}) | task_env
    return workdir


def _escape_dollars(text: str) -> str:
    return text.replace("$", "$$")


def _unescape_dollars(text: str) -> str:
    return text.replace("$$", "$")


@asynccontextmanager
async def _start_project(project: Project) -> AsyncIterator[str]:
    """Run the services for the block, and yield the project's name."""
    name = f"sandgym-{secrets.token_hex(8)}"
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-"))
    (folder / "compose.json").write_text(json.dumps(project))
    starting = asyncio.ensure_future(
        asyncio.create_subprocess_exec(
            *("sh", "-c", UP_THEN_DOWN, name, folder),
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            env=compose_environment(),
            start_new_session=True,
        )
    )

    async def down() -> None:
        await (await starting).communicate(b"\n")

    try:
        process = await asyncio.shield(starting)
        assert process.stdout
        if await process.stdout.readline() != b"0\n":
            error_output = (folder / "log").read_text(errors="replace").strip().rpartition("\n")[2]
            raise ProviderError(f"the task's services did not start: {error_output}")
        yield name
    finally:
        await run_shielded(down())
