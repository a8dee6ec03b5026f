"""Answers the page's requests, with values that can be sent as JSON."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sandgym.errors import ConfigError
from sandgym.runs.analysis.compare import Evaluation, compare_evaluations, list_evaluated_steps
from sandgym.runs.analysis.indexed_run import stamp_file
from sandgym.runs.viewer.viewed_run import ViewData, ViewedRun

DEFAULT_FOLDER = Path("runs")
MAX_CHANGED_TASKS = 200  # on each side of a comparison


class ViewerApi:
    """Shows the runs in `paths`, each of which is a run folder or a folder of them, now or later."""

    def __init__(self, paths: Sequence[Path]) -> None:
        for path in paths:
            if not path.is_dir() and path != DEFAULT_FOLDER:
                raise ConfigError(f"{path} is neither a run folder nor a folder of them")
        self._paths = paths
        self._lock = threading.Lock()
        self._names: dict[Path, str] = {}
        self._config_stamps: dict[str, str] = {}
        self._runs: dict[str, ViewedRun | ConfigError] = {}  # a run that cannot be opened has its reason
        self.list_runs()
        if len(paths) == 1 and paths[0].resolve() in self._names:
            self.get_run(self._names[paths[0].resolve()])  # with no other run to show, its fault is the command's

    def answer(self, endpoint: str, query: Mapping[str, str]) -> Any:
        """Answer `GET /api/<endpoint>?<query>`. Raises ConfigError if that names nothing."""
        if endpoint == "runs":
            return self.list_runs()
        if endpoint == "compare":
            return self._compare(query.get("a", ""), query.get("b", ""))
        run = self.get_run(query.get("run", ""))
        match endpoint:
            case "diagnosis":
                return run.diagnose()
            case "curves":
                return run.get_curves()
            case "tasks":
                return run.get_task_trends(query.get("by", ""))
            case "aborts":
                return run.list_aborts()
            case "episodes":
                return run.list_episodes(query)
            case "episode":
                return run.get_episode(query.get("id", ""))
            case "group":
                return run.get_group(query.get("id", ""))
        raise ConfigError("there is no such page")

    def list_runs(self) -> list[ViewData]:
        """Take in new runs and new records, and describe each run. Its `evaluations` are what can be compared."""
        with self._lock:
            folders = {folder.resolve(): folder for path in self._paths for folder in _find_run_folders(path)}
            for gone in self._names.keys() - folders.keys():
                name = self._names.pop(gone)
                del self._runs[name], self._config_stamps[name]
            for resolved, folder in folders.items():
                is_taken = resolved.name in self._runs
                self._refresh(self._names.setdefault(resolved, str(resolved) if is_taken else resolved.name), folder)
            return [_describe_run(name, run) for name, run in self._runs.items()]

    def get_run(self, name: str) -> ViewedRun:
        """Return an open run. Raises ConfigError, which says why, if there is none of that name."""
        run = self._runs.get(name, ConfigError("there is no such run here"))
        if isinstance(run, ConfigError):
            raise ConfigError(str(run))
        return run

    def _refresh(self, name: str, folder: Path) -> None:
        """Bring a run up to date. It is opened anew if it could not be before, or if its config has changed."""
        stamp = stamp_file(folder / "config.yaml")
        run = self._runs.get(name)
        try:
            if isinstance(run, ViewedRun) and stamp == self._config_stamps[name]:
                run.indexed.refresh()
            else:
                self._runs[name] = ViewedRun(folder)
        except ConfigError as error:
            self._runs[name] = error
        self._config_stamps[name] = stamp

    def _compare(self, a: str, b: str) -> ViewData:
        comparison = compare_evaluations(self._choose_evaluation(a), self._choose_evaluation(b)).to_dict()
        for side in ("gained", "lost"):
            comparison[side] = {"total": len(comparison[side]), "tasks": comparison[side][:MAX_CHANGED_TASKS]}
        return comparison

    def _choose_evaluation(self, name: str) -> Evaluation:
        """Find the evaluation that `RUN` or `RUN@STEP` names."""
        run, _, step = name.rpartition("@")
        if name in self._runs or not (step.isdecimal() and len(step) < 10):
            return Evaluation.choose(self.get_run(name).indexed)
        return Evaluation.choose(self.get_run(run).indexed, int(step))


def _describe_run(name: str, run: ViewedRun | ConfigError) -> ViewData:
    if isinstance(run, ConfigError):
        return {"name": name, "is_open": False, "damage": [str(run)], "evaluations": []}
    indexed = run.indexed
    evaluations = [{"name": f"{name}@{step}", "run": name, "step": step} for step in list_evaluated_steps(indexed)]
    return {
        "name": name,
        "is_open": True,
        "fingerprint": indexed.fingerprint,
        "damage": indexed.describe_damage(),
        "evaluations": evaluations if indexed.is_training_run else [{"name": name, "run": name}],
    }


def _find_run_folders(path: Path) -> list[Path]:
    if stamp_file(path / "config.yaml"):
        return [path]
    # A run whose config is lost is still listed, to say so.
    return sorted({file.parent for name in ("config.yaml", "episodes.jsonl") for file in path.glob(f"*/{name}")})
