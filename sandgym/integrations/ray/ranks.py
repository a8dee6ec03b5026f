"""The learner's ranks as Ray actors."""

import sys
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import torch
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from sandgym.errors import ConfigError
from sandgym.integrations.ray.worker_actor import use_coordinator_paths
from sandgym.loops.config import Config
from sandgym.policy.config import VllmConfig
from sandgym.policy.engines.vllm.launch import find_free_port
from sandgym.trainer.sharding.processes import RankGroup
from sandgym.trainer.sharding.rank import Rank


class RankActor(Rank):
    """A rank in a Ray actor's process."""

    def __init__(self, directory: Path, import_paths: list[str]) -> None:
        super().__init__()
        use_coordinator_paths(directory, import_paths)

    def find_rendezvous(self) -> str:
        address = ray.util.get_node_ip_address()
        return f"tcp://{address}:{find_free_port(address)}"


@dataclass(frozen=True)
class RayRankProcess:
    """Implements `RankProcess`."""

    actor: Any
    device: torch.device

    def submit(self, payload: bytes) -> Future[bytes]:
        future: Future[bytes] = self.actor.call.remote(payload).future()
        return future

    def kill(self) -> None:
        ray.kill(self.actor)


@contextmanager
def start_ray_ranks(config: Config, device: torch.device) -> Iterator[RankGroup]:
    """Run the ranks for the length of the block, on as few nodes as will hold them."""
    _check_gpus(config, device)
    gpus = int(device.type == "cuda")
    bundle = {"CPU": 1.0, **config.ray.rank_resources, **({"GPU": 1.0} if gpus else {})}
    with ExitStack() as stack:
        group = placement_group([bundle] * config.learner.ranks, strategy="PACK")
        stack.callback(remove_placement_group, group)
        if not group.wait(config.ray.timeout):
            raise ConfigError(f"learner.ranks: the cluster has no room for {config.learner.ranks} times {bundle}")
        processes = []
        for index in range(config.learner.ranks):
            placement = PlacementGroupSchedulingStrategy(group, index)
            actor_class = ray.remote(RankActor).options(num_cpus=1, num_gpus=gpus, scheduling_strategy=placement)
            # Ray shows each actor only its own GPU.
            own_device = torch.device("cuda:0" if gpus else "cpu")
            processes.append(RayRankProcess(actor_class.remote(Path.cwd(), sys.path), own_device))
            stack.callback(processes[-1].kill)
        yield RankGroup(processes, ray.get(processes[0].actor.find_rendezvous.remote()))


def _check_gpus(config: Config, device: torch.device) -> None:
    """Raise ConfigError if the ranks would leave the cluster's GPUs idle unasked, or could be given vLLM's."""
    if device.type == "cpu" and config.device == "auto" and ray.cluster_resources().get("GPU"):
        raise ConfigError("device: ranks use this node's kind of device; run this on a GPU node, or set device=cpu")
    node_id = ray.get_runtime_context().get_node_id()
    offered = sum(node["Resources"].get("GPU", 0) for node in ray.nodes() if node["NodeID"] == node_id)
    taken = len(config.engine.gpus) if isinstance(config.engine, VllmConfig) else 0
    if taken and offered + taken > torch.cuda.device_count():
        raise ConfigError("engine.gpus: Ray could give them to ranks; start it on this node with only the other GPUs")
