"""A callback that warns when an agent keeps rewriting its history."""

import logging
from collections import Counter

from sandgym.loops.reporting.callbacks import Callback
from sandgym.records import Episode

log = logging.getLogger(__name__)

MIN_TURNS = 20


class PrefixMonitor(Callback):
    """Warns, once for each agent, if most of its turns start a new row in place of extending the last."""

    def __init__(self) -> None:
        self._turns = Counter[str]()  # which could have extended a row
        self._breaks = Counter[str]()
        self._warned: set[str] = set()

    def on_episode(self, episode: Episode) -> None:
        trajectory = episode.trajectory
        agent = episode.agent
        if agent in self._warned or not any(segment.ids for segment in trajectory.segments):
            return
        first_turns = len({(turn.attempt, turn.step) for turn in episode.turns}) or 1
        self._turns[agent] += max(0, trajectory.reply_count - first_turns)
        self._breaks[agent] += max(0, trajectory.conversation_count - first_turns)
        if self._turns[agent] >= MIN_TURNS and 2 * self._breaks[agent] > self._turns[agent]:
            self._warned.add(agent)
            log.warning(
                "%s broke the prefix on %d of %d turns, and each such turn trains as a row of its own, with its whole "
                "prompt. Look for a prompt that changes, or a history that is rewritten, as in the episode %s",
                agent or "the agent",
                self._breaks[agent],
                self._turns[agent],
                episode.id,
            )
