"""Running versions of functions against their tests, in a sandbox. The result is kept in the user's cache."""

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
from sandgym.utils.settings import cache_home

log = logging.getLogger(__name__)

SCREEN = Path(__file__).with_name("screen.py")


def get_verdicts(cases: Sequence[tuple[str, str, str]]) -> list[str]:
    """Say of each case, a source with its function's name and tests, whether it "passes", "fails" or is "slow"."""
    files = {"screen.py": SCREEN.read_text(), "cases.json": json.dumps(cases)}
    digest = hashlib.sha256(json.dumps(files).encode()).hexdigest()[:16]
    cached = cache_home() / f"sandgym/repair/{digest}.json"
    with suppress(OSError, ValueError):  # it is missing, or half-written
        return list(json.loads(cached.read_bytes()))
    log.info("screening edits for the repair tasks, which is needed only once")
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
