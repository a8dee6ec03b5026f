"""`sandgym train`: sample groups, update, sync, and evaluate now and then."""

import asyncio
import logging
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sandgym.agents.base import uses_model
from sandgym.envs.sources import load_tasks
from sandgym.envs.task import Task
from sandgym.errors import ConfigError, RunError
from sandgym.loops.config import Config
from sandgym.loops.rollouts import Rollouts
from sandgym.loops.watcher import Recorder, Watcher
from sandgym.policy.engine import derive_seed
from sandgym.providers.processes import to_the_end
from sandgym.providers.quota import Quota
from sandgym.records import Episode, Group
from sandgym.runs.folder import RunFolder, check_unused
from sandgym.runs.summary import eval_metrics, rollout_metrics

if TYPE_CHECKING:
    from sandgym.loops.serving import Served
    from sandgym.trainer.learner import Learner

log = logging.getLogger(__name__)


async def train_policy(config: Config, out: Path | None, watcher: Watcher, quota: Quota | None = None) -> RunFolder:
    check_unused(out)
    async with Rollouts(config, quota) as rollouts:
        return await _train(config, out, watcher, rollouts)


async def _train(config: Config, out: Path | None, watcher: Watcher, rollouts: Rollouts) -> RunFolder:
    if config.model is None:
        raise ConfigError("model: required; give a Hugging Face name or a folder")
    if config.sampling.temperature == 0:
        raise ConfigError("sampling.temperature: at 0 a group's episodes are all alike, and teach nothing; raise it")
    if not uses_model(rollouts.agent):
        raise ConfigError(f"agent: '{config.agent.name}' uses no model, so there is nothing to train; use 'bash'")
    tasks = load_tasks(config.tasks)
    held_out = (load_tasks(config.eval.tasks) if config.eval.tasks else tasks).listed("eval", config.eval.count)
    widest = max(config.groups_per_step * config.group_size, len(held_out))
    await rollouts.prepare([*tasks.listed("train", config.groups_per_step, config.seed), *held_out], widest)
    if tasks.fixed and not config.eval.tasks:
        log.warning("eval.tasks is not set, so task folders are evaluated on what they are trained on")

    watcher.phase(f"loading {config.model}")
    # Late, so that a bad config is refused before torch loads.
    import torch

    from sandgym.loops.serving import serve
    from sandgym.policy.models import load_model
    from sandgym.trainer.learner import Learner

    async with serve(config, config.model) as served:
        master = await asyncio.to_thread(load_model, config.model, torch.float32, served.device)
        learner = Learner(master, config.learner, served.dtype, config.sampling.temperature)
        if not learner.packs_trees:
            log.warning("%s cannot take a tree mask, so it samples and trains one row at a time", config.model)
        recorder = Recorder(RunFolder.create(out, config.model_dump(mode="json")), watcher)
        await _Training(
            config, rollouts, served, learner, recorder, enumerate(tasks.draws(config.seed)), held_out
        ).run()
    return recorder.folder


@dataclass
class _Training:
    config: Config
    rollouts: Rollouts
    served: "Served"
    learner: "Learner"
    recorder: Recorder
    draws: Iterator[tuple[int, Task]]
    held_out: Sequence[Task]
    step: int = 0  # updates done

    async def run(self) -> None:
        try:
            self.recorder.metrics({"step": 0, **await self._evaluate()})
            while self.step < self.config.steps:
                await self._iterate()
        except BaseException:
            if self.step:  # whatever ended the run, its updates are kept
                await to_the_end(self._save(self.recorder.folder.checkpoint(self.step)))
            raise
        await to_the_end(self._save(self.recorder.folder.checkpoint()))

    async def _iterate(self) -> None:
        start = time.monotonic()
        episodes = await self._sample()
        metrics = {"step": self.step + 1, **rollout_metrics(episodes), "rollout_seconds": time.monotonic() - start}
        try:
            await to_the_end(self._update(episodes, metrics))
            metrics["seconds"] = time.monotonic() - start
            if self._every(self.config.checkpoint_every):
                await to_the_end(self._save(self.recorder.folder.checkpoint(self.step)))
            if self._every(self.config.eval_every) or self.step == self.config.steps:
                metrics |= await self._evaluate()
        finally:
            if metrics["step"] == self.step:  # each update that was applied has its line, also after Ctrl-C
                self.recorder.metrics(metrics)

    async def _sample(self) -> list[Episode]:
        draws = list(islice(self.draws, self.config.groups_per_step))
        await self.rollouts.check(task for _, task in draws)
        size, policy = self.config.group_size, self.served.policy
        jobs = [
            job for draw, task in draws for job in self.rollouts.group(task, "train", draw, size, policy, self.step)
        ]
        self.recorder.phase(f"step {self.step + 1}/{self.config.steps}: sampling", len(jobs))
        return await self.rollouts.play(jobs, self.recorder.episode)

    async def _update(self, episodes: list[Episode], metrics: dict[str, Any]) -> None:
        self.recorder.phase(f"step {self.step + 1}/{self.config.steps}: updating")
        start = time.monotonic()
        if self.config.shuffle_rewards:
            episodes = _with_shuffled_rewards(episodes, derive_seed(self.config.seed, "shuffle", self.step))
        size = self.config.group_size
        groups = [Group(tuple(episodes[first : first + size])) for first in range(0, len(episodes), size)]
        versions = {
            v for episode in episodes for segment in episode.trajectory.segments for v in segment.versions or ()
        }
        metrics["staleness_max"] = self.step - min(versions, default=self.step)
        lr = self.config.learner.rate(self.step + 1, self.config.steps)
        metrics |= await asyncio.to_thread(self.learner.update, groups, lr)
        self.step += 1
        await self.served.engine.load_weights(self.learner.model.state_dict(), self.step)
        metrics["update_seconds"] = time.monotonic() - start

    async def _evaluate(self) -> dict[str, Any]:
        start = time.monotonic()
        policy = self.served.policy
        if self.config.eval.temperature is not None:
            policy = replace(policy, temperature=self.config.eval.temperature)
        jobs = [
            job
            for draw, task in enumerate(self.held_out)
            for job in self.rollouts.group(task, "eval", draw, 1, policy, self.step)
        ]
        self.recorder.phase(f"step {self.step}/{self.config.steps}: evaluating", len(jobs))
        episodes = await self.rollouts.play(jobs, self.recorder.episode)
        if all(episode.outcome == "aborted" for episode in episodes):
            raise RunError(f"every evaluation episode aborted; the last, {episodes[-1].task}: {episodes[-1].reason}")
        return {**eval_metrics(episodes), "eval_seconds": time.monotonic() - start}

    async def _save(self, folder: Path) -> None:
        from sandgym.trainer.checkpoints import save_checkpoint

        if not folder.exists():
            self.recorder.phase(f"saving {folder}")
            await asyncio.to_thread(save_checkpoint, folder, self.learner.model, self.served.tokenizer, self.step)

    def _every(self, period: int) -> bool:
        return period > 0 and self.step % period == 0


def _with_shuffled_rewards(episodes: list[Episode], seed: int) -> list[Episode]:
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    random.Random(seed).shuffle(rewards)
    return [episode if episode.reward is None else replace(episode, reward=rewards.pop()) for episode in episodes]
