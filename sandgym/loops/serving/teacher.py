"""A distillation run's teacher, and the rollout worker that has it score each group. Importing this loads torch."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Protocol

import torch

from sandgym.errors import ConfigError, EngineError, RunError, unwrap_exception_group
from sandgym.loops.config import Config
from sandgym.loops.rollout.worker import GroupRequest, RolloutWorker
from sandgym.policy import models
from sandgym.policy.config import VllmConfig
from sandgym.policy.engines.vllm.connect import connect, make_scratch_dir
from sandgym.policy.engines.vllm.engine import VllmEngine
from sandgym.policy.engines.vllm.launch import ServerRequirements
from sandgym.policy.precision import pick_dtype
from sandgym.policy.rendering.template import Template
from sandgym.records import Episode, Group, Row, Trajectory
from sandgym.runs.checkpoints import check_model_weights
from sandgym.trainer.forward.logprobs import LogprobForward
from sandgym.trainer.forward.packing import Sample
from sandgym.utils.aio import run_in_thread, run_shielded


class Teacher(Protocol):
    """Scores the student's tokens under another model."""

    async def score(self, rows: Sequence[Row]) -> list[float]:
        """Compute the log-prob of each sampled token of `rows`, row after row."""


@dataclass
class _ScoreRequest:
    rows: Sequence[Row]
    logprobs: list[float] | None = None


class EmbeddedTeacher:
    """Scores in this process, by the learner's own forward pass.

    All rows that are waiting go through it together, so that each prefix that they share is computed once.
    """

    def __init__(self, model: models.Model, budget: int, temperature: float) -> None:
        self._forward = LogprobForward(model.requires_grad_(False), budget)
        self._temperature = temperature
        self._one_at_a_time = asyncio.Lock()
        self._waiting: list[_ScoreRequest] = []

    async def score(self, rows: Sequence[Row]) -> list[float]:
        request = _ScoreRequest(rows)
        self._waiting.append(request)
        async with self._one_at_a_time:
            if request.logprobs is None:  # or an earlier caller has scored it
                await run_shielded(self._score_waiting())
        assert request.logprobs is not None
        return request.logprobs

    async def _score_waiting(self) -> None:
        requests = list(self._waiting)
        try:
            logprobs = iter(await run_in_thread(self._compute_logprobs, [row for r in requests for row in r.rows]))
        except torch.OutOfMemoryError:
            raise EngineError("the GPU ran out of memory; give it its own, with teacher.engine=vllm") from None
        for request in requests:
            request.logprobs = [next(logprobs) for row in request.rows for _ in row.positions]
        del self._waiting[: len(requests)]

    @torch.no_grad()
    def _compute_logprobs(self, rows: Sequence[Row]) -> list[float]:
        samples = []
        token_count = 0
        for row in rows:
            samples.append(Sample(row, offset=token_count))
            token_count += len(row.positions)
        logprobs = torch.zeros(token_count, dtype=torch.float32)
        for micro_batch in self._forward.micro_batches(samples, self._temperature):
            logprobs[micro_batch.index.cpu()] = micro_batch.logprobs.cpu()
        return logprobs.tolist()


@dataclass(frozen=True)
class VllmTeacher:
    """Scores on vLLM servers, a row in each request."""

    engine: VllmEngine
    temperature: float

    async def score(self, rows: Sequence[Row]) -> list[float]:
        with unwrap_exception_group():
            async with asyncio.TaskGroup() as requests:
                by_row = [requests.create_task(self.engine.score(row, self.temperature)) for row in rows]
        return [logprob for request in by_row for logprob in request.result()]


@dataclass(frozen=True)
class TeacherScoringWorker:
    """Adds the teacher's log-probs to another worker's graded training episodes. Implements `RolloutWorker`."""

    worker: RolloutWorker
    teacher: Teacher
    first_version: int
    """The steps before this are a warm start, which needs no teacher."""

    async def run_group(self, request: GroupRequest) -> Group:
        group = await self.worker.run_group(request)
        if request.split == "eval" or request.version < self.first_version:
            return group
        rows = [episode.trajectory.rows() if episode.reward is not None else [] for episode in group.episodes]
        try:
            logprobs = iter(await self.teacher.score([row for episode_rows in rows for row in episode_rows]))
        except EngineError as error:
            raise RunError(f"the teacher failed: {error}; once it is back, go on with --resume") from error

        def add_logprobs(episode: Episode, episode_rows: list[Row]) -> Episode:
            segments = list(episode.trajectory.segments)
            for reply, tokens in groupby(reply for row in episode_rows for reply in row.replies):
                segments[reply] = replace(segments[reply], teacher_logprobs=tuple(next(logprobs) for _ in tokens))
            return replace(episode, trajectory=Trajectory(tuple(segments)))

        return Group(tuple(map(add_logprobs, group.episodes, rows)))

    def prefetch(self, task_id: str) -> None:
        self.worker.prefetch(task_id)

    def prestart(self, task_ids: Sequence[str], version: int) -> None:
        self.worker.prestart(task_ids, version)


@asynccontextmanager
async def serve_teacher(config: Config, student: str) -> AsyncIterator[Teacher]:
    """Run the config's teacher for the length of the block. Raises ConfigError if it cannot teach `student`."""
    assert config.teacher
    name = config.teacher.model
    engine = config.teacher.engine
    temperature = config.teacher.temperature or config.sampling.temperature
    device = models.pick_device(config.device)
    hf_config, tokenizer, context = await asyncio.to_thread(check_teacher, config, student)
    dtype = pick_dtype(config.dtype, device, stored=hf_config.dtype)
    if not isinstance(engine, VllmConfig):
        model = await run_in_thread(lambda: models.load_model(name, dtype, device, float32_head=config.float32_head))
        yield await run_in_thread(EmbeddedTeacher, model, config.learner.micro_batch_tokens, temperature)
        return
    if device.type == "cuda" and not (engine.urls or engine.gpus or engine.gpu_memory):
        raise ConfigError("teacher.engine: it would take all of the learner's GPU; set its gpus, gpu_memory or urls")
    async with AsyncExitStack() as stack:
        scratch = make_scratch_dir(engine)
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        # A server must have room to sample one token after the longest row.
        requirements = ServerRequirements(
            model=name, dtype=dtype, device=device, context=context + 1, float32_head=config.float32_head
        )
        servers = await stack.enter_async_context(connect(engine, requirements, Template(tokenizer, {}), scratch))
        yield VllmTeacher(servers, temperature)


def check_teacher(config: Config, student: str) -> tuple[Any, Any, int]:
    """Check that the teacher can read the student's rows. Returns its config, its tokenizer, and the run's context."""
    assert config.teacher
    name = config.teacher.model
    context = models.resolve_context(student, models.load_hf_config(student), config.limits.context)
    student_vocabulary = models.load_tokenizer(student).get_vocab()
    try:
        check_model_weights(name)
        hf_config = models.load_hf_config(name)
        tokenizer = models.load_tokenizer(name)
        models.resolve_context(name, hf_config, context + isinstance(config.teacher.engine, VllmConfig))
    except ConfigError as error:
        raise ConfigError(f"teacher: {str(error).removeprefix('model: ')}") from error
    unshared = sorted(student_vocabulary.items() - tokenizer.get_vocab().items())
    if unshared:
        raise ConfigError(
            f"teacher: {name} has another tokenizer than {student}: {len(unshared)} tokens differ, such as "
            f"{unshared[0][0]!r}. Run it on the tasks, and use SFT on its episodes"
        )
    return hf_config, tokenizer, context
