"""Loading the task sets that `tasks import`, `tasks mutate` and `tasks mine` write.

A set is only data: its graders are sandgym's own, and run none of the set's code on the host.
"""

import json
import zlib
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from os.path import lexists
from pathlib import Path
from typing import Any, TypeVar

from sandgym.envs.datasets.commands import upgrade_solution
from sandgym.envs.datasets.set_format import FORMAT_VERSION, GRADING, HEADER, TASKS, SetHeader, TaskRecord
from sandgym.envs.datasets.stored import StoredLine, StoredTask
from sandgym.envs.grading.builtin.answers import AnswerGrader
from sandgym.envs.grading.builtin.function_tests import FunctionTestsGrader
from sandgym.envs.grading.builtin.program_tests import ProgramTestsGrader
from sandgym.envs.grading.builtin.pytest_suite import SuiteGrader
from sandgym.envs.grading.repository.grader import RepositoryGrader
from sandgym.envs.task import Step, Task, Verifier
from sandgym.errors import ConfigError
from sandgym.providers.base import Files
from sandgym.utils.settings import Settings

Model = TypeVar("Model", bound=Settings)

NEEDED_FIELDS = {"programs": ("grading", "test_count"), "repository": ("grading", "checkout"), "answer": ("answer",)}
REPOSITORY_MB = 4096  # of memory, and of storage


def is_set(folder: Path) -> bool:
    """Return whether `folder` holds a generated task set."""
    return lexists(f"{folder}/{HEADER}")


def load_set(folder: Path, id_prefix: str) -> Iterator[StoredTask]:
    """Check each line of a set, and yield its task, which stays on disk."""
    maker = _TaskMaker(folder, id_prefix)
    make_task = maker.make_task  # one object, which all the tasks share
    path = maker.root / TASKS
    offset = 0
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                location = f"{folder / TASKS}, line {number}"
                record = _parse_json(TaskRecord, line, location)
                maker.check_record(record, location)
                stored_line = StoredLine(path, offset, len(line), zlib.crc32(line))
                yield StoredTask(id_prefix + record.id, record.repo, stored_line, make_task)
            offset += len(line)


class _TaskMaker:
    """Turns the lines of one set into tasks."""

    def __init__(self, folder: Path, id_prefix: str) -> None:
        self.root = folder.resolve()
        self._id_prefix = id_prefix
        self._header = _read_header(folder)
        self._spec = replace(self._header.make_sandbox_spec(), hidden=(self.root,))
        self._base: Files = self.root / "base" if (self.root / "base").is_dir() else {}
        self._sources = {name: (self.root / "base" / name).read_bytes() for name in self._header.sources}

    def check_record(self, record: TaskRecord, location: str) -> None:
        """Raise ConfigError if `record` lacks a field or a file that its kind of task needs."""
        for field in NEEDED_FIELDS.get(self._header.grader, ()):
            if not getattr(record, field):
                raise ConfigError(f"{location}: {field}: a task of this set needs it")
        if record.grading and not (self.root / GRADING).is_file():
            raise ConfigError(f"{location}: {GRADING} is missing; copy the set's whole folder")
        if record.checkout and record.checkout.has_tree:
            tree = self.root / "trees" / record.checkout.commit
            if not tree.is_dir() or tree.is_symlink():
                raise ConfigError(f"{location}: the folder {tree} is missing; copy the set's whole folder")

    def make_task(self, line: bytes) -> Task:
        record = _parse_json(TaskRecord, line, TASKS)
        makers = {
            "calls": self._make_function_task,
            "suite": self._make_suite_task,
            "programs": self._make_program_task,
            "repository": self._make_repository_task,
            "answer": self._make_answer_task,
        }
        return makers[self._header.grader](record)

    def _make_function_task(self, record: TaskRecord) -> Task:
        grader = FunctionTestsGrader(record.tests, record.names, self._header.seconds)
        verifier = Verifier(sandbox=self._spec, files=self._base)
        step = _make_step(record, files=record.files, grader=grader, verifier=verifier)
        return self._assemble_task(record, step, files=self._base, sandbox=self._spec)

    def _make_suite_task(self, record: TaskRecord) -> Task:
        header = self._header
        grader = SuiteGrader(self.root / "base", record.files, header.sources, header.required, header.seconds)
        # A task writes all its sources afresh. If it wrote only the file with the bug, `ls -t` would point that out.
        files = ChainMap[str, Any](record.files, self._sources)
        step = _make_step(record, files=files, grader=grader, verifier=Verifier(sandbox=self._spec, files=self._base))
        return self._assemble_task(record, step, files=self._base, sandbox=self._spec)

    def _make_program_task(self, record: TaskRecord) -> Task:
        grader = ProgramTestsGrader(self._locate_grading(record).read, self._header.seconds)
        seconds = grader.total_seconds_for(record.test_count)
        step = _make_step(record, files=record.files, grader=grader, grader_seconds=seconds)
        return self._assemble_task(record, step, sandbox=self._spec)

    def _make_repository_task(self, record: TaskRecord) -> Task:
        checkout = record.checkout
        assert checkout
        image = self._header.image or checkout.image
        spec = replace(
            self._spec, image=image, workdir=checkout.workdir, memory_mb=REPOSITORY_MB, storage_mb=REPOSITORY_MB
        )
        tree: Files = self.root / "trees" / checkout.commit if checkout.has_tree else {}
        files = checkout.list_files() or self._base
        grader = RepositoryGrader(checkout, files, self._locate_grading(record).read, self._header.seconds)
        step = _make_step(
            record,
            files=files,
            setup=checkout.make_setup_command(),
            grader=grader,
            grader_seconds=grader.total_seconds,
            verifier=Verifier(sandbox=spec, files=tree),
        )
        return self._assemble_task(record, step, files=tree, sandbox=spec)

    def _make_answer_task(self, record: TaskRecord) -> Task:
        return self._assemble_task(record, _make_step(record, grader=AnswerGrader(record.answer)), answer_only=True)

    def _assemble_task(self, record: TaskRecord, step: Step, **fields: Any) -> Task:
        task_id = self._id_prefix + record.id
        return Task(id=task_id, kind=record.repo or task_id, repo=record.repo, steps=(step,), **fields)

    def _locate_grading(self, record: TaskRecord) -> StoredLine:
        assert record.grading
        return StoredLine(self.root / GRADING, *record.grading)


def _make_step(record: TaskRecord, **fields: Any) -> Step:
    solution = record.solution and upgrade_solution(record.solution)
    return Step(instruction=record.instruction, solution=solution, **fields)


def _read_header(folder: Path) -> SetHeader:
    root = folder.resolve()
    for name in (HEADER, TASKS, GRADING, "base", "trees"):
        if (root / name).is_symlink():
            raise ConfigError(f"{folder / name}: a link is refused here; copy what it leads to")
    header = _parse_json(SetHeader, (root / HEADER).read_bytes(), str(folder / HEADER))
    for name in header.sources:
        if not (root / "base" / name).resolve().is_relative_to(root):
            raise ConfigError(f"{folder / HEADER}: sources: {name} is outside the set")
    for package in header.parser_packages:
        if not find_spec(package):
            raise ConfigError(f"{folder}: its tests' logs are read by {package}; install sandgym[swe]")
    return header


def _parse_json(model: type[Model], data: bytes, location: str) -> Model:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{location}: not JSON: {error}") from None
    match fields:
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise ConfigError(f"{location}: format_version: {version} is newer than this sandgym reads; upgrade it")
    return model.parse(fields, location)
