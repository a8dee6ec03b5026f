"""An episode before it runs, `Job`, and while it runs, `EpisodeState`."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from sandgym.agents.base import Agent
from sandgym.envs.env import Env
from sandgym.envs.grading.graders import Grade
from sandgym.envs.task import Task
from sandgym.errors import error_message
from sandgym.loops.rollout.branching import BranchEngine, BranchTree
from sandgym.policy.chat import Chat, ChatModel
from sandgym.records import Episode, Outcome


@dataclass(frozen=True, kw_only=True)
class Job:
    """An episode to run: member `member` of `group`. `step` is the policy version when it starts."""

    task: Task
    group: str
    draw: int = 0
    member: int = 0
    group_size: int = 1
    seed: int = 0
    split: str = "eval"
    step: int = 0
    policy: ChatModel | None = None
    agent: Agent | None = None  # in place of the run's
    agent_name: str = ""  # in a run that mixes agents
    tree: BranchTree | None = None
    uses_reward_functions: bool = True

    @property
    def id(self) -> str:
        return f"{self.group}-{self.member}"


@dataclass
class EpisodeState:
    """What is known so far of one try at a job."""

    job: Job
    retry: int
    env: Env
    chat: Chat
    branch: BranchEngine | None
    outcome: Outcome = "ok"
    reason: str = "done"
    grades: list[list[Grade]] = field(default_factory=list)  # by attempt, and then by step
    step_starts: list[int] = field(default_factory=list)
    step_diffs: list[str | None] = field(default_factory=list)  # of the current attempt
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    started: float = field(default_factory=time.monotonic)

    @property
    def step_grades(self) -> list[Grade]:
        """The grades of the current attempt."""
        return self.grades[-1]

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Add the block's duration to the episode's timings."""
        started = time.monotonic()
        try:
            yield
        finally:
            self.seconds[phase] += time.monotonic() - started

    def abort(self, error: Exception) -> None:
        self.outcome = "aborted"
        self.reason = error_message(error)
        self.grades = []

    def begin_attempt(self) -> None:
        """Start the next attempt. The agent is told its last score, as the grader's output could leak the tests."""
        env = self.env
        if self.grades:
            last_output = env.turns[-1].observation.strip() if env.has_acted else ""
            score = f"Attempt {env.attempt + 1} scored {self._attempt_grade(self.step_grades).reward:.3g}."
            message = f"{last_output}\n\n{score} Everything is back as it was at the start. Try again."
            self.chat.start_next_attempt(message.lstrip())
        env.attempt = len(self.grades)
        self.grades.append([])
        self.step_diffs = []

    def to_episode(self, task_checksum: str) -> Episode:
        """Make the final record. Its reward is the mean over attempts."""
        job = self.job
        attempt_grades = [self._attempt_grade(steps) for steps in self.grades]
        all_grades = [grade for steps in self.grades for grade in steps]
        overall = _mean_grade(attempt_grades) if attempt_grades else None
        patch = all_grades[-1].patch if all_grades else None
        return Episode(
            id=job.id,
            task=job.task.id,
            task_digest=job.task.digest(),
            task_checksum=task_checksum,
            kind=job.task.kind,
            group=job.group,
            split=job.split,
            draw=job.draw,
            step=job.step,
            outcome=self.outcome,
            reason=self.reason,
            reward=overall.reward if overall else None,
            step_rewards=tuple(float(grade.reward) for grade in all_grades),
            step_starts=tuple(self.step_starts) if len(job.task.steps) > 1 else (),
            attempt_rewards=tuple(grade.reward for grade in attempt_grades),
            named_rewards=dict(overall.named) if overall else {},
            tampering=tuple(dict.fromkeys(self.env.tampering)),
            refused_hosts=self.env.refused_hosts,
            grader_output="".join(grade.output for grade in all_grades),
            patch=patch,
            diff=self._join_diffs() if patch is None else None,
            agent=job.agent_name,
            retries=self.retry,
            instructions=tuple(step.instruction for step in job.task.steps),
            turns=tuple(self.env.turns),
            trajectory=self.chat.trajectory,
            branch=tuple(self.branch.spans) if self.branch else (),
            timings=self._timings(),
        )

    def _join_diffs(self) -> str | None:
        if all(diff is None for diff in self.step_diffs):
            return None
        if len(self.job.task.steps) == 1:
            return self.step_diffs[0]
        diffs = ["[not recorded]\n" if diff is None else diff for diff in self.step_diffs]
        return "".join(f"[step {number}]\n{diff}" for number, diff in enumerate(diffs, 1) if diff)

    def _attempt_grade(self, step_grades: Sequence[Grade]) -> Grade:
        return _mean_grade(step_grades[-1:] if self.job.task.reward_strategy == "final" else step_grades)

    def _timings(self) -> dict[str, float]:
        """Seconds by phase, with the agent's waits and the snapshots booked to their own causes."""
        seconds = self.seconds.copy()
        for cause, waited in self.env.clock.waited.items():
            seconds["agent"] -= waited
            seconds[cause] += waited
        if self.branch:
            seconds["sampling"] -= self.branch.snapshot_seconds
            seconds["sandbox"] += self.branch.snapshot_seconds
        seconds["total"] = time.monotonic() - self.started
        return {phase: round(spent, 4) for phase, spent in seconds.items()}


def _mean_grade(grades: Sequence[Grade]) -> Grade:
    """Average the reward and each named reward. A name that one grade lacks counts as 0 there."""
    names = dict.fromkeys(name for grade in grades for name in grade.named)
    named = {name: statistics.fmean(grade.named.get(name, 0) for grade in grades) for name in names}
    return Grade(statistics.fmean(grade.reward for grade in grades), named=named)
