"""One episode: a sandbox, an agent, a grade, and one of three outcomes."""

import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from sandgym.agents.base import Agent
from sandgym.envs.coplayers import Voice
from sandgym.envs.env import Env, Limits, Saved
from sandgym.envs.grading import Grade, Graders
from sandgym.envs.task import Task
from sandgym.errors import DownloadError, GradingError, PolicyLimit, RunError, SandboxError, SandgymError
from sandgym.loops.branching import Branch, Fork, Tree
from sandgym.policy.chat import Chat, Policy, Speaker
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
    tree: Tree | None = None

    @property
    def id(self) -> str:
        return f"{self.group}-{self.member}"


@dataclass
class _Progress:
    """What is known of an episode so far, also if it then aborts."""

    outcome: Outcome = "ok"
    reason: str = "done"
    attempts: list[list[Grade]] = field(default_factory=list)  # a grade a step
    start: Saved | None = None  # of every attempt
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


def _mean(grades: Sequence[Grade]) -> Grade:
    """A name that one of them lacks counts as 0 there."""
    names = dict.fromkeys(name for grade in grades for name in grade.named)
    named = {name: statistics.fmean(grade.named.get(name, 0) for grade in grades) for name in names}
    return Grade(statistics.fmean(grade.reward for grade in grades), named=named)


def _overall(task: Task, steps: Sequence[Grade]) -> Grade:
    return _mean(steps[-1:] if task.reward_strategy == "final" else steps)


def _result(env: Env, steps: Sequence[Grade]) -> str:
    """What the agent is told between attempts. The grader's output could give the tests away."""
    last = env.turns[-1].observation.strip() if env.turns and env.turns[-1].attempt == env.attempt else ""
    score = f"Attempt {env.attempt + 1} scored {_overall(env.task, steps).reward:.3g}."
    return f"{last}\n\n{score} Everything is back as it was at the start. Try again.".lstrip()


@dataclass
class EpisodeRunner:
    agent: Agent
    provider: Provider
    quota: Quota
    limits: Limits
    retries: int
    graders: Graders = field(default_factory=Graders)
    attempts: int = 1
    voice_of: Callable[[int], Voice] | None = None  # the co-players' model, by seed
    _controls: dict[tuple[object, ...], float] = field(default_factory=dict)  # a step's reward for an untouched sandbox

    async def run(self, job: Job) -> Episode:
        fork = await job.tree.start_of(job.member) if job.tree else None
        for retry in range(self.retries + 1):
            episode = await self._try(job, retry, fork)
            if episode.outcome != "aborted":
                break
            after = "retrying" if retry < self.retries else "giving up"
            log.warning("%s aborted after %d turns, %s: %s", job.task.id, len(episode.turns), after, episode.reason)
            fork = None  # what the agent left in a snapshot must not keep it from its grade
        return episode

    async def _try(self, job: Job, retry: int, fork: Fork | None) -> Episode:
        name, policy, branch = job.id, job.policy, None
        env = Env(
            job.task, self.provider, self.limits, self.graders, self.voice_of(job.seed) if self.voice_of else None
        )
        if job.tree and isinstance(policy, Policy):
            branch = Branch(policy.engine, env, job.tree, job.member, f"{name}.{retry}" if retry else name, fork)
            policy = replace(policy, engine=branch)
        chat = (policy.chat if policy else Chat)(self.limits, env.clock, job.seed)
        env.latest_reply = chat.latest_reply
        progress, start = _Progress(), time.monotonic()
        try:
            async with self.quota.slot(), AsyncExitStack() as snapshots:
                progress.seconds["quota"] = time.monotonic() - start
                with progress.timing("grading"):
                    await self._fill_package_cache(env)
                for attempt in range(self.attempts):
                    if attempt:
                        chat.carry_over(_result(env, progress.attempts[-1]))
                    env.attempt = attempt
                    saved = fork.saved if fork else progress.start
                    await self._attempt(job.agent or self.agent, env, chat, progress, saved, snapshots)
        except Exception as failure:
            if isinstance(error := _first(failure), RunError):
                raise error from None
            log.debug("%s aborted", job.task.id, exc_info=True)
            progress.outcome, progress.attempts = "aborted", []
            progress.reason = str(error) if isinstance(error, SandgymError) else f"{type(error).__name__}: {error}"
        finally:
            if branch:
                branch.tree.offer(job.member, branch.latest)

        for cause, seconds in env.clock.waited.items():
            progress.seconds["agent"] -= seconds
            progress.seconds[cause] += seconds
        if branch:
            progress.seconds["sampling"] -= branch.seconds
            progress.seconds["sandbox"] += branch.seconds
        timings = {**progress.seconds, "total": time.monotonic() - start}
        attempts = [_overall(job.task, steps) for steps in progress.attempts]
        grades = [grade for steps in progress.attempts for grade in steps]
        return Episode(
            id=name,
            task=job.task.id,
            kind=job.task.kind,
            group=job.group,
            split=job.split,
            draw=job.draw,
            step=job.step,
            outcome=progress.outcome,
            reason=progress.reason,
            reward=_mean(attempts).reward if attempts else None,
            step_rewards=tuple(float(grade.reward) for grade in grades),
            attempt_rewards=tuple(attempt.reward for attempt in attempts),
            named_rewards=dict(_mean(attempts).named) if attempts else {},
            grader_output="".join(grade.output for grade in grades),
            retries=retry,
            instructions=tuple(step.instruction for step in job.task.steps),
            turns=tuple(env.turns),
            trajectory=chat.trajectory,
            branch=tuple(branch.path) if branch else (),
            timings={phase: round(seconds, 4) for phase, seconds in timings.items()},
        )

    async def _attempt(
        self, agent: Agent, env: Env, chat: Chat, progress: _Progress, saved: Saved | None, snapshots: AsyncExitStack
    ) -> None:
        progress.attempts.append(grades := list[Grade]())
        try:
            async with env:
                with progress.timing("sandbox"):
                    await (env.restore(saved) if saved else env.reset())
                    # Without a setup, every start is the same anyway.
                    if self.attempts > 1 and env.current.setup and not (env.attempt or saved):
                        progress.start = await env.save(snapshots)
                await self._play(agent, env, chat, progress, saved.seconds_left if saved and saved.turns else None)
        except (GradingError, SandboxError) as broken:
            idle = 0.0
            if isinstance(broken, GradingError):
                with progress.timing("grading"):
                    idle = await self._run_control(env.task, len(grades), isinstance(broken, DownloadError))
            what = "grading" if isinstance(broken, GradingError) else "next step"
            progress.reason = f"the agent broke the {what}: {broken}"
            # Where rewards can be negative, wrecking must not beat doing nothing.
            grades += [Grade(min(0, idle))] * (len(env.task.steps) - len(grades))

    async def _play(self, agent: Agent, env: Env, chat: Chat, progress: _Progress, seconds_left: float | None) -> None:
        """`seconds_left` are those of the first step, where a branch has used some."""
        grades = progress.attempts[-1]
        for index, step in enumerate(env.task.steps):
            if index:
                with progress.timing("sandbox"):
                    await env.begin(index)
            seconds = (None if index else seconds_left) or step.agent_seconds or self.limits.agent_seconds
            try:
                with progress.timing("agent"):
                    async with env.clock.running(seconds):
                        await agent.run(env, chat)
            except* (PolicyLimit, SandboxError) as limits:  # also out of an agent's TaskGroup
                progress.outcome, progress.reason = "policy_limit", str(_first(limits))
            with progress.timing("grading"):
                grades.append(await env.grade())
            if index + 1 < len(env.task.steps) and not grades[-1].reaches(step.min_reward):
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
                await self.graders.packages.fill(key, partial(fill, step))

    async def _grade_untouched(self, task: Task, step: int, *, fill_cache: bool = False) -> float:
        async with Env(task, self.provider, self.limits, self.graders) as control:
            await control.reset()
            for index in range(1, step + 1):
                await control.begin(index, prepare=False)
            return (await control.grade(fill_cache=fill_cache)).reward
