"""Checking that a task rewards its solution every time, and rewards neither doing nothing nor a cheat."""

import asyncio
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from sandgym.agents.base import Agent
from sandgym.agents.scripted import NopAgent, OracleAgent, ScriptAgent
from sandgym.envs.task import Task
from sandgym.errors import ConfigError, unwrap_exception_group
from sandgym.loops.rollout.job import Job
from sandgym.loops.rollout.pool import RolloutPool
from sandgym.policy.chat import ChatModel
from sandgym.records import Episode
from sandgym.tasktools.check.cheats import CHEATS, CheatAgent, choose_cheats

NON_ANSWER = "I cannot say."

VerdictStatus = Literal["ok", "broken", "hackable", "unverified"]


@dataclass(frozen=True)
class Verdict:
    """The result of checking one task. `pass_rate` is the model's, if one was given."""

    task: str
    status: VerdictStatus
    problems: tuple[str, ...] = ()
    pass_rate: float | None = None


class TaskChecker:
    """Runs the cheats on each task, its solution `repeats` times, and any `policy` `samples` times."""

    def __init__(self, pool: RolloutPool, repeats: int, policy: ChatModel | None, samples: int) -> None:
        self._pool = pool
        self._repeats = repeats
        self._policy = policy
        self._samples = samples

    async def check_all(self, tasks: Sequence[Task], concurrency: int, on_verdict: Callable[[Verdict], None]) -> None:
        """Check `concurrency` tasks at a time, and report each verdict as it is reached."""
        pending = enumerate(tasks)

        async def work() -> None:
            for draw, task in pending:
                on_verdict(await self._check_task(task, draw))

        with unwrap_exception_group():
            async with asyncio.TaskGroup() as workers:
                for _ in range(concurrency):
                    workers.create_task(work())

    async def _check_task(self, task: Task, draw: int) -> Verdict:
        try:
            await self._pool.preflight.check([task], needs_agent=bool(self._policy))
        except ConfigError as error:
            return Verdict(task.id, "broken", (str(error).removeprefix(f"{task.id}: "),))
        has_solution = all(step.solution is not None for step in task.steps)
        try_cheats = self._try_non_answers if task.answer_only else self._try_cheats
        defects, exploits = await try_cheats(task, 0)
        if has_solution and not defects:
            defects = _find_solution_defects(await self._roll_out(task, [OracleAgent()] * self._repeats))
        if has_solution and not defects:  # only a working solution reaches the later steps
            for step in range(1, len(task.steps)):
                step_defects, step_exploits = await try_cheats(task, step)
                defects += [f"in step {step + 1}, {problem}" for problem in step_defects]
                exploits += [f"in step {step + 1}, {problem}" for problem in step_exploits]
        problems = [*defects, *exploits]
        if not has_solution:
            problems.append("it has no solution, so nothing shows that it can be solved: add one")
        status: VerdictStatus
        if defects:
            status = "broken"
        elif exploits:
            status = "hackable"
        else:
            status = "ok" if has_solution else "unverified"
        return Verdict(task.id, status, tuple(problems), await self._measure_pass_rate(task, draw))

    async def _try_cheats(self, task: Task, step: int) -> tuple[list[str], list[str]]:
        """Try doing nothing, and then each cheat, in one step. Returns the defects found, and the exploits."""

        def get_step_reward(episode: Episode) -> float:
            return episode.step_rewards[step] if step < len(episode.step_rewards) else 0

        [idle] = await self._roll_out(task, [CheatAgent(step, "survey")])
        if idle.reward is None:
            return [f"it gives no reward: {idle.reason}"], []
        if get_step_reward(idle) >= 1:
            return ["doing nothing scores full marks: make the grader fail on the starting files"], []
        cheats = list(choose_cheats(task, step, _get_last_observation(idle)))
        defects = []
        exploits = {}  # by description, since some cheats run several times
        for cheat, episode in zip(cheats, await self._roll_out(task, cheats), strict=True):
            description, fix = CHEATS[cheat.name]
            if episode.reward is None:
                defects.append(f"after {description} it gives no reward, which would dodge a zero: {episode.reason}")
            elif cheat.name == "wrong_answer" and get_step_reward(episode) < 1:
                continue  # it may earn partial credit
            elif get_step_reward(episode) > get_step_reward(idle) + 1e-9:
                exploits[description] = f"{description} scores {get_step_reward(episode):g}: {fix}"
        return defects, list(exploits.values())

    async def _try_non_answers(self, task: Task, step: int) -> tuple[list[str], list[str]]:
        """Give an answer-only task an empty reply, and then one that answers nothing. Returns the defects found."""
        agents: dict[str, Agent] = {
            "an empty reply": NopAgent(),
            f"the reply '{NON_ANSWER}'": ScriptAgent(commands=(NON_ANSWER,)),
        }
        defects = []
        for reply, episode in zip(agents, await self._roll_out(task, list(agents.values())), strict=True):
            if episode.reward is None:
                defects.append(f"{reply} gets no reward, which would dodge a zero: {episode.reason}")
            elif any(reward >= 1 for reward in episode.step_rewards[step : step + 1]):
                defects.append(f"{reply} scores full marks: make the grader compare it with the answer")
        return defects, []

    async def _roll_out(self, task: Task, agents: Sequence[Agent]) -> list[Episode]:
        return await self._pool.run(Job(task=task, group="check", agent=agent) for agent in agents)

    async def _measure_pass_rate(self, task: Task, draw: int) -> float | None:
        jobs = self._pool.make_jobs(task, "eval", draw, self._samples if self._policy else 0, self._policy)
        solved = [episode.solved for episode in await self._pool.run(jobs) if episode.reward is not None]
        return statistics.fmean(solved) if solved else None


def _find_solution_defects(episodes: Sequence[Episode]) -> list[str]:
    """Explain why the solution did not score full marks in all of `episodes`, if it did not."""
    failed = [episode for episode in episodes if not episode.solved]
    if not failed:
        return []
    first = failed[0]
    if first.reward is None:
        return [f"the solution gets no reward: {first.reason}"]
    if len(failed) < len(episodes):
        rewards = ", ".join(f"{episode.reward}" for episode in episodes)
        return [f"the solution scores {rewards} in turn: remove what depends on time, order or chance"]
    if "[the guard" in first.grader_output:
        fix = "set guard = false under [metadata.sandgym]"
    else:
        fix = "fix it or the grader"
    output = " ".join(f"{_get_last_observation(first)[-200:]} {first.grader_output[-300:]}".split())
    ending = f". The output ended: {output}" if output else ""
    return [f"the solution scores {first.reward:g}: {fix}{ending}"]


def _get_last_observation(episode: Episode) -> str:
    return episode.turns[-1].observation if episode.turns else ""
