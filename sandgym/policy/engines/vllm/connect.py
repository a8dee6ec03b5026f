"""Setting up the vLLM engine: starting or finding its servers, and checking them."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from sandgym.errors import ConfigError, unwrap_exception_group
from sandgym.policy import models
from sandgym.policy.config import VllmConfig
from sandgym.policy.engines.vllm import launch, nccl
from sandgym.policy.engines.vllm.engine import VllmEngine
from sandgym.policy.engines.vllm.replica import Replica
from sandgym.policy.engines.vllm.transports import FolderTransport, LoraTransport, Transport
from sandgym.policy.rendering.template import Template
from sandgym.utils.aio import run_in_thread
from sandgym.utils.owner import is_dead, owner_label

SCRATCH_PREFIX = "sandgym-vllm-"


@asynccontextmanager
async def connect(
    config: VllmConfig, requirements: launch.ServerRequirements, template: Template, scratch: Path
) -> AsyncIterator[VllmEngine]:
    """Connect to the user's servers or start new ones, check each against `requirements`, and yield their engine."""
    if requirements.sync == "nccl":
        nccl.check_host(requirements.device)
    commands = []
    if not config.urls:
        requirements = await run_in_thread(_make_model_loadable, requirements, scratch)
        commands = launch.plan_servers(config, requirements)
    async with AsyncExitStack() as stack:
        replicas = [Replica(url, config) for url in config.urls]

        async def start_replica(process: launch.ServerProcess) -> None:
            stack.push_async_callback(process.stop)
            replicas.append(Replica(await process.start(), config, process))

        with unwrap_exception_group():
            async with asyncio.TaskGroup() as starts:
                for index, command in enumerate(commands):
                    starts.create_task(
                        start_replica(launch.ServerProcess(command, config, scratch / f"vllm-{index}.log"))
                    )
        for replica in replicas:
            stack.push_async_callback(replica.close)
        for replica in replicas:
            await replica.check(requirements, template)

        engine = VllmEngine(replicas, _make_transport(requirements, scratch), config, requirements, template)
        stack.push_async_callback(engine.close)
        yield engine


def _make_model_loadable(requirements: launch.ServerRequirements, scratch: Path) -> launch.ServerRequirements:
    """Have the servers load a copy of a model that is only an adapter, or that they would round.

    vLLM rounds to the nearest, and so would drop most of what a float32 checkpoint has learned.
    """
    name = requirements.model
    is_replaced_by_sync = requirements.sync in ("folder", "nccl")
    is_rounded = not is_replaced_by_sync and models.needs_rounding(models.load_hf_config(name), requirements.dtype)
    if not (is_rounded or models.find_adapter_base(name)):
        return requirements
    models.save_copy(name, requirements.dtype, scratch / "model")
    return replace(requirements, model=str(scratch / "model"))


def _make_transport(requirements: launch.ServerRequirements, scratch: Path) -> Transport:
    if requirements.sync == "nccl":
        return nccl.NcclTransport(requirements.device)
    return LoraTransport(scratch) if requirements.sync == "lora" else FolderTransport(scratch)


def make_scratch_dir(config: VllmConfig) -> Path:
    """Create a folder for weights and logs, after deleting those that killed runs left, which hold gigabytes."""
    root = Path(config.weights_dir or tempfile.gettempdir()).expanduser().absolute()
    try:
        root.mkdir(parents=True, exist_ok=True)
        for folder in root.glob(f"{SCRATCH_PREFIX}*"):
            owner = folder.name.removeprefix(SCRATCH_PREFIX).partition("-")[0]
            if is_dead(owner):
                shutil.rmtree(folder, ignore_errors=True)
        scratch = Path(tempfile.mkdtemp(prefix=f"{SCRATCH_PREFIX}{owner_label()}-", dir=root))
        if config.weights_dir:  # the servers may run as another user
            scratch.chmod(0o755)
    except OSError as error:
        raise ConfigError(f"engine.weights_dir: cannot write to {root}: {error.strerror}") from None
    return scratch
