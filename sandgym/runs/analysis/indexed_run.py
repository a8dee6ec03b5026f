"""A run folder that is open for reading, with its config, its metrics and the index of its episodes.

A run may come from anyone, so its config is read as plain data, and no code that it names is imported.
"""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from sandgym.errors import ConfigError
from sandgym.runs.analysis.index import EpisodeIndex
from sandgym.runs.folder import TRAINING_LOG_FILES, RunFolder

log = logging.getLogger(__name__)

SUPERVISED_ALGORITHMS = "sft", "dpo"

MetricsLine = dict[str, float]


class IndexedRun:
    """Reads the run in `path`, or raises ConfigError if it cannot. Use it as a context manager, or `close` it."""

    def __init__(self, path: Path, *, temporary_index: bool = False) -> None:
        if not (path / "config.yaml").exists():
            raise ConfigError(f"{path} is not a run folder, as it has no config.yaml")
        for file in ("config.yaml", *TRAINING_LOG_FILES):
            if not (path / file).resolve().is_relative_to(path.resolve()):
                raise ConfigError(f"{path / file} is a link that leads out of the run folder")
        self.folder = RunFolder.open(path)
        self.config = self.folder.read_config()
        self.is_training_run = self.config.get("made_by") == "train"
        self.index = EpisodeIndex(self.folder, is_training_run=self.is_training_run, temporary=temporary_index)
        self.metrics: list[MetricsLine] = []
        """Each line's finite numbers. A named reward's mean is under `named_rewards.NAME`."""
        self.fingerprint = ""
        """It changes when the run's records do."""
        self._metrics_stamp = ""
        self._metrics_damage: list[str] = []
        self.refresh()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the index."""
        self.index.close()

    def refresh(self) -> None:
        """Take in what the run has written since."""
        stamp = stamp_file(self.folder.path / "metrics.jsonl")
        if stamp != self._metrics_stamp:
            self._metrics_stamp = stamp
            self._read_metrics()
        self.fingerprint = f"{stamp} {self.index.update()}"  # after the metrics, so that their episodes are there

    def describe_damage(self) -> list[str]:
        """Say which of the run's files are damaged."""
        return self._metrics_damage + self.index.describe_damage()

    def get_setting(self, key: str) -> Any:
        """Return the stored value of a dotted config key, or None if there is none."""
        value: Any = self.config
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        return value

    @property
    def sft_steps(self) -> int:
        """How many of the first steps are a warm start."""
        steps = self.get_setting("sft_steps")
        return steps if isinstance(steps, int) else 0

    @property
    def first_policy_step(self) -> float:
        """The first step whose training episodes are the policy's own, and not demonstrations. It may be infinite."""
        return math.inf if self.get_setting("algorithm") in SUPERVISED_ALGORITHMS else self.sft_steps + 1

    @property
    def compared_reward(self) -> str:
        """The field of an episode, and the column of the index, that GRPO drops a group for being equal in."""
        return "reward" if self.get_setting("drop_groups_by") == "reward" else "task_reward"

    def warn_of_damage(self) -> None:
        """Log a warning for each of the run's files that is damaged."""
        for damage in self.describe_damage():
            log.warning("%s", damage)

    def _read_metrics(self) -> None:
        try:
            lines, damage = self.folder.read_undamaged_metrics()
        except OSError as error:
            lines, damage = [], [f"{error.filename}: {error.strerror}"]
        self.metrics = [line for line in map(_keep_numbers, lines) if "step" in line]
        self._metrics_damage = damage[:1]


def stamp_file(path: Path) -> str:
    """Return a text that changes when a file does, and is empty if there is none."""
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_mtime_ns}-{status.st_size}"


def _keep_numbers(line: dict[str, Any]) -> MetricsLine:
    if isinstance(line.get("named_rewards"), dict):
        line |= {f"named_rewards.{name}": mean for name, mean in line["named_rewards"].items()}
    return {name: value for name, value in line.items() if isinstance(value, int | float) and abs(value) < math.inf}
