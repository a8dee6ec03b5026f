"""The one training loop: take a batch, update, sync, and now and then save and evaluate."""

import asyncio
import logging
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from sandgym.envs.mix import TaskSet
from sandgym.envs.task import Task
from sandgym.errors import RunError
from sandgym.loops.branching import Tree
from sandgym.loops.config import Config
from sandgym.loops.demonstrations import Demonstrations
from sandgym.loops.feed import Feed
from sandgym.loops.rollouts import Rollouts
from sandgym.loops.serving import Served
from sandgym.loops.watcher import Recorder
from sandgym.policy.engine import derive_seed
from sandgym.policy.sync import checked_gap
from sandgym.providers.processes import to_the_end
from sandgym.records import Group
from sandgym.runs import checkpoints
from sandgym.runs.checkpoints import Progress
from sandgym.runs.folder import LOGS
from sandgym.runs.summary import batch_metrics, eval_metrics
from sandgym.trainer.learner import Learner
from sandgym.trainer.state import save_state

log = logging.getLogger(__name__)

MOST_SKIPPED_STEPS = 3


@dataclass
class Training:
    config: Config
    rollouts: Rollouts
    served: Served
    learner: Learner
    recorder: Recorder
    tasks: TaskSet
    held_out: Sequence[Task]
    shown: Demonstrations | None
    probe_gap: float  # of the last sync
    step: int = field(init=False)  # updates done
    metrics: dict[str, Any] = field(init=False)  # of the last update
    has_line: bool = field(init=False)  # whether those are written
    stage: Config = field(init=False)
    feed: Feed = field(init=False)
    torn: bool = False  # whether the weights lie between two steps
    skipped_steps: int = 0  # in a row, for want of a finite gradient

    async def run(self, start: Progress, has_line: bool) -> None:
        config, cursor, self.has_line = self.config, start.cursor, has_line
        self.step, self.metrics = start.step, {**start.metrics, "step": start.step}
        try:
            if not has_line:
                await self._report(evaluate=config.evaluates(self.step) or not self.recorder.folder.metrics())
            for self.stage in config.stages:
                tasks = self.shown.tasks if self.shown and self.stage.is_shown else self.tasks
                async with Feed(
                    self.stage, partial(tasks.draw, seed=config.seed), self._play, self.step, cursor
                ) as self.feed:
                    while self.step < self.stage.steps:
                        await self._iterate()
                cursor = self.feed.cursor
        finally:
            if self.step > start.step:  # whatever ended the run, its updates are kept
                await to_the_end(self._wind_up())
        if self.step == start.step and not self.recorder.folder.checkpoint().exists():  # `steps` was lowered to here
            self.recorder.folder.checkpoint(self.step).rename(self.recorder.folder.checkpoint())

    async def _iterate(self) -> None:
        config, stage, started = self.config, self.stage, time.monotonic()
        if not (lr := config.rate(self.step + 1)):
            raise RunError(
                f"the learning rate has fallen to 0 with {config.steps - self.step} steps to go; "
                "raise learner.decay_steps or learner.final_lr_ratio, and continue with --resume"
            )
        self._phase(self.step + 1, "sampling", stage.batch_groups * (1 if stage.is_shown else stage.group_size))
        self.feed.advance(self.step)
        groups = await self.feed.take()
        waited = time.monotonic() - started
        await to_the_end(self._update(groups, lr))
        await to_the_end(self._sync())
        self.metrics |= {"rollout_seconds": waited, "seconds": time.monotonic() - started}
        if self.step == config.steps or (config.checkpoint_every and self.step % config.checkpoint_every == 0):
            await to_the_end(self._save())
        await self._report(evaluate=config.evaluates(self.step))

    async def _play(self, task: Task, draw: int, version: int) -> Group:
        await self.rollouts.check([task])
        policy, size = self.served.policy, self.config.group_size
        if self.shown and self.stage.is_shown:
            policy, size = self.shown.policy(policy, task, draw, version), 1
        jobs = self.rollouts.group(task, "train", draw, size, policy, version)
        async with Tree(self.config.branching) as tree:
            if self.config.branching and self.stage.algorithm == "grpo":
                jobs = [replace(job, tree=tree) for job in jobs]
            return Group(tuple(await self.rollouts.play(jobs, self.recorder.episode)))

    async def _update(self, groups: list[Group], lr: float) -> None:
        config, started = self.stage, time.monotonic()
        self._phase(self.step + 1, "updating")
        metrics = {"step": self.step + 1, **batch_metrics(groups, config.algorithm, self.step)}
        if config.max_refills and metrics["groups_trained"] < config.batch_groups:
            short = f"only {metrics['groups_trained']} of {len(groups)} groups teach anything"
            log.info("step %d: %s, and max_refills is used up; going on with those", self.step + 1, short)
        if config.shuffle_rewards:
            groups = _with_shuffled_rewards(groups, derive_seed(config.seed, "shuffle", self.step))
        check_gap = partial(checked_gap, self.probe_gap, self.served.gap_limit)
        self.torn = True  # and so it stays if a second interrupt abandons the thread
        try:
            metrics |= await asyncio.to_thread(self.learner.update, groups, self.step, lr, check_gap, config.algorithm)
        except Exception:
            self.torn = self.learner.half_updated
            raise
        self.torn = False
        if self.step + 1 == config.sft_steps:
            self.learner.optimizer.state.clear()  # SFT's gradients are of another size than RL's
        self.feed.consume()
        self.step, self.has_line = self.step + 1, False
        self.metrics = metrics | {"update_seconds": time.monotonic() - started}
        self.skipped_steps = 0 if "grad_norm" in metrics else self.skipped_steps + 1
        if self.skipped_steps == MOST_SKIPPED_STEPS:
            raise RunError(f"no gradient was finite in {MOST_SKIPPED_STEPS} steps; try a lower lr, or dtype=float32")

    async def _sync(self) -> None:
        started = time.monotonic()
        self.probe_gap = await self.served.sync(self.learner.network, self.step)
        self.metrics |= {"probe_gap": self.probe_gap, "sync_seconds": time.monotonic() - started}

    async def _report(self, evaluate: bool) -> None:
        """The loop waits for an evaluation, so that it sees one version."""
        line = self.metrics | (await self._evaluate() if evaluate else {})
        self.has_line = True  # first, since a watcher can fail after the line is written
        self.recorder.metrics(line)

    async def _evaluate(self) -> dict[str, Any]:
        started, policy = time.monotonic(), self.served.policy
        if self.config.eval.temperature is not None:
            policy = replace(policy, temperature=self.config.eval.temperature)
        jobs = [
            job
            for draw, task in enumerate(self.held_out)
            for job in self.rollouts.group(task, "eval", draw, 1, policy, self.step)
        ]
        self._phase(self.step, "evaluating", len(jobs))
        episodes = await self.rollouts.play(jobs, self.recorder.episode)
        if all(episode.outcome == "aborted" for episode in episodes):
            raise RunError(f"every evaluation episode aborted; the last, {episodes[-1].task}: {episodes[-1].reason}")
        return {**eval_metrics(episodes), "eval_seconds": time.monotonic() - started}

    async def _save(self) -> None:
        run = self.recorder.folder
        folder = run.checkpoint(None if self.step == self.config.steps else self.step)

        def fill(partial: Path) -> None:
            for name in LOGS:  # they must hold all that the checkpoint says has happened
                checkpoints.flush(run.path / name)
            self.served.tokenizer.save_pretrained(partial)
            save_state(self.learner, partial)

        if not folder.exists():
            self._phase(self.step, "saving")
            await asyncio.to_thread(
                checkpoints.write, folder, Progress(self.step, self.feed.cursor, self.metrics), fill
            )
            await asyncio.to_thread(checkpoints.prune, folder.parent, self.config.keep_checkpoints)

    async def _wind_up(self) -> None:
        if self.torn:
            log.warning(
                "step %d stopped half-way and is not saved; --resume goes on from the last checkpoint", self.step + 1
            )
        else:
            await self._save()
        if not self.has_line:
            await self._report(evaluate=False)

    def _phase(self, step: int, name: str, episodes: int = 0) -> None:
        self.recorder.phase(f"step {step}/{self.config.steps}: {name}", episodes)


def _with_shuffled_rewards(groups: list[Group], seed: int) -> list[Group]:
    rewards = [episode.reward for group in groups for episode in group.episodes if episode.reward is not None]
    random.Random(seed).shuffle(rewards)
    return [
        Group(tuple(e if e.reward is None else replace(e, reward=rewards.pop()) for e in group.episodes))
        for group in groups
    ]
