"""The episode loop: open a sandbox, let the agent act, grade its work, and add the reward functions' scores.

An episode ends in one of three outcomes:

    ok            The agent finished. It is graded.
    policy_limit  The agent ran out of turns, tokens or time. It is graded as it stands.
    aborted       Something other than the agent failed. It has no reward, and is retried.

The loops nest: retries of an aborted episode, `attempts` at the task within one conversation, and the task's steps.
Most episodes have one of each. The agent runs its own loop of turns: it samples replies from `chat`, which records
the exact tokens, and runs commands in `env`, which records the turns.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from dataclasses import dataclass, field, replace

from sandgym.agents.answer import choose_agent
from sandgym.agents.base import Agent
from sandgym.envs.answer_env import AnswerEnv
from sandgym.envs.coplayers import ReplyFunction
from sandgym.envs.env import Env, EnvSnapshot
from sandgym.envs.grading.controls import Controls
from sandgym.envs.grading.graders import Grade, Graders
from sandgym.envs.limits import Limits
from sandgym.envs.task import Task
from sandgym.envs.task_checksum import TaskChecksums
from sandgym.errors import (
    AgentBrokeSandbox,
    EpisodeAborted,
    ImageError,
    PolicyLimit,
    RunError,
    SandboxError,
    as_provider_error,
    error_message,
    first_error,
)
from sandgym.loops.rollout.branching import BranchEngine, Fork
from sandgym.loops.rollout.job import EpisodeState, Job
from sandgym.policy.chat import Chat, Policy
from sandgym.providers.base import Provider
from sandgym.providers.quota import Quota
from sandgym.records import Episode
from sandgym.rewards.scorer import RewardScorer
from sandgym.utils.user_code import containing_exits

log = logging.getLogger(__name__)


@dataclass
class EpisodeRunner:
    """Turns a job, which is a task with a policy and a seed, into an `Episode`. One runner serves many at once."""

    agent: Agent
    provider: Provider
    quota: Quota
    limits: Limits
    retries: int
    graders: Graders = field(default_factory=Graders)
    attempts: int = 1
    records_diffs: bool = False
    scorer: RewardScorer | None = None
    concurrency: AbstractAsyncContextManager[object] = field(default_factory=nullcontext)
    reply_function_for: Callable[[int], ReplyFunction] | None = None  # the co-players' model, by seed

    def __post_init__(self) -> None:
        # When grading fails, these grade an untouched sandbox too, to tell whether the agent is to blame.
        self._controls = Controls(self._make_env, self.graders.packages)
        self._checksums = TaskChecksums()

    async def close(self) -> None:
        await self._controls.close()

    async def run(self, job: Job, is_cancelled: Callable[[], bool] = lambda: False) -> Episode:
        """Run one episode, and retry it if it aborts. Only a RunError, which ends the whole run, is raised."""
        # In a branched group, an episode may start from a snapshot part-way through another. That is its fork.
        fork = await job.tree.wait_for_fork(job.member) if job.tree else None
        for retry in range(self.retries + 1):
            episode = await self._try_once(job, retry, fork)
            if episode.outcome != "aborted":
                break
            if is_cancelled():  # an error in the clean-up can hide a cancellation
                raise asyncio.CancelledError
            if episode.reason.startswith(ImageError.PREFIX):  # it has been logged, and would only fail again
                break
            action = "retrying" if retry < self.retries else "giving up"
            log.warning("%s aborted after %d turns, %s: %s", job.task.id, len(episode.turns), action, episode.reason)
            fork = None  # what the agent left in a snapshot must not keep it from its grade
        return episode

    async def _try_once(self, job: Job, retry: int, fork: Fork | None) -> Episode:
        async with self.concurrency:
            state = self._new_state(job, retry, fork)
            try:
                with containing_exits():  # a sys.exit in user code aborts this episode only
                    await self._run_attempts(state, fork.snapshot if fork else None)
            except Exception as failure:
                error = first_error(failure)
                if isinstance(error, RunError) and not isinstance(error, EpisodeAborted):
                    raise error from None
                log.debug("%s aborted", job.task.id, exc_info=True)
                state.abort(error)
            finally:
                if state.branch:
                    state.branch.release_waiting_episodes()
        # Its task reward is the mean over attempts of each one's combined steps.
        episode = state.to_episode(await self._checksums.compute(job.task))
        if episode.reward is None or not (self.scorer and job.uses_reward_functions):
            return episode
        # The sandbox and its quota slot are free by now, so a slow judge holds up no other episode.
        try:
            return await self.scorer.score_episode(episode, job.task)
        except EpisodeAborted as error:
            return episode.as_aborted(error_message(error))

    async def _run_attempts(self, state: EpisodeState, snapshot: EnvSnapshot | None) -> None:
        """Wait for the quota, and then run each attempt in a sandbox of its own, from `snapshot` if there is one."""
        env = state.env
        slot = self.quota.slot() if env.task.specs else nullcontext()
        async with slot, AsyncExitStack() as snapshots:
            state.seconds["quota"] = time.monotonic() - state.started
            with state.timing("sandbox"):
                for spec in env.task.specs:
                    await self.provider.fetch_image(spec)
            with state.timing("grading"):
                await self._controls.fill_package_cache(env)
            for attempt in range(self.attempts):
                state.begin_attempt()
                try:
                    async with env:  # the sandbox ends with this block
                        with state.timing("sandbox"), as_provider_error():
                            await (env.restore(snapshot) if snapshot else env.reset())
                            # A task's setup may come out differently each time, so later attempts copy the first's.
                            if attempt == 0 and self.attempts > 1 and env.current_step.setup:
                                snapshot = await env.save(snapshots)
                        await self._run_steps(state, snapshot.seconds_left if snapshot and snapshot.turns else None)
                except AgentBrokeSandbox as error:
                    _score_remaining_steps(state, error)

    async def _run_steps(self, state: EpisodeState, seconds_left: float | None) -> None:
        """Run the agent on each of the task's steps, and grade each.

        `seconds_left` is the first step's time limit, where the turns before a fork have used some.
        """
        env = state.env
        agent = choose_agent(state.job.agent or self.agent, env.task)
        for index, step in enumerate(env.task.steps):
            seconds = step.agent_seconds or self.limits.agent_seconds
            if index == 0:
                seconds = seconds_left or seconds
            else:
                with state.timing("sandbox"):
                    await self._controls.begin_step(env, index)

            if self.records_diffs:
                with state.timing("sandbox"):
                    await env.note_starting_files()
            state.step_starts.append(len(state.chat.trajectory.segments))
            try:
                with state.timing("agent"):
                    async with env.clock.running(seconds):
                        await agent.run(env, state.chat)
            except* (PolicyLimit, SandboxError) as limits:  # also out of an agent's TaskGroup
                state.outcome = "policy_limit"
                state.reason = str(first_error(limits))

            with state.timing("sandbox"):
                state.step_diffs.append(await env.describe_changes())
            with state.timing("grading"):
                grade = await self._controls.grade(env)  # raises AgentBrokeSandbox if the agent is why it fails
            state.step_grades.append(grade)
            is_last_step = index == len(env.task.steps) - 1
            if not is_last_step and not grade.meets_minimum(step.min_reward):
                state.reason = f"step {index + 1} is below its min_reward"
                break

    def _make_env(self, task: Task, reply_function: ReplyFunction | None = None) -> Env:
        env_class = AnswerEnv if task.answer_only else Env
        return env_class(task, self.provider, self.limits, self.graders, reply_function)

    def _new_state(self, job: Job, retry: int, fork: Fork | None) -> EpisodeState:
        """Make the env and the chat of one try at `job`."""
        coplayer_reply = self.reply_function_for(job.seed) if self.reply_function_for else None
        env = self._make_env(job.task, reply_function=coplayer_reply)
        policy = job.policy
        branch = None
        if job.tree and isinstance(policy, Policy):
            name = f"{job.id}.{retry}" if retry else job.id
            branch = BranchEngine(policy.engine, env, job.tree, job.member, name, fork)
            policy = replace(policy, engine=branch)
        make_chat = policy.chat if policy else Chat  # a scripted agent has no policy
        chat = make_chat(self.limits, env.clock, job.seed)
        env.latest_reply = chat.latest_reply
        return EpisodeState(job, retry, env, chat, branch)


def _score_remaining_steps(state: EpisodeState, error: AgentBrokeSandbox) -> None:
    """Give 0 for the step that the agent broke, and for those after it. An abort would let it dodge that."""
    state.reason = str(error)
    remaining_steps = len(state.job.task.steps) - len(state.step_grades)
    # Where rewards can be negative, breaking the sandbox must not beat doing nothing.
    state.step_grades.extend([Grade(min(0, error.idle_reward))] * remaining_steps)
