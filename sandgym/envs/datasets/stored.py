"""Tasks that stay on disk until they are used, so that a run's memory does not grow with the text of its tasks."""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import overload

from sandgym.envs.task import Task
from sandgym.errors import RunError


@dataclass(frozen=True, slots=True)
class StoredLine:
    """Where a line of a file is, with a checksum of what it held when the run began."""

    path: Path
    offset: int
    length: int
    checksum: int

    def read(self) -> bytes:
        """Read the line. Raises RunError if it is no longer what it was."""
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                line = file.read(self.length)
        except OSError as error:
            raise RunError(f"cannot read {self.path}: {error.strerror}; a task set must stay in place") from None
        if zlib.crc32(line) != self.checksum:
            raise RunError(f"{self.path} has changed; a task set that is in use, and its grading.jsonl, must not")
        return line


@dataclass(frozen=True, slots=True)
class StoredTask:
    """A task of a generated set: the fields that decide its split, and the line that `make_task` makes it from."""

    id: str
    repo: str
    line: StoredLine
    make_task: Callable[[bytes], Task]
    split = None  # as a Task has it: a set leaves the split to the run


FixedTask = Task | StoredTask
"""A task that no family makes, in memory or on disk."""


def read_task(task: FixedTask) -> Task:
    """Return the task itself, from disk if it is stored."""
    return task.make_task(task.line.read()) if isinstance(task, StoredTask) else task


class LazyTasks(Sequence[Task]):
    """A sequence of tasks that reads each stored one when it is asked for, and keeps none."""

    def __init__(self, entries: Iterable[FixedTask]) -> None:
        self.entries = tuple(entries)

    def digest(self) -> str:
        """Return a hash of the tasks' ids and instructions."""
        entries = [(task.id, [step.instruction for step in task.steps]) for task in self]
        return hashlib.sha256(repr(entries).encode()).hexdigest()[:16]

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Task]:
        return map(read_task, self.entries)

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> "LazyTasks": ...
    def __getitem__(self, index: int | slice) -> "Task | LazyTasks":
        return LazyTasks(self.entries[index]) if isinstance(index, slice) else read_task(self.entries[index])
