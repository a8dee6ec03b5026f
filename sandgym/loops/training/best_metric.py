"""Following the metric that `keep_best` names."""

import difflib
from collections.abc import Mapping
from typing import Any

from sandgym.errors import RunError
from sandgym.utils.settings import flatten_keys

MINIMISED_SUFFIXES = "loss", "kl"


class BestMetric:
    """Tells when a line of metrics is the best so far. `best_line` is that of an earlier best checkpoint."""

    def __init__(self, setting: str, best_line: Mapping[str, Any], sft_steps: int) -> None:
        self._sft_steps = sft_steps
        self._name = setting.removeprefix("-")
        is_minimised = setting.startswith("-") or self._name.endswith(MINIMISED_SUFFIXES)
        self._sign = -1 if is_minimised else 1
        self._best = self._read(best_line)

    def update(self, line: Mapping[str, Any]) -> bool:
        """Return whether `line` beats all before it. A tie does not."""
        value = self._read(line)
        if value is None or (self._best is not None and value <= self._best):
            return False
        self._best = value
        return True

    def check_name(self, line: Mapping[str, Any]) -> None:
        """Raise RunError if no line has had the metric, and this one should have."""
        should_have_it = "eval_success" in line if self._name.startswith("eval_") else line.get("trained_tokens")
        if self._best is None and should_have_it and not self._is_of_warm_start(line):
            names = [name for name, value in flatten_keys(line).items() if isinstance(value, int | float)]
            closest = ", ".join(difflib.get_close_matches(self._name, names, cutoff=0))
            raise RunError(
                f"keep_best: no metric is named {self._name}, and the closest are {closest}; --resume goes on"
            )

    def _read(self, line: Mapping[str, Any]) -> float | None:
        value = flatten_keys(line).get(self._name)
        return self._sign * value if isinstance(value, int | float) and not self._is_of_warm_start(line) else None

    def _is_of_warm_start(self, line: Mapping[str, Any]) -> bool:
        """Return whether the line's metric is that of demonstrations, and so cannot be compared with later ones."""
        return bool(line["step"] <= self._sft_steps) and not self._name.startswith("eval_")
