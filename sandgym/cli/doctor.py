"""sandgym doctor"""

import shutil
import subprocess
from collections.abc import Iterator
from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


def doctor() -> int:
    """Say what this host can do, and how to mend the rest. Exits with 1 if it cannot run sandboxes."""
    failed = False
    for check in (_sandboxes, _docker, _compute):
        for finding in check():
            print(f"{finding.level:<5} {finding.subject:<10} {finding.text}", flush=True)
            failed |= finding.level == "FAIL"
    return int(failed)


def _sandboxes() -> Iterator[Finding]:
    import asyncio

    from sandgym.errors import ConfigError
    from sandgym.providers.base import SandboxSpec
    from sandgym.providers.local.host import inspect_host
    from sandgym.providers.local.provider import LocalProvider

    try:
        warnings = asyncio.run(LocalProvider().check(SandboxSpec(cpus=1)))
    except ConfigError as error:
        yield Finding("FAIL", "sandboxes", str(error))
        return
    yield Finding("ok", "sandboxes", f"a local sandbox started, on {inspect_host().version}")
    for warning in warnings:
        yield Finding("note", "limits", warning)
    if not warnings:
        yield Finding("ok", "limits", "memory, processes, CPU and disk are enforced")
    elif not inspect_host().cgroups:
        yield Finding("note", "limits", "for cgroups, run as root or under: systemd-run --user --scope sandgym ...")


def _docker() -> Iterator[Finding]:
    spare = "local sandboxes do not need it"
    if not shutil.which("docker"):
        yield Finding("note", "docker", f"not installed (Debian and Ubuntu: sudo apt-get install docker.io); {spare}")
        return
    try:
        command = ["docker", "version", "--format", "{{.Server.Version}}"]
        version = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    except subprocess.SubprocessError:
        yield Finding(
            "note", "docker", f"no engine answers: start it, join the docker group or set DOCKER_HOST; {spare}"
        )
    else:
        yield Finding("ok", "docker", f"engine {version}")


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
