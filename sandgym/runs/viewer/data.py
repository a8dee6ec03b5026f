"""The data behind each of the viewer's views, as values that can be sent as JSON.

A run may come from anyone, so its config is read as plain data, and no code that it names is imported.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from sandgym.errors import ConfigError
from sandgym.records import BranchSpan, Episode
from sandgym.runs.folder import LOG_FILES, RunFolder
from sandgym.runs.index import PHASES, EpisodeIndex, extract_search_text, summarize_episode
from sandgym.runs.transcript import build_transcript
from sandgym.runs.viewer.tokens import decode_tokens, find_tokenizer
from sandgym.trainer.advantages import group_advantages, span_advantages

ViewData = dict[str, Any]

PAGE_SIZE = 50  # as in static/base.js
MAX_GRID_ROWS = 300
MAX_GRID_COLUMNS = 40
REPORT_BYTES = 16 * 2**20  # of episodes, over all runs
REPORT_ABORT_EXAMPLES = 20
NUMBER_OR_ID = re.compile(r"\b(\w*_)?[0-9a-z]*\d[0-9a-z]*\b")  # ids, ports and counts
BUILT_IN_ESTIMATORS = "grpo", "dr_grpo", "rloo"


class ViewedRun:
    """One run that is open in the viewer."""

    def __init__(self, name: str, path: Path) -> None:
        for file in ("config.yaml", *LOG_FILES):
            if not (path / file).resolve().is_relative_to(path.resolve()):
                raise ConfigError(f"{path / file} is a link that leads out of the run folder")
        self._name = name
        self._folder = RunFolder.open(path)
        self._config = self._folder.read_config()
        self._is_training_run = self._config.get("made_by") == "train"
        self._index = EpisodeIndex(self._folder)
        self._index.update()

    def refresh(self) -> str:
        """Index any new episodes, and return a fingerprint that changes when the episodes or the metrics do."""
        episodes_fingerprint = self._index.update()
        metrics = self._folder.path / "metrics.jsonl"
        metrics_mtime = metrics.stat().st_mtime_ns if metrics.exists() else None
        return f"{episodes_fingerprint} {metrics_mtime}"

    def get_curves(self) -> ViewData:
        """Return the finite numbers of each metrics line, and by step, an episode's mean seconds in each phase."""
        means = ", ".join(f"avg({phase}) AS {phase}" for phase in PHASES)
        where = "WHERE split = 'train'" if self._is_training_run else ""
        return {
            "metrics": [
                {name: value for name, value in line.items() if isinstance(value, int | float) and math.isfinite(value)}
                for line in self._folder.metrics()
            ],
            "times": self._index.query(f"SELECT step, {means} FROM episodes {where} GROUP BY step"),
            "about": {key: self._config.get(key) for key in ("model", "algorithm", "made_by")},
        }

    def get_pass_rate_grid(self) -> ViewData:
        """Return the graded and solved counts by split, kind of task and step.

        A long run has `width` steps in a column. Of very many kinds, the easiest are `hidden`.
        """
        [size] = self._index.query("SELECT coalesce(max(step), 0) AS last, count(DISTINCT kind) AS kinds FROM episodes")
        width = size["last"] // MAX_GRID_COLUMNS + 1
        cells = self._index.query(
            """SELECT split, kind, step / :width * :width AS step, count(*) AS graded, sum(solved) AS solved
            FROM episodes WHERE reward NOT NULL AND kind IN
                (SELECT kind FROM episodes WHERE reward NOT NULL GROUP BY kind ORDER BY avg(solved) LIMIT :rows)
            GROUP BY 1, 2, 3""",
            {"width": width, "rows": MAX_GRID_ROWS},
        )
        return {"cells": cells, "width": width, "hidden": max(0, size["kinds"] - MAX_GRID_ROWS)}

    def list_abort_causes(self) -> list[ViewData]:
        """Group the aborted episodes by their reason, ignoring numbers and ids in it. The commonest comes first."""
        rows_by_cause = defaultdict(list)
        for row in self._index.query("SELECT id, task, reason, step FROM episodes WHERE outcome = 'aborted'"):
            rows_by_cause[NUMBER_OR_ID.sub("…", row["reason"])[:200]].append(row)
        causes: list[ViewData] = [
            {
                "cause": cause,
                "count": len(rows),
                "tasks": len({row["task"] for row in rows}),
                "first": rows[0]["step"],
                "latest": rows[-1],
            }
            for cause, rows in rows_by_cause.items()
        ]
        return sorted(causes, key=lambda cause: -cause["count"])

    def list_episodes(self, query: Mapping[str, str]) -> ViewData:
        """Return one page of the episodes that match the filters in `query`, and how many match in all."""
        page = query.get("page", "")
        is_valid_page = page.isdecimal() and len(page) < 9
        skip = int(page) * PAGE_SIZE if is_valid_page else 0
        total, rows = self._index.search(query, skip, PAGE_SIZE)
        return {"total": total, "rows": rows}

    def get_episode(self, episode_id: str) -> ViewData:
        """Return one episode's summary, transcript, tokens and timings."""
        return self._describe_episode(self._read_episode(episode_id))

    def get_group(self, group_id: str) -> ViewData:
        """Return a group's episodes, with their transcripts, branch spans and advantages."""
        episodes = self._index.read_group(group_id)
        by_episode, by_span = self._compute_advantages(episodes)
        members = [
            {
                **summarize_episode(episode),
                "advantage": by_episode.get(episode.id),
                "entries": [asdict(entry) for entry in build_transcript(episode)],
                "branch": [{**asdict(span), "advantage": by_span.get(span)} for span in episode.branch],
            }
            for episode in episodes
        ]
        return {"members": members}

    def build_report(self, budget: int) -> ViewData:
        """Return the data of every view, with as many whole groups as fill about `budget` bytes."""
        aborts = self.list_abort_causes()
        groups: dict[str, ViewData] = {}
        episodes: dict[str, ViewData] = {}
        for group_id in self._prioritize_groups(aborts):
            if budget <= 0:
                break
            if group_id in groups:
                continue
            groups[group_id] = self.get_group(group_id)
            members = {
                episode.id: self._describe_episode(episode) | {"text": extract_search_text(episode)}
                for episode in self._index.read_group(group_id)
            }
            budget -= len(json.dumps([groups[group_id], members]))
            episodes |= members
        total, _ = self._index.search({}, skip=0, count=0)
        return {
            "curves": self.get_curves(),
            "grid": self.get_pass_rate_grid(),
            "aborts": aborts,
            "group": groups,
            "episode": episodes,
            "total": total,
        }

    def _prioritize_groups(self, aborts: Sequence[ViewData]) -> list[str]:
        """List group ids in the order that a report takes them: examples of `aborts`, then a spread over the run."""
        examples = [self._read_episode(cause["latest"]["id"]).group for cause in aborts[:REPORT_ABORT_EXAMPLES]]
        rows = self._index.query("SELECT grp FROM episodes GROUP BY grp ORDER BY min(start)")
        # In bit-reversed order (0, 4, 2, 6, 1, 5, 3, 7), any prefix is spread evenly.
        order = sorted(range(len(rows)), key=lambda index: f"{index:032b}"[::-1])
        return [*examples, *(rows[index]["grp"] for index in order)]

    def _compute_advantages(self, episodes: Sequence[Episode]) -> tuple[dict[str, float], dict[BranchSpan, float]]:
        """Recompute a group's advantages, by episode id and by branch span. Both are empty if it shows none."""
        if not self._shows_advantages(episodes):
            return {}, {}
        estimator = self._config["loss"]["advantage"]
        graded = [episode for episode in episodes if episode.reward is not None]
        rewards = [episode.reward or 0.0 for episode in graded]
        by_span = span_advantages(graded, estimator)
        has_nonzero_advantage = len({getattr(episode, self._compared_reward) for episode in graded}) > 1
        if not has_nonzero_advantage:
            rewards = [0.0] * len(graded)
            by_span = dict.fromkeys(by_span, 0.0)
        by_episode = {
            episode.id: by_span[episode.branch[-1]] if episode.branch else advantage
            for episode, advantage in zip(graded, group_advantages(rewards, estimator), strict=True)
        }
        return by_episode, by_span

    @property
    def _compared_reward(self) -> str:
        return "reward" if self._config.get("drop_groups_by") == "reward" else "task_reward"

    def _shows_advantages(self, episodes: Sequence[Episode]) -> bool:
        """Return whether built-in code can recompute a group's advantages from its rewards alone."""
        config = self._config
        is_trained = self._is_training_run and any(episode.split == "train" for episode in episodes)
        # With a critic they are per token, SFT has none, and a user's algorithm or estimator would have to be imported.
        if is_trained and (config["algorithm"] != "grpo" or episodes[0].step < config["sft_steps"]):
            return False
        credits_steps = config["loss"].get("credit") == "step"
        differs_by_reply = any(episode.turn_rewards or (credits_steps and episode.step_starts) for episode in episodes)
        if differs_by_reply or config["loss"].get("scale_by_batch_std"):
            return False
        return config["loss"]["advantage"] in BUILT_IN_ESTIMATORS

    def _read_episode(self, episode_id: str) -> Episode:
        episode = self._index.read_episode(episode_id)
        if episode is None:
            raise ConfigError(f"{self._name} has no episode '{episode_id}'")
        return episode

    def _describe_episode(self, episode: Episode) -> ViewData:
        segments = [
            {
                "parent": segment.parent,
                "ids": segment.ids,
                "pieces": decode_tokens(self._tokenizer, segment.ids),
                "logprobs": segment.logprobs,
                "versions": segment.versions,
            }
            for segment in episode.trajectory.segments
        ]
        return {
            **summarize_episode(episode),
            "entries": [asdict(entry) for entry in build_transcript(episode)],
            "segments": segments,
            "timings": episode.timings,
        }

    @cached_property
    def _tokenizer(self) -> Any:
        return find_tokenizer(self._folder.path, self._config.get("model"))


class ViewerApi:
    """Answers the page's requests about the runs in `paths`, each of which is a run folder or a folder of them."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._runs: dict[str, ViewedRun] = {}
        for path in paths:
            for folder in _find_run_folders(path):
                name = folder.resolve().name
                if name in self._runs:
                    name = str(folder)
                self._runs[name] = ViewedRun(name, folder)

    def answer(self, endpoint: str, query: Mapping[str, str]) -> Any:
        """Answer `GET /api/<endpoint>?<query>`. Raise a ConfigError if that names nothing."""
        if endpoint == "runs":
            return {name: run.refresh() for name, run in self._runs.items()}
        run = self._runs.get(query.get("run", ""))
        if run is None:
            raise ConfigError("there is no such run here")
        match endpoint:
            case "curves":
                return run.get_curves()
            case "grid":
                return run.get_pass_rate_grid()
            case "aborts":
                return run.list_abort_causes()
            case "episodes":
                return run.list_episodes(query)
            case "episode":
                return run.get_episode(query.get("id", ""))
            case "group":
                return run.get_group(query.get("id", ""))
        raise ConfigError("there is no such page")

    def build_report(self) -> ViewData:
        """Return the data that a standalone page embeds, by run name."""
        return {name: run.build_report(REPORT_BYTES // len(self._runs)) for name, run in self._runs.items()}


def _find_run_folders(path: Path) -> list[Path]:
    if (path / "config.yaml").exists():
        return [path]
    folders = [config.parent for config in sorted(path.glob("*/config.yaml"))]
    if not folders:
        raise ConfigError(f"{path} is neither a run folder nor a folder of them")
    return folders
