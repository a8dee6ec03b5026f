"""The `sandgym doctor` command."""

import shutil
import sys
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple


class Finding(NamedTuple):
    """One line of the report."""

    level: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


def doctor() -> int:
    """Say what this host can do, and how to fix the rest. Exits with 1 if it can run no sandbox of its own."""
    can_run_sandboxes = False
    for check in (_check_local, _check_docker, _check_boat, _check_compute):
        for finding in check():
            print(f"{finding.level:<5} {finding.subject:<7} {finding.text}", flush=True)
            if finding.level == "ok" and finding.subject in ("local", "docker"):
                can_run_sandboxes = True
    return 0 if can_run_sandboxes else 1


def _probe_provider(name: str, **spec_fields: Any) -> tuple[str | None, list[str]]:
    """Return why the provider `name` would refuse such a sandbox, or None if it would not, and its warnings."""
    import asyncio

    from sandgym.errors import ConfigError
    from sandgym.plugins import Choice
    from sandgym.providers.base import SandboxSpec
    from sandgym.providers.images.config import ImageConfig
    from sandgym.providers.router import build_provider

    async def check() -> list[str]:
        provider = build_provider(Choice(name=name), ImageConfig())
        try:
            return await provider.check(SandboxSpec(**spec_fields))
        finally:
            await provider.close()

    try:
        return None, asyncio.run(check())
    except ConfigError as error:
        return str(error), []


def _check_local() -> Iterator[Finding]:
    from sandgym.providers.local.advice import advise_on_namespaces, describe_host
    from sandgym.providers.local.chroot.provider import WEAKER_GUARANTEES
    from sandgym.providers.local.host import inspect_host

    if sys.platform == "linux":
        yield Finding("ok", "host", describe_host())
    problem, warnings = _probe_provider("local", cpus=1)
    if problem:
        yield Finding("FAIL", "local", problem)
        return
    if namespace_problem := inspect_host().namespace_problem:
        yield Finding("ok", "local", f"a local sandbox started, in a chroot, since {namespace_problem}")
        yield from (Finding("note", "local" if text == WEAKER_GUARANTEES else "limits", text) for text in warnings)
        yield Finding("note", "local", f"for tasks that need more, {advise_on_namespaces()}")
        return
    yield Finding("ok", "local", "a local sandbox started, in namespaces")
    yield from _check_limits(warnings)
    problem, image_warnings = _probe_provider("local", image="any")
    if problem:
        yield Finding("note", "images", problem)
    else:
        yield from _check_builder("auto")
    yield from (Finding("note", "images", warning) for warning in image_warnings if warning not in warnings)
    problem, _ = _probe_provider("local", network="public")
    yield Finding("note" if problem else "ok", "network", problem or "local can give a task a public network")


def _check_limits(warnings: list[str]) -> Iterator[Finding]:
    from sandgym.providers.local.advice import find_container_kind

    if not warnings:
        yield Finding("ok", "limits", "memory, processes, CPU and disk are enforced")
        return
    yield Finding("note", "limits", "; ".join(warnings))
    if not find_container_kind():
        yield Finding("note", "limits", "for cgroups, run as root or under: systemd-run --user --scope sandgym ...")


def _check_docker() -> Iterator[Finding]:
    if not shutil.which("docker"):
        install = "Debian and Ubuntu: sudo apt-get install docker.io docker-buildx"
        yield Finding("note", "docker", f"not installed ({install}); local sandboxes do not need it")
        return
    problem, warnings = _probe_provider("docker")
    yield Finding("note" if problem else "ok", "docker", problem or "an engine answers")
    if not problem:
        yield Finding("note", "docker", "; ".join(warnings))
        yield from _check_builder("docker")


def _check_builder(name: str) -> Iterator[Finding]:
    """Try a real build, and say how its steps are isolated and whether it lacks any Dockerfile syntax."""
    import asyncio
    import os

    from sandgym.errors import ProviderError
    from sandgym.providers.images.builders import choose_builder
    from sandgym.providers.images.spec import to_docker_platform
    from sandgym.providers.images.trial_build import try_build

    builder = choose_builder(name)
    try:
        asyncio.run(try_build(builder, to_docker_platform(os.uname().machine)))
    except ProviderError as error:
        yield Finding("note", "images", f"{builder.program} cannot build: {str(error).partition(': ')[2] or error}")
        return
    yield Finding("ok", "images", f"{builder.program} built one, with {builder.isolation or 'container'} isolation")
    try:
        asyncio.run(builder.require_syntax({"heredocs"}))
    except ProviderError as error:
        yield Finding("note", "images", f"a task cannot be built if {error}")


def _check_boat() -> Iterator[Finding]:
    problem, _ = _probe_provider("boat")
    yield Finding("note" if problem else "ok", "boat", problem or "the key is accepted")


def _check_compute() -> Iterator[Finding]:
    import torch

    from sandgym.policy.models import pick_device
    from sandgym.policy.precision import name_dtype, pick_dtype

    device = pick_device("auto")
    dtype = name_dtype(pick_dtype("auto", device))
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        yield Finding("ok", "gpu", f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GB, computing in {dtype}")
        return
    yield Finding("ok", "cpu", f"torch {torch.__version__} on {torch.get_num_threads()} threads, computing in {dtype}")
    fix = "check the driver with nvidia-smi" if torch.version.cuda else "install a CUDA build of torch"
    yield Finding("note", "gpu", f"none; the demo needs none, and to use one, {fix}")
