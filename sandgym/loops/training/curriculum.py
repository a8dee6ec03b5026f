"""A curriculum that retires the tasks which are always or never solved, and brings some back later.

active --- its last `min_episodes` were too easy or too hard ---> retired --- every `return_every` steps ---> active
"""

import math
from collections.abc import Sequence

from sandgym.loops.config_sections import CurriculumConfig
from sandgym.runs.checkpoints import CurriculumState


class Curriculum:
    """Tracks tasks by name. A family never makes the same task twice, so there the name is that of a kind."""

    def __init__(self, config: CurriculumConfig, state: CurriculumState) -> None:
        self._config = config
        self._counts = dict(state.counts)
        self._retired = dict(state.retired)

    @property
    def state(self) -> CurriculumState:
        return CurriculumState(dict(self._counts), dict(self._retired))

    def is_retired(self, name: str) -> bool:
        return name in self._retired

    def metrics(self) -> dict[str, int]:
        reasons = list(self._retired.values())
        return {"retired_easy": reasons.count("easy"), "retired_hard": reasons.count("hard")}

    def record(self, name: str, solved: Sequence[bool]) -> None:
        """Count a task's graded episodes, and judge it if there are enough."""
        if self.is_retired(name):  # they were in flight when it left
            return
        passes, graded = self._counts.pop(name, (0, 0))
        passes += sum(solved)
        graded += len(solved)
        if graded < self._config.min_episodes:
            self._counts[name] = passes, graded
        elif passes / graded >= self._config.easy_pass_rate:
            self._retired[name] = "easy"
        elif passes / graded <= self._config.hard_pass_rate:
            self._retired[name] = "hard"

    def begin_step(self, step: int) -> None:
        """Bring tasks back, if that is due after `step` steps."""
        if step % self._config.return_every == 0:
            self.bring_back(at_least=0)

    def bring_back(self, at_least: int) -> int:
        """Make `return_share` of the retired tasks active again, oldest first, and return how many that was."""
        count = max(at_least, math.ceil(self._config.return_share * len(self._retired)))
        returning = list(self._retired)[:count]
        for name in returning:
            del self._retired[name]
        return len(returning)
