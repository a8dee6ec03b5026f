"""Starting vLLM servers on loopback, which exit when this process does."""

import asyncio
import json
import os
import shutil
import socket
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from sandgym.errors import ConfigError, EngineError, RunError
from sandgym.policy.config import VllmConfig, find_installed_vllm
from sandgym.policy.engines.http import ServerClient
from sandgym.policy.precision import name_dtype
from sandgym.utils.processes import PARENT_DEATH_WRAPPER, error_tail, path_with, spawn
from sandgym.utils.settings import cache_home

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values that --max-lora-rank accepts
CPU_CACHE_BYTES = 2**30
DEDICATED_GPU_FRACTION = 0.9  # of a GPU's memory, for a replica that is alone there
SERVER_OVERHEAD_BYTES = 2 * 2**30  # a server's activations and CUDA graphs


@dataclass(frozen=True, kw_only=True)
class ServerRequirements:
    """What a run needs of its servers. `device` is the learner's, and `sync` is None if the run does not train."""

    model: str
    dtype: torch.dtype
    device: torch.device
    context: int
    sync: str | None = None
    lora_rank: int = 0
    float32_head: bool = False
    sleeps: bool = False
    """Whether the servers give up their GPU memory while the learner works."""
    server_bytes: int = 0
    """The model's weights, and the KV cache of one context."""
    learner_bytes: int = 0
    """What the learner holds on its GPU while the servers are awake."""

    @property
    def server_dtype(self) -> torch.dtype:
        """The dtype that the servers compute in, which can differ since vLLM has no float32 adapters."""
        return torch.bfloat16 if self.sync == "lora" and self.dtype == torch.float32 else self.dtype


@dataclass(frozen=True)
class ServerCommand:
    """The command line of one server, without its port, and the variables to add to its environment."""

    argv: list[str]
    env: dict[str, str]

    def extend(self, argv: Sequence[str], env: dict[str, str]) -> "ServerCommand":
        """Return a copy with more arguments and variables."""
        return ServerCommand([*self.argv, *argv], self.env | env)


def plan_servers(config: VllmConfig, requirements: ServerRequirements) -> list[ServerCommand]:
    """Return the command for each replica. Raises ConfigError if they cannot be placed on this machine."""
    base = _build_base_command(config, requirements)
    if config.gpus or requirements.device.type == "cuda":
        commands = _place_on_gpus(base, config, requirements)
    else:
        commands = _place_on_cpu(base, config, requirements)
    user_args = [str(arg) for arg in config.args]
    return [command.extend(user_args, {}) for command in commands]


def _build_base_command(config: VllmConfig, requirements: ServerRequirements) -> ServerCommand:
    """Return the arguments and variables that do not depend on the device."""
    program = _find_program(config)
    argv = [program, "serve", os.path.expanduser(requirements.model), "--host", "127.0.0.1"]
    argv += ["--dtype", name_dtype(requirements.server_dtype), "--max-model-len", str(requirements.context)]
    argv += ["--enable-scale-out", "--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
    env = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    env["PATH"] = path_with(program)
    if requirements.float32_head:
        argv += ["--hf-overrides", json.dumps({"head_dtype": "float32"})]
    if requirements.sync:
        env["VLLM_SERVER_DEV_MODE"] = "1"
    if requirements.sync == "lora":
        max_rank = min(rank for rank in LORA_RANKS if rank >= requirements.lora_rank)
        argv += ["--enable-lora", "--max-lora-rank", str(max_rank)]
        env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    if requirements.sync == "nccl":
        argv += ["--weight-transfer-config", json.dumps({"backend": "nccl"})]
    return ServerCommand(argv, env)


def _place_on_cpu(base: ServerCommand, config: VllmConfig, requirements: ServerRequirements) -> list[ServerCommand]:
    """Return a command for each replica, with the CPU's cores divided among them."""
    if requirements.sync == "nccl" or config.gpu_memory:
        raise ConfigError("engine: sync=nccl and gpu_memory need GPUs, and this run is on the CPU")
    replicas = config.replicas or 1
    argv = ["--enforce-eager", "--kv-cache-memory-bytes", str(CPU_CACHE_BYTES)]
    argv += ["--no-enable-chunked-prefill"]  # on a CPU, a seeded request that is cut into chunks kills the server
    env = {
        "VLLM_TARGET_DEVICE": "cpu",
        "TORCHDYNAMO_DISABLE": "1",  # no compiling
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # one process
        # Threads that are neither pinned nor spinning leave the cores free for the learner.
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // replicas)),
        "OMP_WAIT_POLICY": "PASSIVE",
    }
    return [base.extend(argv, env)] * replicas


def _place_on_gpus(base: ServerCommand, config: VllmConfig, requirements: ServerRequirements) -> list[ServerCommand]:
    """Return a command for each replica, which sees `tensor_parallel` of the GPUs and no others."""
    default_gpu = requirements.device.index or 0
    gpus = config.gpus or (default_gpu,)
    trains_on_gpu = requirements.device.type == "cuda" and requirements.sync
    learner_gpu = default_gpu if trains_on_gpu else None
    if max(gpus) >= torch.cuda.device_count():
        raise ConfigError(f"engine.gpus: torch sees {torch.cuda.device_count()} GPUs here, counted from 0")
    if (config.replicas or 1) > len(gpus):
        raise ConfigError("engine.replicas: each needs a GPU of its own; list them in engine.gpus")
    if requirements.sync == "nccl" and learner_gpu in gpus:
        raise ConfigError(
            f"engine.gpus: NCCL cannot send within one GPU; list others than the learner's, {learner_gpu}"
        )

    # Torch numbers GPUs within this process's CUDA_VISIBLE_DEVICES, which a server's own setting replaces.
    visible_gpus = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    commands = []
    for start in range(0, len(gpus), config.tensor_parallel):
        replica_gpus = gpus[start : start + config.tensor_parallel]
        fraction = config.gpu_memory or DEDICATED_GPU_FRACTION
        if not config.gpu_memory and learner_gpu in replica_gpus:
            fraction = _size_for_shared_gpu(requirements, config.tensor_parallel)
        argv = ["--enable-sleep-mode"] if requirements.sleeps else []
        argv += ["--tensor-parallel-size", str(config.tensor_parallel), "--gpu-memory-utilization", str(fraction)]
        gpu_names = ",".join(visible_gpus[gpu] if visible_gpus else str(gpu) for gpu in replica_gpus)
        commands.append(base.extend(argv, {"CUDA_VISIBLE_DEVICES": gpu_names}))
    return commands


def _size_for_shared_gpu(requirements: ServerRequirements, tensor_parallel: int) -> float:
    """Return the fraction of its GPU that the learner leaves. Raises ConfigError if a server needs more."""
    free, total = torch.cuda.mem_get_info(requirements.device)
    left = free - (1 - DEDICATED_GPU_FRACTION) * total - requirements.learner_bytes
    needed = requirements.server_bytes / tensor_parallel + SERVER_OVERHEAD_BYTES
    if left < needed:
        try_sleep = "" if requirements.sleeps else "set max_staleness=0 so that it sleeps while the learner works, "
        raise ConfigError(
            f"engine: vLLM needs {needed / 2**30:.0f} GB, and the learner leaves {max(0, left) / 2**30:.0f} GB of "
            f"{requirements.device}. Give it another GPU in engine.gpus, {try_sleep}train LoRA, lower limits.context, "
            "or overrule this estimate with engine.gpu_memory"
        )
    return round(left / total, 3)


def _find_program(config: VllmConfig) -> str:
    """Return the path of `engine.command`, or of the vllm beside this Python, on PATH, or from `make vllm`."""
    if config.command:
        path = shutil.which(os.path.expanduser(config.command))
    else:
        path = find_installed_vllm() or shutil.which(cache_home() / "sandgym-lab/vllm/bin/vllm")
    if path:
        return path
    raise ConfigError(
        f"engine.command: found no {config.command or 'vllm'}. Install vLLM and name its program here, "
        "run `make vllm` in a checkout for a CPU build, or give running servers in engine.urls"
    )


def find_free_port(host: str = "127.0.0.1") -> int:
    """Return a TCP port on `host` that is free at this moment."""
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        return int(listener.getsockname()[1])


class ServerProcess:
    """A server that sandgym runs. It can be started again, at a new address."""

    def __init__(self, command: ServerCommand, config: VllmConfig, log_path: Path) -> None:
        self.log_path = log_path
        self._command = command
        self._config = config
        self._running = AsyncExitStack()

    async def start(self) -> str:
        """Start the server, in place of any that still runs, and return its URL once it is healthy."""
        await self.stop()
        self.log_path.unlink(missing_ok=True)  # so that an error quotes this start's log
        port = find_free_port()
        argv = ["sh", "-c", PARENT_DEATH_WRAPPER, str(self.log_path), *self._command.argv, "--port", str(port)]
        process = await self._running.enter_async_context(spawn(argv, env=os.environ | self._command.env))
        client = ServerClient(f"http://127.0.0.1:{port}", self._config)
        try:
            async with asyncio.timeout(self._config.timeout):
                while process.returncode is None:
                    with suppress(EngineError):
                        await client.call_once("/health")
                        return client.url
                    await asyncio.sleep(0.2)
        except TimeoutError:
            problem = "vLLM did not start within engine.timeout. Its log ends"
        else:
            problem = "vLLM did not start. Its log says"
        finally:
            await client.close()
        raise RunError(f"{problem}:\n{error_tail(self.log_path)}")

    async def stop(self) -> None:
        """Kill the server, if it runs."""
        await self._running.aclose()
