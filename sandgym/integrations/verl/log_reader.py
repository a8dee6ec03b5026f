"""Copying the episodes and metrics that verl's processes write into the run folder."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from sandgym.integrations.verl.shared_dir import SharedDir
from sandgym.loops.reporting.callbacks import Callback, start_recording
from sandgym.records import Episode, Group
from sandgym.runs.folder import RunFolder, episode_from_json
from sandgym.runs.summary import compute_batch_metrics, compute_eval_metrics
from sandgym.trainer.algorithms.base import Algorithm

# From verl's name of a metric to sandgym's.
METRIC_NAMES = {
    "actor/lr": "lr",
    "actor/loss": "loss",
    "actor/grad_norm": "grad_norm",
    "actor/entropy": "entropy",
    "actor/kl_loss": "kl",
    "actor/pg_clipfrac": "clip_fraction",
    "critic/vf_loss": "value_loss",
    "critic/vf_explained_var": "value_explained",
    "training/rollout_probs_diff_mean": "prob_gap",
    "timing_s/step": "seconds",
    "timing_s/gen": "rollout_seconds",
    "timing_s/update_actor": "update_seconds",
    "timing_s/update_weights": "sync_seconds",
    "timing_s/testing": "eval_seconds",
}


class LogReader:
    """Records what verl's processes write. It skips what the folder holds, so it can follow a killed reader."""

    def __init__(self, shared_dir: SharedDir, folder: RunFolder, callback: Callback, algorithm: Algorithm) -> None:
        self._shared_dir = shared_dir
        self._callback = start_recording(folder, callback)
        self._algorithm = algorithm
        self.last_step = max((line["step"] for line in folder.metrics()), default=-1)
        self._recorded_ids: set[str] = set()
        self._unreported: defaultdict[int, list[Episode]] = defaultdict(list)  # by the step that will count them
        for episode in folder.episodes():
            self._recorded_ids.add(episode.id)
            self._keep_for_metrics(episode)

    def catch_up(self) -> None:
        """Record all that was written since the last call."""
        shared_dir = self._shared_dir
        # Metrics first, so that all of a line's episodes are written by the time we look for them.
        lines = [json.loads(line) for line in shared_dir.read_new_lines(shared_dir.metrics)]
        for worker_file in shared_dir.worker_files():
            for episode in map(episode_from_json, shared_dir.read_new_lines(worker_file)):
                if episode.id not in self._recorded_ids:
                    self._callback.on_episode(episode)
                    self._keep_for_metrics(episode)
        for line in lines:
            if line["step"] > self.last_step:
                self._report(line["step"], line["data"])

    def _report(self, step: int, verl_metrics: Mapping[str, Any]) -> None:
        episodes_by_draw = defaultdict(list)
        evaluation = []
        for episode in self._unreported.pop(step, ()):
            if episode.split == "train":
                episodes_by_draw[episode.draw].append(episode)
            else:
                evaluation.append(episode)

        line: dict[str, Any] = {"step": step}
        if episodes_by_draw:
            groups = [Group(tuple(episodes)) for episodes in episodes_by_draw.values()]
            groups_trained = sum(1 for group in groups if self._algorithm.select_episodes(group))
            line |= compute_batch_metrics(groups, groups_trained, step - 1)
        for verl_name, name in METRIC_NAMES.items():
            if verl_metrics.get(verl_name) is not None:
                line[name] = verl_metrics[verl_name]
        if evaluation:
            line |= compute_eval_metrics(evaluation)
        self.last_step = step
        self._callback.on_metrics(line | {"verl": verl_metrics})

    def _keep_for_metrics(self, episode: Episode) -> None:
        """A training episode counts in the step that its batch leads to, and an evaluation in its own."""
        step = episode.step + 1 if episode.split == "train" else episode.step
        if step > self.last_step:
            self._unreported[step].append(episode)
