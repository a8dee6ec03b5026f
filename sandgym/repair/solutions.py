"""Writing each task's solution, which a warm start learns from: read the code, try a few wrong edits, and mend it."""

import random
import re
import shlex
from collections.abc import Sequence

from sandgym.repair.edit import find_line, list_line_starts
from sandgym.repair.functions import Function
from sandgym.repair.verdicts import get_verdicts
from sandgym.tasktools.mutate.operators import Mutation, list_mutations

READ_COMMAND = "cat solution.py"
MAX_WRONG_EDITS = 3
TOKEN = re.compile(r"\w+|[-+*/<>=!]+|\S")  # as `drop_last_token` has them


def write_solutions(bugs: Sequence[tuple[Function, Mutation]]) -> list[tuple[str, ...]]:
    """Return the commands that mend each bug.

    The wrong edits are random mutations that fail the visible tests. A model that has never seen an edit fail only
    repeats it, and so gives RL nothing to choose from.
    """
    mutants = {(function, bug): _pick_mutants(bug.apply(function.source), function) for function, bug in bugs}
    cases = [
        (mutant, function.name, function.visible_tests) for function, bug in bugs for mutant in mutants[function, bug]
    ]
    verdicts = iter(get_verdicts(cases))
    solutions = []
    for function, bug in bugs:
        buggy = bug.apply(function.source)
        failing = [mutant for mutant in mutants[function, bug] if next(verdicts) == "fails"]
        edits = [_write_edit(buggy, source) for source in (*failing, function.source)]
        solutions.append((READ_COMMAND, *edits))
    return solutions


def _pick_mutants(buggy: str, function: Function) -> list[str]:
    """Pick a few other versions of `buggy`, each of which an edit of one line makes."""
    mutants = [mutation.apply(buggy) for mutation in list_mutations("solution.py", buggy)]
    mutants = [mutant for mutant in mutants if mutant != function.source and "\n" not in _write_edit(buggy, mutant)]
    rng = random.Random(buggy)
    rng.shuffle(mutants)
    return mutants[: rng.randint(0, MAX_WRONG_EDITS)]


def find_changed_token(before: str, after: str) -> re.Match[str]:
    """Return the first token of `before` that `after` does not have in its place."""
    pairs = zip(TOKEN.finditer(before), TOKEN.findall(after), strict=False)
    return next(token for token, other in pairs if token[0] != other)


def _write_edit(before: str, after: str) -> str:
    """Return the command that makes `after` of `before`. If an earlier line begins alike, START spans several lines."""
    token = find_changed_token(before, after)
    offsets = [offset for offset in list_line_starts(before) if offset < token.end()]
    offset = next(offset for offset in reversed(offsets) if find_line(before, before[offset : token.end()]) == offset)
    new = after[token.start() : token.end() + len(after) - len(before)]
    return f"./edit {_quote(before[offset : token.end()])} {_quote(new)}"


def _quote(text: str) -> str:
    """Quote for the shell, also where that is not needed, so that a warm start shows one form."""
    if "'" in text:
        return shlex.quote(text) if re.search(r'["$`\\]', text) else f'"{text}"'
    return f"'{text}'"
