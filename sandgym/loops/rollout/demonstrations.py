"""Demonstrations for SFT: episodes in which known good replies are teacher-forced in place of the policy's.

They run through the real agent and sandbox, so their tokens are those that the policy will meet, and only the ones
that still solve their task are trained.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from sandgym.agents.answer import choose_agent
from sandgym.agents.base import Agent
from sandgym.envs.datasets.taskset import TaskSet, WeightedSource
from sandgym.envs.grading.scripts import SOLUTION, solution_commands
from sandgym.envs.task import Task
from sandgym.errors import ConfigError, PolicyLimit
from sandgym.loops.config import Config
from sandgym.policy.chat import Policy
from sandgym.policy.engine import Completion, Request
from sandgym.policy.rendering.reasoning import split_reasoning
from sandgym.records import Episode, Trajectory
from sandgym.runs.folder import RunFolder
from sandgym.utils.seeds import derive_seed

if TYPE_CHECKING:
    from sandgym.policy.rendering.template import Template


@dataclass(frozen=True)
class _TeacherForcingEngine:
    """Gives fixed replies in turn, with a log-prob of 0 for each token."""

    replies: Sequence[str]
    template: "Template"
    version: int

    async def generate(self, request: Request) -> Completion:
        if request.turn >= len(self.replies):
            raise PolicyLimit("the demonstration ended")
        text = self.replies[request.turn]
        has_markup = split_reasoning(text)[1] != text
        prefix = "" if has_markup else self.template.answer_prefix
        ids = (*self.template.encode(prefix + text), self.template.end_of_turn_id)
        if len(ids) > request.max_tokens:  # trained cut short, it would teach the policy to break off
            raise PolicyLimit(f"a reply of the demonstration has {len(ids)} tokens, more than the limits allow")
        return Completion(ids=ids, logprobs=(0.0,) * len(ids), versions=(self.version,) * len(ids), finish="stop")


def list_finished_replies(trajectory: Trajectory) -> list[str]:
    """List the replies, less those that ended in mid-thought, whose drafts a replay would take for answers."""
    replies = []
    for segment in trajectory.segments:
        if segment.logprobs is None or segment.parent is None:
            continue
        reasoning, answer = split_reasoning(segment.text, trajectory.segments[segment.parent].text)
        if answer or not reasoning:
            replies.append(segment.text)
    return replies


class Demonstrations:
    """The replies to imitate: the tasks' solutions, or a stored run's solved episodes. `tasks` are those with any."""

    def __init__(self, config: Config, agent: Agent, tasks: TaskSet) -> None:
        self._config = config
        self._agent = agent
        self._stored_replies: defaultdict[str, list[list[str]]] = defaultdict(list)  # by task, and then by episode
        self.tasks = tasks if config.demonstrations == "oracle" else self._load_run(config.demonstrations, tasks)
        # Raises now, and not in the middle of the run, if a task has no solution.
        for task in self.tasks.list_split("train", config.groups_per_step, config.seed):
            self._choose_replies(task, draw=0)

    def teacher_force(self, policy: Policy, task: Task, draw: int, version: int) -> Policy:
        """Make a copy of `policy` that gives a demonstration's replies."""
        engine = _TeacherForcingEngine(self._choose_replies(task, draw), policy.template, version)
        return replace(policy, engine=engine)

    def _choose_replies(self, task: Task, draw: int) -> list[str]:
        episodes = self._stored_replies.get(task.id)
        if episodes:
            return episodes[derive_seed(self._config.seed, draw) % len(episodes)]
        return self._solution_replies(task)

    def _solution_replies(self, task: Task) -> list[str]:
        replies = []
        for step in task.steps:
            if step.solution is None:
                raise ConfigError(
                    f"{task.id}: it has no solution to learn from; set demonstrations to a run or to policy"
                )
            step_replies = self._commands_to_replies(solution_commands(step.solution), task)
            replies += step_replies[: self._config.limits.turns_for(task)]
        return replies

    def _commands_to_replies(self, commands: Sequence[str], task: Task) -> list[str]:
        agent = choose_agent(self._agent, task)
        if not hasattr(agent, "replies_for"):
            raise ConfigError(
                f"demonstrations: the agent {self._config.agent.name} needs a method replies_for(commands)"
            )
        return list(agent.replies_for(commands))

    def _episode_replies(self, episode: Episode, task: Task) -> list[str]:
        """Take a stored episode's replies, or write some for the commands of an agent that used no model."""
        replies = list_finished_replies(episode.trajectory)
        if replies:
            return replies
        commands = [turn.action for turn in episode.turns if turn.action]
        if any(SOLUTION in command for command in commands):  # only the oracle has that file
            return self._solution_replies(task)
        return self._commands_to_replies(commands, task)

    def _load_run(self, path: str, tasks: TaskSet) -> TaskSet:
        """Keep the replies of a run's solved episodes on training tasks, and return those tasks."""
        try:
            folder = RunFolder.open(path)
        except ConfigError as error:
            raise ConfigError(f"demonstrations: give oracle, policy or a run folder; {error}") from None
        solved_tasks = {}
        for episode in folder.episodes():
            task = tasks.find_for_training(episode.task) if episode.solved else None
            if task:
                solved_tasks[task.id] = task
                self._stored_replies[task.id].append(self._episode_replies(episode, task))
        if not solved_tasks:
            raise ConfigError(
                f"demonstrations: {path} has no solved episode of these training tasks; run with split=train"
            )
        return TaskSet((WeightedSource(tuple(solved_tasks[name] for name in sorted(solved_tasks))),))
