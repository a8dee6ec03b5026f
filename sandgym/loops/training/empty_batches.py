"""Saying so when a batch has little or nothing to train on, and stopping a run whose demonstrations all fail."""

import logging
from collections.abc import Sequence

from sandgym.errors import RunError
from sandgym.loops.config import Config
from sandgym.records import Episode, Group

log = logging.getLogger(__name__)

MAX_FAILED_DEMONSTRATIONS = 32  # draws, before any has worked


class EmptyBatchMonitor:
    """Looks at each batch before it is trained. `has_trained` is whether an earlier step trained anything."""

    def __init__(self, *, has_trained: bool) -> None:
        self._has_trained = has_trained
        self._failed_draws = 0
        self._first_failure = ""
        self._advice_given: set[str] = set()

    def check(self, phase: Config, step: int, groups: Sequence[Group], dropped: Sequence[Group]) -> None:
        """Check the batch of `step`, whose `dropped` groups have nothing to train on."""
        trained = len(groups) - len(dropped)
        self._has_trained |= trained > 0
        episodes = [episode for group in dropped for episode in group.episodes]
        if phase.uses_demonstrations and episodes:
            self._check_demonstrations(phase, step, episodes, len(dropped))
        if trained == 0:
            cause, advice = _explain_empty_batch(phase, episodes)
            is_new = advice and advice not in self._advice_given
            self._advice_given.add(advice)
            log.warning("step %d trains nothing, as %s%s", step, cause, f". {advice}" if is_new else "")
        elif phase.max_refills and trained < phase.groups_per_batch:
            message = "step %d: only %d of %d groups have anything to train on, and max_refills is used up; using those"
            log.info(message, step, trained, len(groups))

    def _check_demonstrations(self, phase: Config, step: int, episodes: Sequence[Episode], draws: int) -> None:
        is_first = not self._first_failure
        self._first_failure = self._first_failure or _describe_failure(episodes)
        self._failed_draws += draws
        if not self._has_trained and (self._failed_draws >= MAX_FAILED_DEMONSTRATIONS or step == phase.steps):
            raise RunError(f"no demonstration can be trained on, in {self._failed_draws} draws. {self._first_failure}")
        if is_first:
            log.warning("step %d leaves out %d draws whose demonstrations failed. %s", step, draws, self._first_failure)


def _describe_failure(episodes: Sequence[Episode]) -> str:
    episode = next((episode for episode in episodes if episode.reward is None), episodes[0])
    if episode.reward is None:
        return f"The first, on {episode.task}: {episode.reason}"
    text = f"The first, on {episode.task}, scored {episode.reward:g} in its replay ({episode.reason})"
    suspect = next((turn for turn in episode.turns if turn.exit_code != 0 and turn.observation), None)
    return f"{text}. One of its turns got: {suspect.observation.strip():.300}" if suspect else text


def _explain_empty_batch(phase: Config, episodes: Sequence[Episode]) -> tuple[str, str]:
    """Give the reason why none of a batch's episodes train, and what to try."""
    solved = [episode.solved for episode in episodes if episode.reward is not None]
    if phase.uses_demonstrations:
        return "its demonstrations failed", ""
    if not solved:
        return "all its episodes aborted", ""
    if all(solved):
        return "all its episodes were solved", "Try harder tasks, or curriculum={} to retire the easy ones"
    if not any(solved):
        advice = "Try a warm start with sft_steps, easier tasks, partial credit, or a larger group_size"
        return "none of its episodes was solved", advice
    advice = "Try a higher max_refills, group_size or sampling.temperature, or curriculum={}"
    return "the rewards within each group are equal", advice
