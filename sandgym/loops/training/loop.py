"""The training loop. Each step:

1. takes a batch of groups from the scheduler, which has a rollout worker sample them;
2. has the learner update the weights on it, by the algorithm;
3. syncs the new weights to the sampler, and checks them there on a probe;
4. saves a checkpoint and evaluates, if either is due, and reports a line of metrics, which the user's callbacks
   may answer by stopping the run or changing task weights.

After n steps the weights are policy version n. With `max_staleness` above 0, the scheduler keeps rollouts going
through 2 to 4. An SFT warm start is a phase of its own, with the same learner.
"""

import asyncio
import logging
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from sandgym.envs.datasets.taskset import TaskSet
from sandgym.errors import EngineError, RunError, unwrap_exception_group
from sandgym.loops.config import Config
from sandgym.loops.reporting.callbacks import Callback
from sandgym.loops.rollout.worker import GroupRequest, RolloutWorker
from sandgym.loops.serving.inference import Inference
from sandgym.loops.training.best_metric import BestMetric
from sandgym.loops.training.checkpointing import CheckpointWriter
from sandgym.loops.training.empty_batches import EmptyBatchMonitor
from sandgym.loops.training.scheduler import RolloutScheduler
from sandgym.loops.training.user_callbacks import TrainingRun, UserCallbacks
from sandgym.policy.weight_sync import check_logprob_gap
from sandgym.records import BatchRecord, Episode, Group
from sandgym.runs.checkpoints import Progress
from sandgym.runs.summary import compute_batch_metrics, compute_eval_metrics
from sandgym.trainer.algorithms.base import Algorithm
from sandgym.trainer.learner import Learner
from sandgym.utils.aio import run_in_thread, run_shielded
from sandgym.utils.seeds import derive_seed

log = logging.getLogger(__name__)

MAX_SKIPPED_STEPS = 3


@dataclass(kw_only=True)
class TrainingLoop:
    """Trains from a checkpoint's progress, or from step 0, up to `config.steps` or a callback's stop."""

    config: Config
    worker: RolloutWorker
    learner: Learner
    inference: Inference
    callback: Callback
    checkpoints: CheckpointWriter
    best_metric: BestMetric | None
    user_callbacks: UserCallbacks
    training_run: TrainingRun
    empty_batches: EmptyBatchMonitor
    tasks_by_phase: Sequence[TaskSet]
    held_out_ids: Sequence[str]
    probe_gap: float
    """The log-prob gap between sampler and learner that the last sync measured."""

    _step: int = field(init=False)  # steps done, which is also the policy version
    _metrics: dict[str, Any] = field(init=False)  # of the last step
    _metrics_written: bool = field(init=False)
    _scheduler: RolloutScheduler = field(init=False)
    _weights_between_steps: bool = field(init=False, default=False)
    _skipped_steps: int = field(init=False, default=0)  # in a row, for want of a finite gradient

    async def run(self, start: Progress, *, metrics_written: bool, is_new_run: bool) -> None:
        """Train to the end. `metrics_written` is whether a resumed run already has the line of `start.step`."""
        self._step = start.step
        self._metrics = {**start.metrics, "step": start.step}
        self._metrics_written = metrics_written
        cursor = start.cursor  # which task draws are consumed
        is_finished = False
        try:
            for phase, tasks in zip(self.config.phases, self.tasks_by_phase, strict=True):
                self._scheduler = RolloutScheduler(phase, tasks, self.worker, self._step, cursor)
                async with self._scheduler:
                    if not self._metrics_written:
                        is_first_line = is_new_run and self.config.eval.enabled
                        await self._report(evaluate=is_first_line or self.config.should_evaluate(self._step))
                    while self._step < phase.steps and not self.user_callbacks.wants_stop:
                        await self._train_step(phase)
                cursor = self._scheduler.cursor
            is_finished = True
        finally:
            if is_finished or self._step > start.step:  # whatever ended the run, its updates are kept
                await run_shielded(self._finalize(is_final=is_finished or self._step == self.config.steps))

    async def _train_step(self, phase: Config) -> None:
        config = self.config
        started = time.monotonic()
        lr = config.learning_rate(self._step + 1)
        if lr == 0:
            raise RunError(
                f"the learning rate has fallen to 0 with {config.steps - self._step} steps to go; "
                "raise learner.decay_steps or learner.final_lr_ratio, and continue with --resume"
            )

        self._announce(self._step + 1, "sampling", phase.groups_per_batch * phase.episodes_per_group)
        self._scheduler.set_sampler_version(self._step)
        groups = await self._scheduler.next_batch()
        rollout_seconds = time.monotonic() - started

        await self._check_stale_batch(phase, groups)
        # Shielded work finishes before Ctrl-C takes effect.
        await run_shielded(self._update(phase, groups, lr))
        await run_shielded(self._sync_weights())
        self._metrics |= {"rollout_seconds": rollout_seconds, "seconds": time.monotonic() - started}

        if config.should_save(self._step):
            await run_shielded(self._save(is_final=self._step == config.steps))
        await self._report(evaluate=config.should_evaluate(self._step))

    async def _update(self, phase: Config, groups: list[Group], lr: float) -> None:
        """Train on one batch, and count the step."""
        started = time.monotonic()
        version = self._step
        self._announce(version + 1, "updating")
        algorithm = phase.make_algorithm()
        dropped = [group for group in groups if not algorithm.select_episodes(group)]
        self.empty_batches.check(phase, version + 1, groups, dropped)
        metrics = {"step": version + 1, **compute_batch_metrics(groups, len(groups) - len(dropped), version)}
        metrics["draws_skipped"] = self._scheduler.take_skipped_count()
        if phase.shuffle_rewards:
            groups = _shuffle_rewards(groups, derive_seed(phase.seed, "shuffle", version))

        # This stops the run, before any weight moves, if the sampler's log-probs are not the learner's.
        check_gap = partial(check_logprob_gap, self.probe_gap, self.inference.max_logprob_gap)
        is_audited = version + 1 in phase.learner.audit_steps
        audit = self.training_run.folder.audit_path(version + 1) if is_audited else None
        self._weights_between_steps = True  # and so it stays if a second interrupt abandons the thread
        try:
            async with self.inference.sampler.yield_to_learner():
                metrics |= await run_in_thread(self.learner.update, groups, algorithm, version, lr, check_gap, audit)
        except Exception:
            self._weights_between_steps = False
            raise
        self._weights_between_steps = False

        self._scheduler.mark_batch_consumed()
        self._step += 1
        self._metrics = metrics | self._scheduler.draw_filter.metrics() | {"update_seconds": time.monotonic() - started}
        self._metrics_written = False
        self._record_batch(groups, algorithm, has_updated="grad_norm" in metrics)
        if self._step == phase.sft_steps:
            self.learner.reset_optimizer()  # SFT's gradients are of another size than RL's
        self._skipped_steps = 0 if "grad_norm" in metrics else self._skipped_steps + 1
        if self._skipped_steps == MAX_SKIPPED_STEPS:
            raise RunError(f"no gradient was finite in {MAX_SKIPPED_STEPS} steps; try a lower lr, or dtype=float32")

    def _record_batch(self, groups: list[Group], algorithm: Algorithm, *, has_updated: bool) -> None:
        """Write the step's line of batches.jsonl. It selects anew, as `shuffle_rewards` changes what is trained."""
        selected = [episode.id for group in groups for episode in algorithm.select_episodes(group)]
        group_ids = tuple(group.episodes[0].group for group in groups)
        self.training_run.folder.add_batch(BatchRecord(self._step, group_ids, tuple(selected) if has_updated else ()))

    async def _check_stale_batch(self, phase: Config, groups: list[Group]) -> None:
        """If older versions sampled all of a batch, have the current one continue its longest row, and check that.

        Such a batch cannot be compared with the learner, and the sync's probe would miss a fault of long contexts.
        """
        algorithm = phase.make_algorithm()
        episodes = [episode for group in groups for episode in algorithm.select_episodes(group)]
        segments = (segment for episode in episodes for segment in episode.trajectory.segments)
        if algorithm.is_supervised or any(self._step in (segment.versions or ()) for segment in segments):
            return
        rows = [row.ids for episode in episodes for row in episode.trajectory.rows()]
        if rows:
            with suppress(EngineError):  # a request that fails shows no divergence
                gaps = await self.inference.measure_gaps(self.learner.weights, max(rows, key=len))
                check_logprob_gap(self.probe_gap, self.inference.max_logprob_gap, gaps)

    async def _sync_weights(self) -> None:
        started = time.monotonic()
        report = await self.inference.sync(self.learner.weights, self._step)
        self.probe_gap = report.probe_gap
        self._metrics |= {
            "probe_gap": self.probe_gap,
            "sync_changed_fraction": report.changed_fraction,
            "sync_seconds": time.monotonic() - started,
        }

    async def _save(self, *, is_final: bool) -> None:
        self._announce(self._step, "saving")
        progress = Progress(self._step, self._scheduler.cursor, self._metrics)
        await run_in_thread(partial(self.checkpoints.save, progress, is_final=is_final))

    async def _report(self, *, evaluate: bool) -> None:
        """Complete this step's line of metrics, keep the best checkpoint, and give the callbacks the line."""
        line = dict(self._metrics)
        if evaluate:
            line |= await self._evaluate()
        if self.best_metric and self._has_whole_weights and self.best_metric.update(line):
            self._announce(self._step, "saving the best")
            progress = Progress(self._step, self._scheduler.cursor, line)
            await run_shielded(run_in_thread(self.checkpoints.save_best, progress))
        self._metrics_written = True  # first, since a callback can fail after the line is written
        self.callback.on_metrics(line)
        if self.best_metric:
            self.best_metric.check_name(line)
        await self.user_callbacks.call(line, self.training_run)
        await self._apply_task_weights()

    async def _apply_task_weights(self) -> None:
        """Draw by the weights that a callback has set, and save them, as a resume does not repeat the call."""
        weights = self.training_run.task_weights
        if weights == self._scheduler.cursor.task_weights:
            return
        self._scheduler.draw_filter.set_task_weights(weights)
        if self._step == 0 or self.training_run.folder.checkpoint(self._step).exists():
            await run_shielded(self._save(is_final=self._step == self.config.steps))

    async def _evaluate(self) -> dict[str, Any]:
        """Roll out each held-out task once. Training waits, so that they all see one policy version."""
        self._announce(self._step, "evaluating", len(self.held_out_ids))
        started = time.monotonic()
        requests = [GroupRequest(task_id, "eval", draw, self._step) for draw, task_id in enumerate(self.held_out_ids)]
        with unwrap_exception_group():
            async with asyncio.TaskGroup() as running:
                rollouts = [running.create_task(self.worker.run_group(request)) for request in requests]
        episodes = [episode for rollout in rollouts for episode in rollout.result().episodes]
        if all(episode.outcome == "aborted" for episode in episodes):
            raise RunError(f"every evaluation episode aborted; the last, {episodes[-1].task}: {episodes[-1].reason}")
        return {**compute_eval_metrics(episodes), "eval_seconds": time.monotonic() - started}

    async def _finalize(self, *, is_final: bool) -> None:
        """Save and report the last whole step, if that has not happened yet."""
        if not self._has_whole_weights:
            log.warning("step %d stopped half-way, so --resume goes on from the last checkpoint", self._step + 1)
        else:
            await self._save(is_final=is_final)
        if not self._metrics_written:
            await self._report(evaluate=False)

    @property
    def _has_whole_weights(self) -> bool:
        """Whether the learner's weights are those of a step."""
        return not (self._weights_between_steps or self.learner.partially_updated)

    def _announce(self, step: int, activity: str, episodes: int = 0) -> None:
        self.callback.on_phase(f"step {step}/{self.config.steps}: {activity}", episodes)


def _shuffle_rewards(groups: list[Group], seed: int) -> list[Group]:
    """Deal the batch's rewards out at random among its graded episodes, as a control experiment."""
    graded = [episode for group in groups for episode in group.episodes if episode.reward is not None]
    random.Random(seed).shuffle(graded)

    def with_another_reward(episode: Episode) -> Episode:
        if episode.reward is None:
            return episode
        other = graded.pop()
        return replace(episode, reward=other.reward, task_reward=other.task_reward, step_starts=(), turn_rewards=())

    return [Group(tuple(map(with_another_reward, group.episodes))) for group in groups]
