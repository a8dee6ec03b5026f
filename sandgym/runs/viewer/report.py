"""Collects the answers that a standalone page holds in place of a server."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any

from sandgym.errors import ConfigError
from sandgym.runs.analysis.episode_row import extract_search_text
from sandgym.runs.viewer.api import ViewerApi
from sandgym.runs.viewer.viewed_run import ViewData, ViewedRun

REPORT_BYTES = 16 * 2**20  # of episodes, over all runs
MAX_COMPARED = 8  # evaluations, as each pair of them is stored
ABORT_EXAMPLES = 20


@dataclass(eq=False)
class _RunShare:
    """What a report has taken of one run's episodes."""

    summary: ViewData
    run: ViewedRun
    group_ids: Iterator[str]
    size: int = 0
    rows: list[ViewData] = field(default_factory=list)


class Report:
    """Holds every view of every run, and as many whole groups as fill about `budget` bytes.

    Runs take turns, the one with the least so far first, so what a small run leaves goes to the others.
    """

    def __init__(self, api: ViewerApi, budget: int = REPORT_BYTES) -> None:
        self._api = api
        self._answers: list[tuple[str, dict[str, str], Any]] = []
        self._summaries = api.list_runs()
        if not self._summaries:
            raise ConfigError("--html: there is no run there yet")
        self._shares = [self._add_run(summary) for summary in self._summaries if summary["is_open"]]
        self._add_comparisons()
        unfinished = list(self._shares)
        while unfinished and sum(share.size for share in self._shares) < budget:
            share = min(unfinished, key=lambda share: share.size)
            if (group_id := next(share.group_ids, None)) is None:
                unfinished.remove(share)
            else:
                self._add_group(share, group_id)

    def describe_omissions(self) -> dict[str, str]:
        """Say of each run that is not whole how much of it is here, by its name."""
        omissions = {}
        for share in self._shares:
            name = share.summary["name"]
            total = share.run.list_episodes({})["total"]
            if len(share.rows) < total:
                omissions[name] = (
                    f"The report holds {len(share.rows):,} of the {total:,} episodes of {name}, spread over the run. "
                    "Curves, pass rates, comparisons and the diagnosis are of all of them."
                )
        return omissions

    def to_dict(self) -> ViewData:
        """Return the data that static/data.js reads."""
        return {
            "answers": [("runs", {}, self._summaries), *self._answers],
            "rows": [(share.summary["name"], share.rows) for share in self._shares],
            "omissions": list(self.describe_omissions().items()),
        }

    def _add(self, endpoint: str, **query: str) -> Any:
        answer = self._api.answer(endpoint, query)
        self._answers.append((endpoint, query, answer))
        return answer

    def _add_run(self, summary: ViewData) -> _RunShare:
        name = summary["name"]
        self._add("curves", run=name)
        for by in ("kind", "task"):
            self._add("tasks", run=name, by=by)
        examples = [example for finding in self._add("diagnosis", run=name) for example in finding["examples"]]
        examples += [cause["examples"][0] for cause in self._add("aborts", run=name)[:ABORT_EXAMPLES]]
        run = self._api.get_run(name)
        return _RunShare(summary, run, _prioritize_groups(run, examples))

    def _add_comparisons(self) -> None:
        """Compare each run's last evaluation, and while there is room, its first. The page offers only those."""
        with_evaluations = [summary for summary in self._summaries if summary["evaluations"]]
        candidates = [summary["evaluations"][end]["name"] for end in (-1, 0) for summary in reversed(with_evaluations)]
        names = list(dict.fromkeys(candidates))[:MAX_COMPARED]
        for summary in with_evaluations:
            summary["evaluations"] = [item for item in summary["evaluations"] if item["name"] in names]
        for a, b in permutations(names, 2):
            with suppress(ConfigError):  # they share no task
                self._add("compare", a=a, b=b)

    def _add_group(self, share: _RunShare, group_id: str) -> None:
        name = share.summary["name"]
        added = [self._add("group", run=name, id=group_id)]
        for row, episode in share.run.read_group(group_id):
            share.rows.append(row | {"text": extract_search_text(episode)})
            added += [share.rows[-1], self._add("episode", run=name, id=episode.id)]
        share.size += len(json.dumps(added))


def _prioritize_groups(run: ViewedRun, examples: list[str]) -> Iterator[str]:
    """Yield group ids in the order that a report takes them: those of `examples`, then a spread over the run."""
    index = run.indexed.index
    first = [
        row["grp"] for example in examples for row in index.query("SELECT grp FROM episodes WHERE id = ?", [example])
    ]
    rows = index.query("SELECT grp FROM episodes GROUP BY grp ORDER BY min(start)")
    # In bit-reversed order (0, 4, 2, 6, 1, 5, 3, 7), any prefix is spread evenly.
    order = sorted(range(len(rows)), key=lambda number: f"{number:032b}"[::-1])
    yield from dict.fromkeys([*first, *(rows[number]["grp"] for number in order)])
