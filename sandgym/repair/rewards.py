"""A reward function for the repair tasks, which gives a signal long before a task is solved."""

import shlex

from sandgym.records import Episode, Turn
from sandgym.repair.edit import drop_last_token

PASSED = "The tests pass"
FAILED = "Failed: AssertionError"


def new_edits(episode: Episode) -> list[float]:
    """Score 1 for each turn that changes a token not yet tried, and leaves code that runs, until the tests pass."""
    scores = []
    tried = set()
    has_passed = False
    for turn in episode.turns:
        place = _find_changed_place(turn)
        scores.append(float(place is not None and place not in tried and not has_passed))
        tried.add(place)
        has_passed |= turn.observation.startswith(PASSED)
    return scores


def _find_changed_place(turn: Turn) -> str | None:
    """Return the START of an edit that changed its token and ran the tests. Any other turn gives None."""
    try:
        program, start, new = shlex.split(turn.action or "")
    except ValueError:  # a quote is not closed, or there are not three words
        return None
    start = start.strip()
    is_change = program == "./edit" and drop_last_token(start) + new.strip() != start
    return start if is_change and turn.observation.startswith((PASSED, FAILED)) else None
