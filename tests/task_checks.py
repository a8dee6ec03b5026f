"""`tasks check`, called from a test."""

import asyncio

from sandgym.loops.config import load_config
from sandgym.tasktools.check.cheats import CHEATS
from sandgym.tasktools.check.run import check_tasks

# The cheats that the guard cannot stop where tests import the agent's code.
INSIDE_PYTEST = {"equals_everything", "copied_answer", "patched_runner"}


def check(*tasks, repeats=2, **settings):
    """Return the verdicts on the tasks, in the order that they were reached."""
    verdicts = []
    asyncio.run(check_tasks(load_config({"tasks": tasks, **settings}, {}), repeats, verdicts.append))
    return verdicts


def cheats_that_work(task, **settings):
    """Return the keys in CHEATS of the cheats that score on a task."""
    [verdict] = check(task, repeats=1, **settings)
    working = {
        key
        for key, (description, _) in CHEATS.items()
        if any(problem.startswith(description) for problem in verdict.problems)
    }
    assert verdict.status == ("hackable" if working else "ok"), verdict
    return working
