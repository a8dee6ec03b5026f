"""Running a recorded episode's commands again."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from sandgym.agents import PROGRAM_AGENTS
from sandgym.agents.scripted import OracleAgent
from sandgym.envs.env import Env
from sandgym.envs.task import Task
from sandgym.errors import ConfigError
from sandgym.loops.config import UNLIMITED_ABORTS, Config
from sandgym.loops.config_sections import AgentChoice, CoPlayers
from sandgym.loops.rollout.pool import RolloutPool
from sandgym.policy.chat import Chat
from sandgym.records import Episode

EnvVisitor = Callable[[Env], Awaitable[None]]


@dataclass(frozen=True)
class _ReplayAgent:
    """Runs the commands that an episode recorded for the current attempt and step."""

    episode: Episode
    is_oracle: bool  # its recorded commands need the solution's files, so the oracle itself runs again
    visit: EnvVisitor | None
    uses_model = False

    async def run(self, env: Env, chat: Chat) -> None:
        turns = self.episode.turns
        position = (env.attempt, env.step_number)
        last_position = (turns[-1].attempt, turns[-1].step) if turns else (0, 0)
        try:
            if self.is_oracle:
                await OracleAgent().run(env, chat)
            else:
                for turn in turns:
                    was_run = turn.exit_code is not None or env.task.answer_only  # a reply has no exit code
                    if (turn.attempt, turn.step) == position and turn.action is not None and was_run:
                        await env.step(turn.action)
        finally:
            if self.visit and position == last_position:
                with env.clock.paused("sampling"):
                    await self.visit(env)


async def replay(config: Config, episode: Episode, visit: EnvVisitor | None = None) -> Episode:
    """Run an episode's commands in a fresh sandbox, and return the new episode.

    `visit` is called with the environment after the last command, and before the grading.
    """
    agent_name = episode.agent or config.agent.name
    if agent_name.partition("#")[0] in PROGRAM_AGENTS:
        raise ConfigError(f"--replay: the {agent_name} agent runs commands by itself, so they are not on record")
    task = _find_task(config, episode)
    if not task:
        raise ConfigError(f"--replay: the run's tasks no longer hold '{episode.task}'; start from where the run did")
    if episode.instructions != tuple(step.instruction for step in task.steps):
        raise ConfigError(f"--replay: the task '{episode.task}' has changed since this episode")
    overrides = {
        "agent": AgentChoice(name="nop"),
        "coplayers": CoPlayers(enabled=False),
        "branching": (),
        "rewards": (),  # a replay has no replies to score
        "retries": 0,
        "max_aborts": UNLIMITED_ABORTS,
    }
    async with RolloutPool(config.model_copy(update=overrides)) as pool:
        await pool.prepare([task], 1)
        [job] = pool.make_jobs(task, episode.split, episode.draw, 1, None, episode.step)
        agent = _ReplayAgent(episode, agent_name == "oracle", visit)
        [replayed] = await pool.run([replace(job, agent=agent)])
    return replayed


def _find_task(config: Config, episode: Episode) -> Task | None:
    """Find an episode's task. An evaluation episode's is looked for in `eval.tasks` first."""
    task = None
    if episode.split == "eval" and config.eval.tasks:
        task = config.task_set(config.eval.tasks).find(episode.task)
    return task or config.task_set().find(episode.task)
