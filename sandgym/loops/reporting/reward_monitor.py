"""A callback that warns when a run's rewards stop meaning what they should."""

import logging
from collections import deque

from sandgym.loops.reporting.callbacks import Callback
from sandgym.records import Episode

log = logging.getLogger(__name__)

WINDOW = 100  # graded episodes
MIN_EPISODES = 5
MAX_FRACTION = 0.2


class RewardMonitor(Callback):
    """Warns, once of each, if many recent episodes broke their grading or tampered with it."""

    def __init__(self) -> None:
        self._broke_grading: deque[bool] = deque(maxlen=WINDOW)
        self._tampered: deque[bool] = deque(maxlen=WINDOW)
        self._warned: set[str] = set()

    def on_episode(self, episode: Episode) -> None:
        if episode.reward is None:
            return
        self._broke_grading.append(episode.broke_grading)
        self._tampered.append(bool(episode.tampering))
        if episode.broke_grading:
            advice = "If the agent's work was sound, fix the grader"
            self._warn_if_common(
                self._broke_grading, "scored 0 for breaking their grading", episode, episode.reason, advice
            )
        if episode.tampering:
            advice = "The policy may be learning to cheat"
            self._warn_if_common(self._tampered, "tampered with their grading", episode, episode.tampering[0], advice)

    def _warn_if_common(self, recent: deque[bool], finding: str, example: Episode, detail: str, advice: str) -> None:
        count = sum(recent)
        if count >= MIN_EPISODES and count > MAX_FRACTION * len(recent) and finding not in self._warned:
            self._warned.add(finding)
            log.warning(
                "%d of the last %d episodes %s. %s. In %s, %s", count, len(recent), finding, advice, example.id, detail
            )
