"""Grading a repository by its pristine pytest suite, in a second sandbox that gets only the agent's source files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sandgym.envs.grading.artifacts import download_artifacts
from sandgym.envs.grading.graders import Grade, shorten_output
from sandgym.envs.grading.guard.change_review import find_restricted_change
from sandgym.envs.grading.pytest_runner import run_suite
from sandgym.envs.task import Artifact
from sandgym.providers.base import Shell

MAX_ADDED_BYTES = 2**16  # to one file, which bounds what the host has to parse


@dataclass(frozen=True)
class SuiteGrader:
    """Gives 1 if all the `required` tests pass on the agent's versions of the files in `sources`.

    The task began as the folder `base` with `buggy_files` in place, which is known to fail.
    """

    base: Path
    buggy_files: Mapping[str, str]
    sources: tuple[str, ...]
    required: tuple[str, ...]
    seconds: float

    async def __call__(self, agent_shell: Shell, verifier_shell: Shell) -> Grade:
        files = await download_artifacts(agent_shell, [Artifact(name) for name in self.sources])
        changed = {}
        for name in self.sources:
            data = files.get(f"{agent_shell.workdir}/{name}".lstrip("/"))
            if data is None:  # the pristine file would take its place
                return Grade(0, f"{name} is gone")
            if data != self._read_starting_file(name):
                changed[name] = data
        if not changed:
            return Grade(0, "no source file has changed")
        refusal = self._review(changed)  # not on a thread, as `ast.parse` is not thread-safe in Python 3.11
        if refusal:
            return refusal
        await verifier_shell.upload(files, "/")
        report = await run_suite(verifier_shell, self.seconds)
        required = [report.node_ids.get(name, name) for name in self.required]
        failed = [name for name in required if name not in report.passed]
        if failed and not report.finished:
            return Grade(0, f"pytest did not finish: {report.output}")
        lines = [f"FAILED {name}: {report.failures.get(name, 'it did not run'):.200}\n" for name in failed]
        return Grade(0 if failed else 1, shorten_output("".join(lines)))

    def _review(self, changed: Mapping[str, bytes]) -> Grade | None:
        """Return the grade of a change that must not be run, or None if it may be."""
        for name, submitted in changed.items():
            starting = self._read_starting_file(name)
            if len(submitted) > len(starting) + MAX_ADDED_BYTES:
                return Grade(0, f"{name} has grown by more than {MAX_ADDED_BYTES // 2**10} kB")
            try:
                restricted = find_restricted_change((self.base / name).read_bytes(), starting, submitted)
            except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
                return Grade(0, f"{name} is not valid Python: {error}")
            if restricted:
                return Grade.for_cheat(f"the change to {name} uses {restricted:.100}, which can subvert the tests")
        return None

    def _read_starting_file(self, name: str) -> bytes:
        return self.buggy_files[name].encode() if name in self.buggy_files else (self.base / name).read_bytes()
