"""A reward function for the repair tasks, which gives a signal long before a task is solved."""

import shlex
from contextlib import suppress

from sandgym.records import Episode

RAN_THE_TESTS = "Failed: AssertionError", "The tests pass"


def new_edits(episode: Episode) -> list[float]:
    """Score 1 for each turn that tries a change which is new, and leaves code that runs, until the tests pass."""
    scores = []
    tried = set()
    has_passed = False
    for turn in episode.turns:
        words: tuple[str, ...] = ()
        with suppress(ValueError):  # a quote is not closed
            words = tuple("".join(word.split()) for word in shlex.split(turn.action or ""))
        is_change = len(words) == 3 and words[0] == "./edit" and words[1] != words[2]
        is_new = is_change and words not in tried and not has_passed
        scores.append(float(is_new and turn.observation.startswith(RAN_THE_TESTS)))
        tried.add(words)
        has_passed |= turn.observation.startswith("The tests pass")
    return scores
