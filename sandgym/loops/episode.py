"""One episode: a sandbox, an agent, a grade, and one of three outcomes."""

import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from sandgym.agents.base import Agent
from sandgym.envs.env import Env, Limits
from sandgym.envs.task import Task
from sandgym.errors import GradingError, PolicyLimit, RunError, SandboxError, SandgymError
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


@dataclass
class _Progress:
    """What is known of an episode so far, also if it then aborts."""

    outcome: Outcome = "ok"
    reason: str = "done"
    rewards: list[float] = field(default_factory=list)
    grader_output: str = ""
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


class EpisodeRunner:
    def __init__(self, agent: Agent, provider: Provider, quota: Quota, limits: Limits, retries: int) -> None:
        self._agent, self._provider, self._quota, self._limits, self._retries = agent, provider, quota, limits, retries
        self._sound: set[tuple[object, ...]] = set()  # the steps whose control has given a reward

    async def run(self, job: Job) -> Episode:
        for retry in range(self._retries + 1):
            episode = await self._try(job, retry)
            if episode.outcome != "aborted":
                break
            after = "retrying" if retry < self._retries else "giving up"
            log.warning("%s aborted after %d turns, %s: %s", job.task.id, len(episode.turns), after, episode.reason)
        return episode

    async def _try(self, job: Job, retry: int) -> Episode:
        env = Env(job.task, self._provider, self._limits)
        chat = (job.policy.chat if job.policy else Chat)(self._limits, env.clock, job.seed)
        progress, start = _Progress(), time.monotonic()
        try:
            async with self._quota.slot():
                progress.seconds["quota"] = time.monotonic() - start
                try:
                    await self._play(env, chat, progress)
                except GradingError as broken:
                    with progress.timing("grading"):
                        await self._run_control(job.task, len(progress.rewards))
                    progress.reason = f"the agent broke the grading: {broken}"
                    progress.rewards += [0.0] * (len(job.task.steps) - len(progress.rewards))
        except Exception as failure:
            if isinstance(error := _first(failure), RunError):
                raise error from None
            log.debug("%s aborted", job.task.id, exc_info=True)
            progress.outcome, progress.rewards = "aborted", []
            progress.reason = str(error) if isinstance(error, SandgymError) else f"{type(error).__name__}: {error}"

        for cause, seconds in env.clock.waited.items():
            progress.seconds["agent"] -= seconds
            progress.seconds[cause] += seconds
        timings = {**progress.seconds, "total": time.monotonic() - start}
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
            reward=statistics.fmean(progress.rewards) if progress.rewards else None,
            step_rewards=tuple(progress.rewards),
            grader_output=progress.grader_output,
            retries=retry,
            turns=tuple(env.turns),
            trajectory=chat.trajectory,
            timings={phase: round(seconds, 4) for phase, seconds in timings.items()},
        )

    async def _play(self, env: Env, chat: Chat, progress: _Progress) -> None:
        async with env:
            with progress.timing("sandbox"):
                await env.reset()
            for index, step in enumerate(env.task.steps):
                env.begin(index)
                try:
                    with progress.timing("agent"):
                        async with env.clock.running(step.agent_seconds or self._limits.agent_seconds):
                            await self._agent.run(env, chat)
                except* (PolicyLimit, SandboxError) as limits:  # also out of an agent's TaskGroup
                    progress.outcome, progress.reason = "policy_limit", str(_first(limits))
                with progress.timing("grading"):
                    grade = await env.grade()
                progress.rewards.append(grade.reward)
                progress.grader_output += grade.output

    async def _run_control(self, task: Task, step: int) -> None:
        """Grade an untouched sandbox. If that works, it was the agent that broke the grading; if not, this raises.

        Otherwise a policy would learn to dodge a zero by wrecking its sandbox. The control takes over the episode's
        quota slot, so it cannot wait for ever behind episodes that need a control too.
        """
        key = task.id, task.sandbox.hidden, step  # training and evaluation folders may share an id
        if key in self._sound:
            return
        async with Env(task, self._provider, self._limits) as control:
            await control.reset()
            control.begin(step)
            try:
                await control.grade()
            except GradingError as error:
                raise GradingError(
                    f"the task is broken, as an untouched sandbox gets no reward either: {error}"
                ) from None
        self._sound.add(key)
