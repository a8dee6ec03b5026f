"""Finding the mutations of each function that its visible tests catch. The result is kept in the user's cache."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sandgym import api
from sandgym.envs.task import Step, Task
from sandgym.errors import ConfigError
from sandgym.providers.base import Shell
from sandgym.repair.functions import Function
from sandgym.tasktools.mutate.operators import Mutation, list_mutations
from sandgym.utils.settings import cache_home

log = logging.getLogger(__name__)

SCREEN = Path(__file__).with_name("screen.py")


def find_bugs(functions: Sequence[Function]) -> dict[Function, list[Mutation]]:
    """List each function's bugs. One that fails its own tests, or is slow at them, is left out."""
    mutations = {function: list_mutations("solution.py", function.source) for function in functions}
    cases = []
    for function in functions:
        cases.append((function.source, function.name, function.tests))
        cases += [(bug.apply(function.source), function.name, function.visible_tests) for bug in mutations[function]]
    verdicts = iter(_get_verdicts({"screen.py": SCREEN.read_text(), "cases.json": json.dumps(cases)}))
    bugs = {}
    for function in functions:
        is_usable = next(verdicts) == "passes"
        caught = [mutation for mutation in mutations[function] if next(verdicts) == "fails"]
        if is_usable and caught:
            bugs[function] = caught
    return bugs


def _get_verdicts(files: dict[str, str]) -> list[str]:
    """Return what screen.py makes of `files`, from the cache if it has run on them before."""
    digest = hashlib.sha256(json.dumps(files).encode()).hexdigest()[:16]
    cached = cache_home() / f"sandgym/repair/{digest}.json"
    with suppress(OSError, ValueError):  # it is missing, or half-written
        return list(json.loads(cached.read_bytes()))
    log.info("making the repair tasks, which is needed only once")
    verdicts = _screen_in_sandbox(files)
    with suppress(OSError):
        cached.parent.mkdir(parents=True, exist_ok=True)
        cached.write_text(json.dumps(verdicts))
    return verdicts


def _screen_in_sandbox(files: dict[str, str]) -> list[str]:
    verdicts: list[str] = []

    async def screen(shell: Shell) -> float:
        await shell.exec("PYTHONHASHSEED=0 python3 screen.py")
        verdicts[:] = json.loads(await shell.download("verdicts.json") or b"")
        return 1

    task = Task(id="screening", files=files, steps=(Step(instruction="Screen the mutations.", grader=screen),))
    with tempfile.TemporaryDirectory() as scratch:
        [episode] = api.run([task], agent="nop", out=scratch, progress=False, record_diffs=False)
    if not episode.solved:
        raise ConfigError(f"the repair tasks could not be made: {episode.reason}")
    return verdicts
