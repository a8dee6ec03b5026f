"""sandgym doctor"""

import shutil
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


def doctor() -> int:
    """Say what this host can do, and how to mend the rest. Exits with 1 if it can run no sandbox of its own."""
    working = False
    for check in (_local, _docker, _boat, _compute):
        for finding in check():
            print(f"{finding.level:<5} {finding.subject:<7} {finding.text}", flush=True)
            working |= finding.level == "ok" and finding.subject in ("local", "docker")
    return int(not working)


def _try(name: str, **needs: Any) -> tuple[str | None, list[str]]:
    """Why that provider would refuse a task with those needs, if it would, and its warnings."""
    import asyncio

    from sandgym.errors import ConfigError
    from sandgym.plugins import Choice
    from sandgym.providers.base import SandboxSpec
    from sandgym.providers.images.config import ImageConfig
    from sandgym.providers.router import build_provider

    async def check() -> list[str]:
        provider = build_provider(Choice(name=name), ImageConfig())
        try:
            return await provider.check(SandboxSpec(**needs))
        finally:
            await provider.close()

    try:
        return None, asyncio.run(check())
    except ConfigError as error:
        return str(error), []


def _local() -> Iterator[Finding]:
    problem, warnings = _try("local", cpus=1)
    if problem:
        yield Finding("FAIL", "local", problem)
        return
    yield Finding("ok", "local", "a local sandbox started")
    if warnings:
        yield Finding("note", "limits", "; ".join(warnings))
        yield Finding("note", "limits", "for cgroups, run as root or under: systemd-run --user --scope sandgym ...")
    else:
        yield Finding("ok", "limits", "memory, processes, CPU and disk are enforced")
    problem, more = _try("local", image="any")
    yield Finding("note" if problem else "ok", "images", problem or "local can build and run them")
    yield from (Finding("note", "images", warning) for warning in more if warning not in warnings)
    problem, _ = _try("local", network="public")
    yield Finding("note" if problem else "ok", "network", problem or "local can give a task a public network")


def _docker() -> Iterator[Finding]:
    if not shutil.which("docker"):
        install = "Debian and Ubuntu: sudo apt-get install docker.io"
        yield Finding("note", "docker", f"not installed ({install}); local sandboxes do not need it")
        return
    problem, _ = _try("docker")
    yield Finding("note" if problem else "ok", "docker", problem or "an engine answers")


def _boat() -> Iterator[Finding]:
    problem, _ = _try("boat")
    yield Finding("note" if problem else "ok", "boat", problem or "the key is accepted")


def _compute() -> Iterator[Finding]:
    import torch

    from sandgym.policy.models import pick_device, pick_dtype

    device = pick_device("auto")
    dtype = str(pick_dtype("auto", device)).removeprefix("torch.")
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        yield Finding("ok", "gpu", f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GB, computing in {dtype}")
        return
    yield Finding("ok", "cpu", f"torch {torch.__version__} on {torch.get_num_threads()} threads, computing in {dtype}")
    cure = "check the driver with nvidia-smi" if torch.version.cuda else "install a CUDA build of torch"
    yield Finding("note", "gpu", f"none; the demo needs none, and to use one, {cure}")
