"""One episode: a sandbox, an agent, a grade, and one of three outcomes."""

import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from sandgym.agents.base import Agent
from sandgym.envs.env import Env, Limits
from sandgym.envs.grading import Grade, Graders
from sandgym.envs.task import Task
from sandgym.errors import DownloadError, GradingError, PolicyLimit, RunError, SandboxError, SandgymError
from sandgym.policy.chat import Chat, Speaker
from sandgym.providers.base import Provider
from sandgym.providers.quota import Quota
from sandgym.records import Episode, Outcome

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Job:
    """An episode to play. `step` is the number of updates behind its policy when it starts."""

    task: Task
    group: str
    draw: int = 0
    member: int = 0
    seed: int = 0
    split: str = "eval"
    step: int = 0
    policy: Speaker | None = None
    agent: Agent | None = None  # in place of the run's


@dataclass
class _Progress:
    """What is known of an episode so far, also if it then aborts."""

    outcome: Outcome = "ok"
    reason: str = "done"
    grades: list[Grade] = field(default_factory=list)
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.seconds[phase] += time.monotonic() - start


def _first(error: Exception) -> Exception:
    return _first(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


def _overall(task: Task, grades: list[Grade]) -> tuple[float | None, dict[str, float]]:
    """The episode's reward, and its named ones. A name that a step lacks counts as 0 there."""
    if not grades:
        return None, {}
    counted = grades[-1:] if task.reward_strategy == "final" else grades
    names = dict.fromkeys(name for grade in counted for name in grade.named)
    named = {name: statistics.fmean(grade.named.get(name, 0) for grade in counted) for name in names}
    return statistics.fmean(grade.reward for grade in counted), named


class EpisodeRunner:
    def __init__(
        self,
        agent: Agent,
        provider: Provider,
        quota: Quota,
        limits: Limits,
        retries: int,
        graders: Graders | None = None,
    ) -> None:
        self._agent, self._provider, self._quota, self._limits, self._retries = agent, provider, quota, limits, retries
        self._graders = graders or Graders()
        self._controls: dict[tuple[object, ...], float] = {}  # each step's reward for an untouched sandbox

    async def run(self, job: Job) -> Episode:
        for retry in range(self._retries + 1):
            episode = await self._try(job, retry)
            if episode.outcome != "aborted":
                break
            after = "retrying" if retry < self._retries else "giving up"
            log.warning("%s aborted after %d turns, %s: %s", job.task.id, len(episode.turns), after, episode.reason)
        return episode

    async def _try(self, job: Job, retry: int) -> Episode:
        env = Env(job.task, self._provider, self._limits, self._graders)
        chat = (job.policy.chat if job.policy else Chat)(self._limits, env.clock, job.seed)
        progress, start = _Progress(), time.monotonic()
        try:
            async with self._quota.slot():
                progress.seconds["quota"] = time.monotonic() - start
                with progress.timing("grading"):
                    await self._fill_package_cache(env)
                try:
                    await self._play(job.agent or self._agent, env, chat, progress)
                except (GradingError, SandboxError) as broken:
                    idle = 0.0
                    if isinstance(broken, GradingError):
                        with progress.timing("grading"):
                            idle = await self._run_control(
                                job.task, len(progress.grades), isinstance(broken, DownloadError)
                            )
                    what = "grading" if isinstance(broken, GradingError) else "next step"
                    progress.reason = f"the agent broke the {what}: {broken}"
                    # Where rewards can be negative, wrecking must not beat doing nothing.
                    progress.grades += [Grade(min(0, idle))] * (len(job.task.steps) - len(progress.grades))
        except Exception as failure:
            if isinstance(error := _first(failure), RunError):
                raise error from None
            log.debug("%s aborted", job.task.id, exc_info=True)
            progress.outcome, progress.grades = "aborted", []
            progress.reason = str(error) if isinstance(error, SandgymError) else f"{type(error).__name__}: {error}"

        for cause, seconds in env.clock.waited.items():
            progress.seconds["agent"] -= seconds
            progress.seconds[cause] += seconds
        timings = {**progress.seconds, "total": time.monotonic() - start}
        reward, named = _overall(job.task, progress.grades)
        return Episode(
            id=f"{job.group}-{job.member}",
            task=job.task.id,
            kind=job.task.kind,
            group=job.group,
            split=job.split,
            draw=job.draw,
            step=job.step,
            outcome=progress.outcome,
            reason=progress.reason,
            reward=reward,
            step_rewards=tuple(float(grade.reward) for grade in progress.grades),
            named_rewards=named,
            grader_output="".join(grade.output for grade in progress.grades),
            retries=retry,
            turns=tuple(env.turns),
            trajectory=chat.trajectory,
            timings={phase: round(seconds, 4) for phase, seconds in timings.items()},
        )

    async def _play(self, agent: Agent, env: Env, chat: Chat, progress: _Progress) -> None:
        async with env:
            with progress.timing("sandbox"):
                await env.reset()
            for index, step in enumerate(env.task.steps):
                if index:
                    with progress.timing("sandbox"):
                        await env.begin(index)
                try:
                    with progress.timing("agent"):
                        async with env.clock.running(step.agent_seconds or self._limits.agent_seconds):
                            await agent.run(env, chat)
                except* (PolicyLimit, SandboxError) as limits:  # also out of an agent's TaskGroup
                    progress.outcome, progress.reason = "policy_limit", str(_first(limits))
                with progress.timing("grading"):
                    progress.grades.append(await env.grade())
                if index + 1 < len(env.task.steps) and not progress.grades[-1].reaches(step.min_reward):
                    progress.reason = f"step {index + 1} is below its min_reward"
                    break

    async def _run_control(self, task: Task, step: int, fresh: bool) -> float:
        """Grade an untouched sandbox. If that works, it was the agent that broke the grading; if not, this raises.

        Otherwise a policy would learn to dodge a zero by wrecking its sandbox. The control takes over the episode's
        quota slot, so it cannot wait for ever behind episodes that need a control too.
        """
        key = task.id, task.sandbox.hidden, step  # training and evaluation folders may share an id
        if fresh or key not in self._controls:
            try:
                self._controls[key] = await self._grade_untouched(task, step)
            except DownloadError:
                raise
            except GradingError as error:
                raise GradingError(
                    f"the task is broken, as an untouched sandbox gets no reward either: {error}"
                ) from None
        return self._controls[key]

    async def _fill_package_cache(self, env: Env) -> None:
        async def fill(step: int) -> None:
            try:
                await self._grade_untouched(env.task, step, fill_cache=True)
            except DownloadError:
                raise
            except GradingError as error:  # whether that matters is for a control to say
                log.debug("%s fills no package cache: %s", env.task.id, error)

        for step in range(len(env.task.steps)):
            if key := env.cache_key(step):
                await self._graders.packages.fill(key, partial(fill, step))

    async def _grade_untouched(self, task: Task, step: int, *, fill_cache: bool = False) -> float:
        async with Env(task, self._provider, self._limits, self._graders) as control:
            await control.reset()
            for index in range(1, step + 1):
                await control.begin(index, prepare=False)
            return (await control.grade(fill_cache=fill_cache)).reward
