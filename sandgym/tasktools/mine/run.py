"""`tasks mine`: repository tasks from the commits of a Python project with pytest tests."""

import asyncio
import json
import logging
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from sandgym.envs.datasets.jsonl import REPOSITORY_MB
from sandgym.envs.datasets.set_format import SetHeader
from sandgym.errors import ConfigError, unwrap_exception_group
from sandgym.loops.config import Config
from sandgym.loops.reporting.callbacks import Callback
from sandgym.providers.base import Files, Provider, SandboxSpec
from sandgym.providers.router import Router
from sandgym.tasktools.git_history import GitHistory, open_history
from sandgym.tasktools.importers.columns import TableSurvey
from sandgym.tasktools.importers.repository_rows import RepositoryRows
from sandgym.tasktools.importers.run import add_rows
from sandgym.tasktools.mine.commits import Candidate, find_candidates
from sandgym.tasktools.mine.instructions import write_instruction
from sandgym.tasktools.mine.measure import Measurement, Unusable, measure
from sandgym.tasktools.python_tools import PYTHON_PATH, add_python_tools
from sandgym.tasktools.set_writer import SetWriter, open_set
from sandgym.utils.aio import run_shielded

log = logging.getLogger(__name__)

MAX_REASONS_SHOWN = 5


async def mine(
    repo: Path, out: Path, count: int, image: str | None, packages: Sequence[str], config: Config, callback: Callback
) -> int:
    """Write a set of up to `count` tasks, and return how many. If interrupted, it writes those found so far."""
    header = SetHeader.parse({"grader": "repository", "image": image, "env": {"PYTHONPATH": PYTHON_PATH}}, "--image")
    spec = replace(header.make_sandbox_spec(), memory_mb=REPOSITORY_MB, storage_mb=REPOSITORY_MB)
    provider = Router(config.provider, config.images)
    with open_set(out) as writer, open_history(repo) as history:
        miner = _Miner(history, provider, spec, writer.folder)
        try:
            await add_python_tools(provider, spec, writer.folder / "base", packages, programs=["git"])
            await miner.search(count, min(config.concurrency, os.cpu_count() or 1), callback)
        finally:
            try:
                rows = miner.list_rows()[:count]
                if rows:
                    _write_set(writer, header, history, rows)
            finally:
                await run_shielded(provider.close())
    reasons = "; ".join(f"{reason} ({number})" for reason, number in miner.passed_over.most_common(MAX_REASONS_SHOWN))
    if not writer.count and not reasons:
        raise ConfigError(f"{repo}: no commit changes both Python code and a test_*.py file; is it a shallow clone?")
    if not writer.count:
        raise ConfigError(f"{repo}: no commit gave a task: {reasons}. For a missing package, see --package and --image")
    if reasons:
        log.info("%d commits gave no task: %s", miner.passed_over.total(), reasons)
    return writer.count


class _Miner:
    """Measures a history's commits, newest first, and keeps those that give a task."""

    def __init__(self, history: GitHistory, provider: Provider, spec: SandboxSpec, folder: Path) -> None:
        self.passed_over = Counter[str]()  # by reason
        self._history = history
        self._provider = provider
        self._spec = spec
        self._folder = folder
        self._found: list[tuple[Candidate, Measurement]] = []

    async def search(self, count: int, concurrency: int, callback: Callback) -> None:
        candidates = find_candidates(self._history)
        slots = asyncio.Semaphore(concurrency)
        # In batches and in order, so that timing does not decide which are kept.
        while len(self.list_rows()) < count and (batch := list(islice(candidates, 2 * concurrency))):
            with unwrap_exception_group():
                async with asyncio.TaskGroup() as group:
                    runs = [group.create_task(self._measure(candidate, slots)) for candidate in batch]
            for candidate, run in zip(batch, runs, strict=True):
                if measurement := run.result():
                    self._found.append((candidate, measurement))
            callback.on_phase(f"{len(self._found)} tasks from {len(self._found) + self.passed_over.total()} commits")

    def list_rows(self) -> list[dict[str, Any]]:
        """Return the rows found so far. A test that was flaky at any commit is left out of them all."""
        flaky = {name for _, measurement in self._found for name in measurement.flaky}
        rows = []
        for candidate, measurement in self._found:
            fail_to_pass = sorted(measurement.fail_to_pass - flaky)
            if fail_to_pass:
                row = {
                    "instance_id": f"{self._history.name}-{candidate.commit[:10]}",
                    "repo": self._history.name,
                    "base_commit": candidate.parent,
                    "problem_statement": write_instruction(fail_to_pass, measurement.messages, candidate.patch),
                    "patch": candidate.patch,
                    "test_patch": candidate.test_patch,
                    "FAIL_TO_PASS": fail_to_pass,
                    "PASS_TO_PASS": sorted(measurement.pass_to_pass - flaky),
                }
                rows.append(row)
        return rows

    async def _measure(self, candidate: Candidate, slots: asyncio.Semaphore) -> Measurement | None:
        trees = self._folder / "trees"
        base = self._folder / "base"
        tools: Files = base if base.is_dir() else {}
        async with slots:
            tree = trees / self._history.export_tree(candidate.parent, trees)
            try:
                return await measure(self._provider, self._spec, tree, tools, candidate)
            except Unusable as reason:
                self.passed_over[str(reason)] += 1
                return None


def _write_set(writer: SetWriter, header: SetHeader, history: GitHistory, rows: list[dict[str, Any]]) -> None:
    """Write the rows as tasks, and also as rows.jsonl, which a user can edit and import again."""
    trees = writer.folder / "trees"
    for unused in {path.name for path in trees.iterdir()} - {row["base_commit"] for row in rows}:
        shutil.rmtree(trees / unused)
    add_tree = partial(history.export_tree, trees=trees)
    row_format = RepositoryRows(TableSurvey(rows, {}), add_tree, history.name, has_image=True)
    for problem in add_rows(rows, row_format, writer):
        log.warning("skipping %s", problem)
    (writer.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    writer.finish(header.model_copy(update={"seconds": row_format.header["seconds"]}))
