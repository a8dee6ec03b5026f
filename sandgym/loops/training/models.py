"""Starting a training run's models: any teacher, the sampler and the learner. Importing this loads torch."""

import asyncio
import logging
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass

from sandgym.errors import ConfigError
from sandgym.loops.cluster import Cluster
from sandgym.loops.config import Config
from sandgym.loops.islands.learner import IslandLearner
from sandgym.loops.reporting.callbacks import Callback
from sandgym.loops.serving.inference import Inference, serve
from sandgym.loops.serving.teacher import Teacher, serve_teacher
from sandgym.loops.training.checkpointing import StartingCheckpoint
from sandgym.policy.config import VllmConfig
from sandgym.policy.models import load_model, pick_device
from sandgym.trainer.learner import Learner
from sandgym.trainer.local_learner import LocalLearner
from sandgym.trainer.weights.model import PolicyModel
from sandgym.utils.aio import run_in_thread, run_shielded
from sandgym.utils.malloc import release_freed_memory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingModels:
    """A run's models, once the sampler has the learner's weights. `probe_gap` is what that sync measured."""

    teacher: Teacher | None
    inference: Inference
    learner: Learner
    probe_gap: float

    @property
    def island(self) -> IslandLearner | None:
        return self.learner if isinstance(self.learner, IslandLearner) else None


async def start_models(
    config: Config,
    name: str,
    checkpoint: StartingCheckpoint | None,
    cluster: Cluster | None,
    callback: Callback,
    stack: AsyncExitStack,
) -> TrainingModels:
    """Start all that trains the model `name`, from `checkpoint` if there is one. They run until `stack` closes."""
    _check_rank_placement(config)
    # The teacher is first, so that the others size themselves by the memory that it leaves.
    teacher = await stack.enter_async_context(serve_teacher(config, name)) if config.teacher else None
    inference = await stack.enter_async_context(serve(config, name, training=True))
    learner = await run_in_thread(_make_learner, config, name, inference, cluster, stack.enter_context(ExitStack()))
    if config.islands:
        training = asyncio.current_task()
        assert training
        learner = IslandLearner(learner, config, is_cancelled=lambda: training.cancelling() > 0)
    if checkpoint:
        await run_in_thread(checkpoint.load_into, learner)
    release_freed_memory()

    step = checkpoint.progress.step if checkpoint else 0
    if inference.device.type == "cuda":  # a CPU would take minutes, and running out there kills with no error
        callback.on_phase("trying the longest episode")
        await run_shielded(inference.sync(learner.weights, step))  # the embedded engine then takes its cache
        async with inference.sampler.yield_to_learner():
            await run_in_thread(learner.check_memory, inference.policy.context)
    first_sync = await run_shielded(inference.sync(learner.weights, step))
    return TrainingModels(teacher, inference, learner, first_sync.probe_gap)


def _make_learner(
    config: Config, name: str, inference: Inference, cluster: Cluster | None, stack: ExitStack
) -> Learner:
    """Load the model `name` to train it. Any ranks run until `stack` closes."""
    learner: Learner
    if config.learner.ranks == 1:
        module = load_model(name, inference.dtype, inference.device, float32_head=config.float32_head)
        learner = LocalLearner(
            PolicyModel(module, config.learner.lora, config.seed), config, config.sampling.temperature
        )
        shares_prefixes = learner.forward.shares_prefixes
    else:
        from sandgym.trainer.sharding.learner import ShardedLearner
        from sandgym.trainer.sharding.processes import start_local_ranks
        from sandgym.trainer.sharding.rank import LearnerSpec

        if cluster and config.ray.address:
            group = stack.enter_context(cluster.start_ranks(inference.device))
        else:
            group = stack.enter_context(start_local_ranks(config.learner.ranks, inference.device))
        spec = LearnerSpec(
            config=config.copy_for_ranks(),
            model=name,
            dtype=inference.dtype,
            float32_head=config.float32_head,
            temperature=config.sampling.temperature,
        )
        learner = ShardedLearner(group, spec)
        shares_prefixes = learner.run(lambda rank: rank.forward.shares_prefixes)[0]
    if not shares_prefixes:
        log.warning("%s cannot use tree attention, so its rows go through it one at a time", name)
    return learner


def _check_rank_placement(config: Config) -> None:
    """Raise ConfigError if vLLM would be started on a rank's GPU. Only a learner in this process makes room for it."""
    device = pick_device(config.device)
    engine = config.engine
    if config.learner.ranks == 1 or device.type != "cuda" or not isinstance(engine, VllmConfig) or engine.urls:
        return
    first = device.index or 0
    rank_gpus = () if config.ray.address else range(first, first + config.learner.ranks)
    if not engine.gpus or set(engine.gpus) & set(rank_gpus):
        raise ConfigError("engine.gpus: with learner.ranks, vLLM needs GPUs that no rank has; list them here")
