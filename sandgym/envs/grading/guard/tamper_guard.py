"""Undoing the cheats that work on any Python grader: planted hooks, shadowed modules, and replaced programs.

What the agent added is removed, and what it changed is put back. A file that the task itself names is left alone.
"""

import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from sandgym.envs.grading.guard.pytest_config import read_pytest_options
from sandgym.envs.task import Task
from sandgym.errors import SandboxError
from sandgym.providers.base import Executable, Files, Shell

LIST_COMMAND = f"({Path(__file__).with_name('tamper_guard.sh').read_text()}) 2>/dev/null"
TIMEOUT_SECONDS = 120
MAX_BYTES = 128 * 2**20
MAX_CONFIG_BYTES = 2**20
RUNS_PYTHON = re.compile(r"\b(python[\d.]*|pytest|uvx?|tox)\b")
RUNS_A_MODULE = re.compile(r"\bpython[\d.]*( -\w+)* -m\b")  # which puts the working directory first on the path
RUNNER_MODULES = {"pytest", "_pytest", "pluggy", "iniconfig", "py", "unittest"}
RUNNER_DEPENDENCIES = {"pygments", "packaging", "exceptiongroup", "tomli", *sys.stdlib_module_names}
NO_DIGEST = "-"


class WatchedFile(NamedTuple):
    """A file that tamper_guard.sh lists."""

    kind: str
    """`hook` for a file that Python or pytest loads by itself, `config` for one that may hold pytest's options among
    others, `module` for one that could shadow an import, or `tool` for a program on PATH."""
    digest: str
    """Its SHA-256, or NO_DIGEST if changes to it are not tracked."""


@dataclass(frozen=True)
class TamperGuard:
    """A record of the watched files before the agent acts, from which they are restored before grading."""

    original_files: dict[str, WatchedFile]
    contents: dict[str, bytes]
    """Each watched file's content by digest. All of a run's episodes share it, so a file is downloaded once."""

    @staticmethod
    async def snapshot(shell: Shell, contents: dict[str, bytes]) -> "TamperGuard":
        """Record the watched files, and add any that are new to `contents`."""
        files = await _list_watched_files(shell)
        for path, file in files.items():
            if file.digest != NO_DIGEST and file.digest not in contents:
                contents[file.digest] = await shell.download(path, limit=MAX_BYTES) or b""
        return TamperGuard(files, contents)

    async def restore(self, shell: Shell, task: Task, test_script: str) -> list[str]:
        """Undo the agent's changes to guarded files, and return their paths."""
        current_files = await _list_watched_files(shell)
        task_text = "\n".join(step.instruction + _format_file_names(step.files) for step in task.steps)
        tools = {PurePosixPath(path).name for path, file in self.original_files.items() if file.kind == "tool"}

        new_options = await self._find_new_options(shell, current_files)

        def is_guarded(path: PurePosixPath, kind: str) -> bool:
            if kind == "config":  # naming the file is not enough, as most edits to it are not about pytest
                return str(path) in new_options and not (_mentions(task_text, path.name) and "pytest" in task_text)
            if kind == "tool":
                return path.name in tools
            if kind == "hook":
                return not _mentions(task_text, path.name if path.is_relative_to(shell.workdir) else str(path))
            return _shadows_test_runner(path, task_text, test_script)

        added = [
            path
            for path, file in current_files.items()
            if path not in self.original_files and is_guarded(PurePosixPath(path), file.kind)
        ]
        changed = {}  # original contents, by path from the root
        for path, file in self.original_files.items():
            has_changed = file.digest != NO_DIGEST and current_files.get(path) != file
            if has_changed and is_guarded(PurePosixPath(path), file.kind):
                content = self.contents[file.digest]
                changed[path[1:]] = Executable(content) if file.kind == "tool" else bytes(content)
        if added:
            # On `local` a file in / is a mount point for the grader, and can only be emptied.
            await shell.exec(f'for p in {shlex.join(added)}; do rm -f "$p" || : >"$p"; done', timeout=TIMEOUT_SECONDS)
        if changed:
            await shell.upload(changed, "/")
        return [*added, *(f"/{path}" for path in changed)]

    async def _find_new_options(self, shell: Shell, current_files: dict[str, WatchedFile]) -> list[str]:
        """List the config files in which pytest's options are no longer the original ones."""
        paths = []
        for path, file in current_files.items():
            original = self.original_files.get(path)
            if file.kind != "config" or file == original:
                continue
            name = PurePosixPath(path).name
            before = read_pytest_options(name, self.contents.get(original.digest, b"") if original else b"")
            if read_pytest_options(name, await shell.download(path, limit=MAX_CONFIG_BYTES) or b"") != before:
                paths.append(path)
        return paths


def _shadows_test_runner(path: PurePosixPath, task_text: str, test_script: str) -> bool:
    """Return whether a module would replace the test runner, or an import of its that the task did not ask for."""
    module_path = path.parent if path.name.startswith("__init__.") else path
    name = module_path.name.partition(".")[0]
    if name in RUNNER_MODULES:
        return True
    if name not in RUNNER_DEPENDENCIES or not RUNS_A_MODULE.search(test_script):
        return False
    is_named = re.search(rf"`{re.escape(name)}`|\b(module|package) (named |called )?{re.escape(name)}\b", task_text)
    return not (is_named or _mentions(task_text, f"{name}.py") or _mentions(task_text, f"{name}/"))


def _mentions(text: str, name: str) -> bool:
    """Return whether `text` has a file's or folder's name, and not merely a longer name that contains it."""
    boundary = "" if name.endswith("/") else r"\b"
    return bool(re.search(rf"(?<![\w.-]){re.escape(name)}{boundary}", text))


async def _list_watched_files(shell: Shell) -> dict[str, WatchedFile]:
    result = await shell.exec(LIST_COMMAND, timeout=TIMEOUT_SECONDS, limit=2**22)
    *lines, end_marker = result.output.split("\0")
    entries = [line.split(" ", 2) for line in lines]
    if end_marker != "end" or any(len(entry) != 3 for entry in entries):
        raise SandboxError("the guard could not list the sandbox's files")
    files: dict[str, WatchedFile] = {}
    for kind, digest, path in entries:
        if path.startswith("/"):  # PATH may hold a relative folder
            files.setdefault(path.replace("//", "/"), WatchedFile(kind, digest))
    return files


def _format_file_names(files: Files) -> str:
    paths = files.rglob("*") if isinstance(files, Path) else files
    return "".join(f"\n{path}" for path in paths)
