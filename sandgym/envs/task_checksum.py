"""Telling whether two runs had the same task under one id, also where its folder was moved or edited in between."""

import asyncio
import hashlib
from contextlib import suppress
from pathlib import Path

from sandgym.envs.task import Script, Task
from sandgym.providers.base import Files


class TaskChecksums:
    """Hashes tasks' instructions, files, images and test scripts. One serves a run, and reads each folder once."""

    def __init__(self) -> None:
        self._by_folder: dict[Path, bytes] = {}

    async def compute(self, task: Task) -> str:
        """Return a task's hash. It cannot cover a grader that is a function."""
        file_sets = [task.files, task.sandbox.build]
        for step in task.steps:
            file_sets.append(step.files)
            if isinstance(step.grader, Script):
                file_sets += [step.grader.files, step.grader.base]
        settings = [(step.instruction, step.setup) for step in task.steps], task.sandbox.image
        contents = [await self._hash_files(files) for files in file_sets if files]
        return hashlib.sha256(repr((settings, contents)).encode()).hexdigest()[:16]

    async def _hash_files(self, files: Files) -> bytes:
        if not isinstance(files, Path):
            return hashlib.sha256(repr(sorted(files.items())).encode()).digest()
        if files not in self._by_folder:
            self._by_folder[files] = await asyncio.to_thread(_hash_folder, files)
        return self._by_folder[files]


def _hash_folder(folder: Path) -> bytes:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        with suppress(OSError):  # a file that cannot be read fails the episode elsewhere
            if path.is_file() and not path.is_symlink() and "__pycache__" not in path.parts:
                with path.open("rb") as file:
                    digest.update(bytes(path.relative_to(folder)) + hashlib.file_digest(file, "sha256").digest())
    return digest.digest()
