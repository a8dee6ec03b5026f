"""Tasks as a Gymnasium environment. The caller takes the agent's place in the ordinary episode loop."""

import asyncio
import threading
import weakref
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any, TypeVar

import gymnasium

from sandgym.envs.coplayers import ASK, SUBMIT
from sandgym.envs.env import Env
from sandgym.envs.task import Task
from sandgym.errors import ConfigError, EpisodeAborted, PolicyLimit
from sandgym.integrations.gymnasium.spaces import AnyText
from sandgym.loops.config import UNLIMITED_ABORTS, Config, ConfigSource, get_fixed_task_limit, load_config
from sandgym.loops.rollout.pool import RolloutPool
from sandgym.policy.chat import Chat
from sandgym.providers.quota import Quota
from sandgym.records import Episode, Turn

T = TypeVar("T")
Info = dict[str, Any]


class _QueueAgent:
    """An agent that hands each observation to the caller, and waits for an action."""

    uses_model = False

    def __init__(self) -> None:
        self.actions = asyncio.Queue[str]()
        self.observations = asyncio.Queue[Turn]()
        self.task_step = 0

    async def run(self, env: Env, chat: Chat) -> None:
        # If the last step ran out of turns, the caller has not seen its last output yet.
        unseen_output = env.turns[-1].observation if env.turns else ""
        turn = Turn(None, unseen_output + env.instruction, None)
        self.task_step = env.step_number
        while env.turns_left:
            self.observations.put_nowait(turn)
            with env.clock.paused("sampling"):
                action = await self.actions.get()
            if action.strip() == SUBMIT:
                objection = await env.submit()
                if not objection:
                    return
                turn = objection
            elif env.has_user and action.startswith(f"{ASK} "):
                turn = await env.ask(action.removeprefix(f"{ASK} "))
            else:
                turn = await env.step(action)
        raise PolicyLimit("turns")


class _Driver:
    """Runs episodes on an event loop and thread of its own, so that the caller may be inside a running loop."""

    def __init__(self, config: Config, quota: Quota | None) -> None:
        self._pool = RolloutPool(config, quota)
        self._rollout: asyncio.Task[list[Episode]] | None = None
        self.agent = _QueueAgent()
        self._is_prepared = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="sandgym-env", daemon=True)
        self._thread.start()

    def run_blocking(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the driver's loop, and wait for its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def start_episode(self, task: Task) -> Turn | Episode:
        """Replace any episode in progress with a new one. Return its first observation, or the episode if it ended."""
        await self._cancel_episode()
        await self._pool.preflight.check([task])
        if not self._is_prepared:
            await self._pool.prepare([task], 1)
            self._is_prepared = True
        self.agent = _QueueAgent()
        [job] = self._pool.make_jobs(task, "eval", 0, 1, None)
        self._rollout = asyncio.create_task(self._pool.run([replace(job, group="gym", agent=self.agent)]))
        return await self.advance(None)

    async def advance(self, action: str | None) -> Turn | Episode:
        """Send `action`, if there is one. Return the next observation, or the episode if it ended."""
        assert self._rollout
        if action is not None:
            self.agent.actions.put_nowait(action)
        next_observation = asyncio.create_task(self.agent.observations.get())
        await asyncio.wait([next_observation, self._rollout], return_when=asyncio.FIRST_COMPLETED)
        next_observation.cancel()
        return self._rollout.result()[0] if self._rollout.done() else next_observation.result()

    async def _cancel_episode(self) -> None:
        if self._rollout:
            self._rollout.cancel()
            await asyncio.gather(self._rollout, return_exceptions=True)

    def close(self) -> None:
        """End any episode in progress, close the pool, and stop the thread."""

        async def close_pool() -> None:
            await self._cancel_episode()
            await self._pool.__aexit__()

        if threading.current_thread() is not self._thread and self._thread.is_alive():
            self.run_blocking(close_pool())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()


class TaskEnv(gymnasium.Env[str, str]):
    """The environment behind `sandgym:Task-v0`. An action is a shell command, or `submit`.

    `settings` are config keys, and `split` is `train` unless given.
    """

    metadata = {"render_modes": ["ansi", "human"], "render_fps": 1}  # noqa: RUF012

    def __init__(
        self,
        task: Any = None,
        *,
        config: ConfigSource = None,
        render_mode: str | None = None,
        quota: Quota | None = None,
        **settings: Any,
    ) -> None:
        if render_mode not in (None, "ansi", "human"):
            raise ConfigError(f"render_mode: choose ansi or human, not '{render_mode}'")
        # Nothing is retried: the caller has already seen the failed episode's start.
        overrides = {"split": "train", **settings, "retries": 0, "max_aborts": UNLIMITED_ABORTS}
        if task:
            overrides["tasks"] = task
        self._config = load_config(config, overrides)
        self._quota = quota
        if self._config.scores_groups:
            raise ConfigError("rewards: a Gymnasium environment plays one episode at a time, and has no group to score")
        self._tasks = self._config.task_set()
        self.render_mode = render_mode
        self.observation_space = AnyText()
        self.action_space = AnyText()
        self._driver: _Driver | None = None  # made late, since a vector env forks
        self._task: Task | None = None  # set while an episode is in progress
        self._transcript: list[str] = []

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[str, Info]:
        """Start an episode in a fresh sandbox, and return its instruction. `options={"task": ID}` picks the task."""
        super().reset(seed=seed)
        task = self._pick_task((options or {}).get("task"))
        self._task = None
        if not self._driver:
            self._driver = _Driver(self._config, self._quota)
            self._finalizer = weakref.finalize(self, self._driver.close)
        first = self._driver.run_blocking(self._driver.start_episode(task))
        if isinstance(first, Episode):
            raise EpisodeAborted(f"{task.id}: {first.reason}")
        self._task = task
        self._transcript = []
        self._add_to_transcript(first.observation)
        return first.observation, {"task": task.id}

    def step(self, action: str) -> tuple[str, float, bool, bool, Info]:
        """Take an action. `submit` terminates the episode, a limit truncates it, and only then is there a reward."""
        if not (self._task and self._driver):
            raise gymnasium.error.ResetNeeded("no episode is in progress; call reset()")
        if not isinstance(action, str):
            raise TypeError(f"an action is a shell command in a str, not {type(action).__name__}")
        task = self._task
        self._task = None  # until the result is in, since an interrupt would leave the episode out of sync
        result = self._driver.run_blocking(self._driver.advance(str(action)))
        if isinstance(result, Turn):
            self._task = task
            self._add_to_transcript(f"$ {action}\n{result.observation}")
            info = _make_info(task, result) | {"step": self._driver.agent.task_step}
            return result.observation, 0.0, False, False, info
        if result.reward is None:
            raise EpisodeAborted(f"{task.id}: {result.reason}")
        last_turn = result.turns[-1] if result.turns else Turn(None, "", None)
        self._add_to_transcript(f"$ {action}\n{last_turn.observation}[reward {result.reward:g}]")
        submitted = action.strip() == SUBMIT
        info = _make_info(task, last_turn) | {"outcome": result.outcome, "reason": result.reason}
        return last_turn.observation, result.reward, submitted, not submitted, info

    def render(self) -> Any:
        """Return the episode's transcript in `ansi` mode. In `human` mode it has been printed already."""
        return "\n".join(self._transcript) if self.render_mode == "ansi" else None

    def close(self) -> None:
        """End any episode in progress, and release its sandbox."""
        if self._driver:
            self._finalizer()
        self._driver = self._task = None

    def _pick_task(self, task_id: str | None) -> Task:
        """Return the task with that id, or with no id, a random one from the config's split."""
        draw = int(self.np_random.integers(2**31))
        if task_id is None and self._config.split == "train":
            return self._tasks.draw(draw, self._config.seed)
        if task_id:
            task = self._tasks.find(task_id)
        else:
            held_out = self._tasks.list_split("eval", self._config.count, limit=get_fixed_task_limit(self._config))
            task = held_out[draw % len(held_out)] if held_out else None
        if not task:
            raise ConfigError(f"there is no task {task_id or 'held out'}; see `sandgym tasks list`")
        return task

    def _add_to_transcript(self, text: str) -> None:
        self._transcript.append(text.rstrip("\n"))
        if self.render_mode == "human":
            print("".join(c if c.isprintable() or c in "\n\t" else "?" for c in self._transcript[-1]))


def _make_info(task: Task, turn: Turn) -> Info:
    """Return a step's info. A missing exit code is left out, as a vector env gathers each key into a typed array."""
    return {"task": task.id} | ({} if turn.exit_code is None else {"exit_code": turn.exit_code})
