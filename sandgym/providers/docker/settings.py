"""Turns a SandboxSpec into a container's settings, in the same way for a Docker host and for a Boat VM."""

from collections.abc import Mapping
from typing import Any

from sandgym.providers.base import DEFAULT_WORKDIR, Capabilities, SandboxSpec
from sandgym.providers.images.builders import Image
from sandgym.providers.shell.client import supervisor_argv
from sandgym.utils.owner import OWNER_KEY, owner_label

CAPABILITIES = Capabilities(
    networks=frozenset({"no-network", "public"}),
    switches_network=True,
    images=True,
    several_users=True,
    memory=True,
    processes=True,
    cpus=True,
    streams=True,
)


def resolve_workdir(spec: SandboxSpec, image: Image) -> str:
    """Return the task's working directory, else that of the task's own image, else the default."""
    return spec.workdir or (image.workdir if spec.has_image else DEFAULT_WORKDIR)


def choose_cpus(spec: SandboxSpec, engine_info: Mapping[str, Any]) -> float:
    """Return a container's CPU limit, or 0 for none. Docker refuses one that it cannot enforce, or past its cores."""
    return float(min(spec.cpus or 0, engine_info["NCPU"])) if engine_info.get("CpuCfsQuota") else 0


def make_container_settings(
    spec: SandboxSpec, image: Image, network: str, engine_info: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the body of Docker's create request. `engine_info` is what the engine says of itself."""
    return {
        "Image": image.name,
        "Entrypoint": supervisor_argv(
            resolve_workdir(spec, image), image.user, image.entrypoint, keep=spec.keep_processes
        ),
        "Cmd": [],
        "User": "0:0",
        "Hostname": "sandbox",
        "Env": [f"{name}={value}" for name, value in spec.env.items()],
        "Labels": {OWNER_KEY: owner_label()},
        "Healthcheck": {"Test": ["NONE"]},
        # The container's stdin closes with our connection, and the supervisor then exits.
        "OpenStdin": True,
        "StdinOnce": True,
        # It still has loopback, and starts in half the time. The supervisor writes the /etc/hosts that it then lacks.
        "NetworkDisabled": network == "none" and "allowlist" not in spec.networks,
        "HostConfig": {
            "NetworkMode": network,
            "Memory": spec.memory_mb * 2**20,
            "MemorySwap": spec.memory_mb * 2**20,
            "PidsLimit": spec.processes,
            "NanoCpus": int(choose_cpus(spec, engine_info) * 1e9),
            "Mounts": [
                {"Type": "bind", "Source": str(folder.resolve()), "Target": target, "ReadOnly": True}
                for target, folder in spec.mounts.items()
            ],
            "Init": False,
            "CapAdd": ["LEASE"],  # see drop_lease_capability in supervisor.sh
            "LogConfig": {"Type": "none"},
        },
    }
