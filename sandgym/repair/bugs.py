"""Finding the mutations of each function that its visible tests catch."""

from collections.abc import Sequence

from sandgym.repair.functions import Function
from sandgym.repair.verdicts import get_verdicts
from sandgym.tasktools.mutate.operators import Mutation, list_mutations


def find_bugs(functions: Sequence[Function]) -> dict[Function, list[Mutation]]:
    """List each function's bugs. One that fails its own tests, or is slow at them, is left out."""
    mutations = {function: list_mutations("solution.py", function.source) for function in functions}
    cases = []
    for function in functions:
        cases.append((function.source, function.name, function.tests))
        cases += [(bug.apply(function.source), function.name, function.visible_tests) for bug in mutations[function]]
    verdicts = iter(get_verdicts(cases))
    bugs = {}
    for function in functions:
        is_usable = next(verdicts) == "passes"
        caught = [mutation for mutation in mutations[function] if next(verdicts) == "fails"]
        if is_usable and caught:
            bugs[function] = caught
    return bugs
