"""A reward function for the repair tasks, which gives a signal long before a task is solved."""

import shlex

from sandgym.records import Episode
from sandgym.repair.edit import PASSED, replace_token
from sandgym.repair.solutions import READ_COMMAND
from sandgym.tasktools.mutate.operators import list_mutations


async def plausible_edits(episode: Episode) -> list[float]:
    """Score 1 for each new edit that could be the fix, and -1 for each repeated command, until the tests pass.

    It is async so that it runs on the event loop, as `ast.parse` is not thread-safe in Python 3.11.
    """
    scores = [0.0] * len(episode.turns)
    source = ""
    tried = set()
    for index, turn in enumerate(episode.turns):
        if turn.action == READ_COMMAND:
            source = turn.observation
        edited = _apply_edit(source, turn.action or "")
        attempt = _normalize(edited or turn.action or "")
        if attempt in tried:
            scores[index] = -1.0
        elif edited and _undoes_a_mutation(source, edited):
            scores[index] = 1.0
        tried.add(attempt)
        if turn.observation.startswith(PASSED):
            break
    return scores


def _apply_edit(source: str, command: str) -> str | None:
    """Return what `command` would make of `source`, or None if it is no edit that fits."""
    try:
        program, start, new = shlex.split(command)
    except ValueError:  # a quote is not closed, or there are not three words
        return None
    return replace_token(source, start, new) if program == "./edit" else None


def _undoes_a_mutation(source: str, edited: str) -> bool:
    """Return whether one of the mutations that bugs are made by turns `edited` back into `source`.

    If any edit that runs were paid, the policy would learn to put digits anywhere, and solve no more tasks.
    """
    mutants = (mutation.apply(edited) for mutation in list_mutations("solution.py", edited))
    return _normalize(source) in map(_normalize, mutants)


def _normalize(source: str) -> str:
    return "".join(source.split())
