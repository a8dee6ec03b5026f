"""The agent loop that verl's workers call. It runs sandgym's own rollout worker, with verl's server as the engine."""

import asyncio
import os
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from verl.experimental.agent_loop.agent_loop import AgentLoopOutput

from sandgym.errors import EngineError, RunError, error_message
from sandgym.integrations.verl.shared_dir import HEARTBEAT_SECONDS, SharedDir
from sandgym.loops.config import Config, load_config
from sandgym.loops.rollout.pool import RolloutPool
from sandgym.loops.rollout.task_splits import TaskSplits
from sandgym.loops.rollout.worker import GroupRequest, LocalRolloutWorker
from sandgym.policy import models
from sandgym.policy.chat import Policy
from sandgym.policy.chat_files import make_template
from sandgym.policy.engine import Completion, Request
from sandgym.policy.rendering.template import Template
from sandgym.records import Episode, Row

# verl makes an AgentLoop for each episode, so what lasts is kept here: by event loop and run, and by group.
_worker_states: dict[tuple[asyncio.AbstractEventLoop, Path], asyncio.Task["WorkerState"]] = {}
_groups: dict[str, asyncio.Task[list[Episode | None]]] = {}


class Dropped(Exception):
    """Leaves an episode out. verl trains a group without those that raise, and draws another task if they all do."""


class AgentLoop:
    """Gives verl the rows of one episode."""

    def __init__(
        self, trainer_config: Any, server_manager: Any, tokenizer: Any, run: str, directory: str, **_: Any
    ) -> None:
        self._verl_config = trainer_config.config
        self._server = server_manager
        self._tokenizer = tokenizer
        self._shared_dir = SharedDir(Path(run))
        self._directory = directory

    async def run(
        self, sampling_params: Mapping[str, Any], *, uid: str, session_id: int, **columns: Any
    ) -> list[AgentLoopOutput]:
        # A group's episodes all start in one worker at once. The first runs them all, to judge them together.
        if uid not in _groups:
            rollout = self._run_group(sampling_params, columns["extra_info"], columns["global_steps"])
            _groups[uid] = asyncio.create_task(rollout)
            _groups[uid].add_done_callback(lambda _: _groups.pop(uid))
        episodes = await asyncio.shield(_groups[uid])
        if not episodes:  # the run has failed. verl does not replace a group with no rows, and so it stops
            return []
        episode = episodes[session_id]
        if episode is None:
            raise Dropped("the episode aborted, or its group has zero advantage")
        return [_to_verl_output(episode, row) for row in episode.trajectory.rows()]

    async def _run_group(
        self, sampling: Mapping[str, Any], row: Mapping[str, Any], global_step: int
    ) -> list[Episode | None]:
        """Roll out a data set row's group. Returns each episode that verl is to have, and None for the others."""
        try:
            if self._shared_dir.failure():
                return []
            state = await self._worker_state()
            lengths = self._verl_config.actor_rollout_ref.rollout
            context = min(lengths.prompt_length, lengths.response_length, lengths.max_model_len)
            policy = Policy(ServerEngine(self._server, sampling), state.template, context, sampling["temperature"])
            worker = LocalRolloutWorker(state.config, state.pool, state.tasks, policy, self._shared_dir.add_episode)

            is_training = row["split"] == "train"
            version = global_step - 1 if is_training else global_step  # verl counts the step that is in progress
            group = await worker.run_group(GroupRequest(row["task"], row["split"], int(row["index"]), version))
            if not group.episodes:  # a broken draw, which verl then replaces
                return [None] * state.config.group_size
            episodes = [episode if _has_rows(episode) else None for episode in group.episodes]
            return self._filter_for_training(episodes, state.config, version) if is_training else episodes
        except Exception as error:  # verl would only log it, and draw again without end
            self._shared_dir.fail(f"on the node {socket.gethostname()}: {error_message(error)}")
            return []

    def _filter_for_training(
        self, episodes: list[Episode | None], config: Config, version: int
    ) -> list[Episode | None]:
        """Drop a group with zero advantage while the step has refills left.

        The estimator is read from verl's config, where `trainer.overrides` may have changed it.
        """
        graded = [episode for episode in episodes if episode]
        estimator = self._verl_config.algorithm.adv_estimator
        if estimator != "grpo" and any(len(episode.trajectory.rows()) > 1 for episode in graded):
            raise RunError(
                f"the agent rewrote its history, and verl's {estimator} would take each part for an episode; "
                "use algorithm=grpo, with loss.advantage grpo or dr_grpo"
            )
        rewards = {getattr(episode, config.drop_groups_by) for episode in graded}
        has_zero_advantage = estimator != "gae" and len(rewards) == 1
        if not has_zero_advantage:
            return episodes
        if self._shared_dir.claim_refill(version, config.max_refills):
            return [None] * len(episodes)
        # The group stays, so nothing must give it an advantage. verl takes a lone episode's reward for one.
        reward = 0.0 if len(graded) == 1 else rewards.pop()
        return [replace(episode, reward=reward) if episode else None for episode in episodes]

    async def _worker_state(self) -> "WorkerState":
        for key in list(_worker_states):
            if key[0].is_closed():
                del _worker_states[key]
        event_loop = asyncio.get_running_loop()
        key = event_loop, self._shared_dir.run
        if key not in _worker_states:
            # A thread, so that a busy loop does not pass for a dead worker.
            threading.Thread(target=_send_heartbeats, args=(self._shared_dir, event_loop), daemon=True).start()
            with suppress(FileNotFoundError):  # tasks that have names need no such folder
                os.chdir(self._directory)
            loading = WorkerState.load(self._shared_dir.run, self._verl_config, self._tokenizer)
            _worker_states[key] = asyncio.create_task(loading)
        return await _worker_states[key]


@dataclass(frozen=True)
class WorkerState:
    """What one of verl's workers keeps between episodes."""

    config: Config
    pool: RolloutPool
    tasks: TaskSplits
    template: Template

    @classmethod
    async def load(cls, run: Path, verl_config: Any, tokenizer: Any) -> Self:
        config = load_config(run / "config.yaml", {})
        pool = RolloutPool(config, shares=verl_config.actor_rollout_ref.rollout.agent.num_workers)
        tasks = await pool.prepare_training()
        model_name = verl_config.actor_rollout_ref.model.path
        hf_config = await asyncio.to_thread(models.load_hf_config, model_name)
        template = await asyncio.to_thread(
            make_template, model_name, tokenizer, hf_config, config.template_options, config.renderer
        )
        return cls(config, pool, tasks, template)


@dataclass(frozen=True)
class ServerEngine:
    """Implements `Engine` on verl's inference servers."""

    server: Any
    sampling: Mapping[str, Any]

    async def generate(self, request: Request) -> Completion:
        sampling_params = {
            **self.sampling,
            "max_tokens": request.max_tokens,
            "seed": request.seed,
            "stop_token_ids": sorted(request.stop),
            "logprobs": True,
        }
        try:
            output = await self.server.generate(
                f"sandgym-{request.episode}",  # which keeps it on one replica
                prompt_ids=list(request.prompt),
                sampling_params=sampling_params,
            )
        except Exception as error:
            raise EngineError(f"verl's server failed: {str(error).strip()[-300:]}") from error
        ids = tuple(output.token_ids)
        version = output.extra_fields.get("min_global_steps")
        if output.stop_reason == "aborted" or version is None:
            raise EngineError("verl's server aborted the request, or did not say which weights it has")
        return Completion(
            ids=ids,
            logprobs=tuple(output.log_probs or ()),
            versions=(version,) * len(ids),
            finish="stop" if ids and ids[-1] in request.stop else "length",  # verl calls both "completed"
        )


def _has_rows(episode: Episode) -> bool:
    return episode.reward is not None and episode.trajectory.sampled_tokens > 0


def _to_verl_output(episode: Episode, row: Row) -> AgentLoopOutput:
    """Convert a row, ending it on a sampled token: verl puts the reward on the last, and GAE loses a masked one."""
    response = range(row.positions[0], row.positions[-1] + 1)
    logprobs = dict(zip(row.positions, row.logprobs, strict=True))
    return AgentLoopOutput(
        prompt_ids=list(row.ids[: response.start]),
        response_ids=list(row.ids[response.start : response.stop]),
        response_mask=[int(position in logprobs) for position in response],
        response_logprobs=[logprobs.get(position, 0.0) for position in response],
        reward_score=episode.reward,
        num_turns=len(episode.turns),
        metrics={},
        extra_fields={
            "min_global_steps": min(row.versions),
            "max_global_steps": max(row.versions),
            "reward_extra_info": {"acc": float(episode.solved)},
        },
    )


def _send_heartbeats(shared_dir: SharedDir, event_loop: asyncio.AbstractEventLoop) -> None:
    while not event_loop.is_closed():
        with suppress(OSError):
            shared_dir.send_heartbeat()
        time.sleep(HEARTBEAT_SECONDS)
