"""Demonstrations for SFT and DPO: episodes in which known replies are teacher-forced in place of the policy's.

There are two ways to get the tokens that the policy would meet:

    rendered   A stored episode's transcript is written in the policy's format. Nothing runs, and its reward stands.
    replayed   The replies go through the real agent and sandbox, and are graded anew. Solutions always are.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from sandgym.agents.answer import choose_agent
from sandgym.agents.base import Agent
from sandgym.envs.datasets.taskset import TaskSet, WeightedSource
from sandgym.envs.grading.scripts import SOLUTION, solution_commands
from sandgym.envs.task import Task
from sandgym.errors import ConfigError, EngineError, PolicyLimit
from sandgym.loops.config import Config
from sandgym.loops.rollout.job import Job
from sandgym.loops.rollout.pool import RolloutPool
from sandgym.loops.rollout.stored_episodes import StoredEpisodes
from sandgym.policy.chat import Policy
from sandgym.policy.teacher_forcing import KnownReply, force_replies, read_replies, render_trajectory
from sandgym.records import Episode, Message, Trajectory

Replies = list[KnownReply | str]


class Demonstrations:
    """What a phase learns from: the tasks' solutions, or a stored run's episodes. `tasks` are those with any."""

    def __init__(self, config: Config, agents: Sequence[Agent], tasks: TaskSet) -> None:
        self._config = config
        self._agent = agents[0]
        self._stored = StoredEpisodes(config, tasks) if config.demonstrations.is_stored_run else None
        self.tasks = tasks
        if self._stored:
            self.tasks = replace(tasks, sources=(WeightedSource(tuple(self._stored.tasks.values())),), held_out=0)
        if not self.needs_sandboxes:
            return
        if len(agents) > 1:
            raise ConfigError(
                "agent: demonstrations are replayed by one agent, so a list cannot warm up; do that first"
            )
        if config.attempts > 1:
            raise ConfigError("attempts: a demonstration has only one; warm up in a run of its own")
        if config.changed("dpo.rank_by"):
            raise ConfigError("dpo.rank_by: replayed episodes have only a task reward; set demonstrations.replay=false")
        # Raises now, and not in the middle of the run, if a task has no solution.
        for task in self.tasks.list_split("train", config.groups_per_step, config.seed):
            if self.is_replayed(task.id):
                self._choose_replies(task, draw=0)

    @property
    def needs_sandboxes(self) -> bool:
        return self._stored is None or bool(self._stored.replayed_tasks)

    def is_replayed(self, task_id: str) -> bool:
        return self._stored is None or task_id in self._stored.replayed_tasks

    async def run(
        self, jobs: Sequence[Job], policy: Policy, pool: RolloutPool, on_episode: Callable[[Episode], None]
    ) -> list[Episode]:
        """Give each of a group's jobs one of its task's demonstrations. Jobs that are left over do not run."""
        first = jobs[0]
        if not self.is_replayed(first.task.id):
            episodes = await self._render(jobs, policy)
            for episode in episodes:
                on_episode(episode)
            return episodes
        forced = [
            # Reward functions' scores would be neither trained nor the policy's.
            replace(job, policy=force_replies(policy, replies, job.step), uses_reward_functions=False)
            for job, replies in zip(jobs, self._choose_replies(first.task, first.draw), strict=False)
        ]
        return await pool.run(forced, on_episode)

    async def _render(self, jobs: Sequence[Job], policy: Policy) -> list[Episode]:
        """Make a group's episodes from stored transcripts. One that the policy cannot take counts as aborted."""
        assert self._stored
        first = jobs[0]
        with_reasoning = self._config.demonstrations.reasoning
        episodes = []
        for job, stored in zip(jobs, self._stored.choose(first.task.id, first.draw), strict=False):
            episode = replace(
                stored, id=job.id, group=job.group, split=job.split, draw=job.draw, step=job.step, branch=(), timings={}
            )
            try:
                trajectory = await render_trajectory(
                    policy, self._config.limits, stored.trajectory, job.step, with_reasoning=with_reasoning
                )
            except (PolicyLimit, EngineError) as error:
                reason = "it is longer than limits.context" if str(error) == "context" else str(error)
                episode = episode.as_aborted(f"the stored episode {stored.id} does not fit this run: {reason}")
                episodes.append(replace(episode, trajectory=Trajectory(), turns=()))
            else:
                episodes.append(replace(episode, trajectory=trajectory))
        return episodes

    def _choose_replies(self, task: Task, draw: int) -> list[Replies]:
        if self._stored:
            return [self._episode_replies(episode, task) for episode in self._stored.choose(task.id, draw)]
        return [self._solution_replies(task)]

    def _solution_replies(self, task: Task) -> Replies:
        replies = []
        for step in task.steps:
            if step.solution is None:
                raise ConfigError(
                    f"{task.id}: it has no solution to learn from; set demonstrations to a run or to policy"
                )
            step_replies = self._commands_to_replies(solution_commands(step.solution), task)
            replies += step_replies[: self._config.limits.turns_for(task)]
        return replies

    def _commands_to_replies(self, commands: Sequence[str], task: Task) -> Replies:
        agent = choose_agent(self._agent, task)
        if not hasattr(agent, "replies_for"):
            raise ConfigError(
                f"demonstrations: the agent {self._config.agent.name} needs a method replies_for(commands)"
            )
        return [KnownReply(reply) if isinstance(reply, Message) else reply for reply in agent.replies_for(commands)]

    def _episode_replies(self, episode: Episode, task: Task) -> Replies:
        """Take a stored episode's replies, or write some for the commands of an agent that used no model."""
        if episode.trajectory.replies:
            replies = read_replies(episode.trajectory, with_reasoning=self._config.demonstrations.reasoning)
            # One that was cut off before its answer did nothing, and would only spend a turn.
            return [reply for reply in replies if reply.message.content or reply.message.tool_calls or not reply.cut]
        commands = [turn.action for turn in episode.turns if turn.action]
        if any(SOLUTION in command for command in commands):  # only the oracle has that file
            return self._solution_replies(task)
        return self._commands_to_replies(commands, task)
