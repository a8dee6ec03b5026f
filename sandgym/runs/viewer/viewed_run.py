"""The data behind the viewer's views of one run."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from sandgym.errors import ConfigError
from sandgym.records import Episode
from sandgym.runs.analysis.aborts import list_abort_causes
from sandgym.runs.analysis.diagnosis import diagnose_run
from sandgym.runs.analysis.episode_row import PHASES
from sandgym.runs.analysis.indexed_run import IndexedRun
from sandgym.runs.review import describe_ending, list_failing_tests, list_reward_parts
from sandgym.runs.viewer.credit import compute_advantages, describe_training
from sandgym.runs.viewer.entries import list_entries
from sandgym.runs.viewer.task_trends import compute_task_trends
from sandgym.runs.viewer.tokens import describe_segments, find_tokenizer

ViewData = dict[str, Any]

PAGE_SIZE = 50


class ViewedRun:
    """One run that is open in the viewer."""

    def __init__(self, path: Path) -> None:
        self.indexed = IndexedRun(path)
        self._index = self.indexed.index
        self._findings_by_fingerprint: dict[str, list[ViewData]] = {}  # only the latest

    def diagnose(self) -> list[ViewData]:
        """List what is wrong with the run."""
        fingerprint = self.indexed.fingerprint
        findings = self._findings_by_fingerprint.get(fingerprint)
        if findings is None:
            findings = [asdict(finding) for finding in diagnose_run(self.indexed)]
            self._findings_by_fingerprint = {fingerprint: findings}
        return findings

    def get_curves(self) -> ViewData:
        """Return the metrics, and by step, an episode's mean seconds in each phase."""
        run = self.indexed
        means = ", ".join(f"avg({phase}) AS {phase}" for phase in PHASES)
        condition = "split = 'train' AND step NOT NULL" if run.is_training_run else "1"
        return {
            "metrics": run.metrics,
            "times": self._index.query(f"SELECT step, {means} FROM episodes WHERE {condition} GROUP BY step"),
            "is_training_run": run.is_training_run,
            "model": str(run.get_setting("model") or ""),
            "algorithm": str(run.get_setting("algorithm")),
        }

    def get_task_trends(self, by: str) -> list[ViewData]:
        """Return the pass rates by step of each kind of task, or if `by` is "task", of each task."""
        return compute_task_trends(self.indexed, "task" if by == "task" else "kind")

    def list_aborts(self) -> list[ViewData]:
        """List the causes of aborts, the commonest first."""
        return [asdict(cause) for cause in list_abort_causes(self._index)]

    def list_episodes(self, query: Mapping[str, str]) -> ViewData:
        """Return one page of the episodes that match the filters in `query`, and how many match in all."""
        page = query.get("page", "")
        is_valid_page = page.isdecimal() and len(page) < 9
        skip = int(page) * PAGE_SIZE if is_valid_page else 0
        total, rows = self._index.search(query, skip, PAGE_SIZE)
        return {"total": total, "rows": [_add_ending(row) for row in rows]}

    def get_episode(self, episode_id: str) -> ViewData:
        """Return all that the page shows of one episode."""
        matches = self._index.read_episodes("id", episode_id)
        if not matches:
            raise ConfigError(f"this run has no episode '{episode_id}'")
        row, episode = matches[-1]
        carries_loss, training = describe_training(self.indexed, row)
        return _add_ending(row) | {
            "carries_loss": carries_loss,
            "training": training,
            "reward_parts": [part._asdict() for part in list_reward_parts(episode)],
            "failing_tests": list_failing_tests(episode),
            "diff": episode.diff if episode.patch is None else episode.patch,
            "tampering": episode.tampering,
            "refused_hosts": episode.refused_hosts,
            "timings": episode.timings,
            "entries": list_entries(episode),
            "segments": describe_segments(self._tokenizer, episode.trajectory),
        }

    def get_group(self, group_id: str) -> ViewData:
        """Return a group's episodes, with their transcripts, branch spans and advantages."""
        members = self.read_group(group_id)
        if not members:
            raise ConfigError(f"this run has no group '{group_id}'")
        by_episode, by_span = compute_advantages(self.indexed, [episode for _, episode in members])
        return {
            "members": [
                row
                | {
                    "advantage": by_episode.get(episode.id),
                    "entries": list_entries(episode),
                    "branch": [{**asdict(span), "advantage": by_span.get(span)} for span in episode.branch],
                }
                for row, episode in members
            ]
        }

    def read_group(self, group_id: str) -> list[tuple[ViewData, Episode]]:
        """Read a group's episodes, each with its row in the list, in the numeric order of their ids."""
        members = [(_add_ending(row), episode) for row, episode in self._index.read_episodes("grp", group_id)]
        return sorted(members, key=lambda member: (len(member[1].id), member[1].id))

    @cached_property
    def _tokenizer(self) -> Any:
        return find_tokenizer(self.indexed.folder.path, str(self.indexed.get_setting("model") or ""))


def _add_ending(row: ViewData) -> ViewData:
    return row | {"ending": describe_ending(row["outcome"], row["reason"])}
