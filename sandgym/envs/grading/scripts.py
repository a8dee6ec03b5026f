"""Running a task's `test.sh` or `solve.sh`."""

import os
import re
import shlex
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path

from sandgym.envs.task import Script
from sandgym.providers.base import Executable, Shell
from sandgym.utils.text import MAX_TEXT_BYTES, decode_text, read_text

ENV_FILE = ".sandgym-env"
IGNORE_FILE = ".harborignore"
SOLUTION = "/solution/solve.sh"


async def install_script(script: Script, shell: Shell, path: str, env: Mapping[str, str] | None = None) -> str:
    """Upload a script's folder so that its entry point is at `path`, and return the command that runs it.

    `script.env` overrides `env`.
    """
    folder, _, name = path.rpartition("/")
    for files in filter(None, (script.base, script.files)):
        if isinstance(files, Path) and script.ignore_root and any(files.rglob(IGNORE_FILE)):
            files = _read_unignored_files(files, script.ignore_root)
        await shell.upload(files, folder)
        replacements = _prepare_shell_scripts(files, name)
        if replacements:
            await shell.upload(replacements, folder)
    command = f"if [ -x {path} ]; then {path}; else bash {path}; fi"
    variables = {**(env or {}), **script.env}
    if variables:
        # In a file, since commands are recorded and a value may be a secret of the host's.
        exports = "".join(f"export {key}={shlex.quote(value)}\n" for key, value in variables.items())
        await shell.upload({ENV_FILE: exports}, folder)
        return f"(. {folder}/{ENV_FILE}; {command})"
    return command


def read_script_text(script: Script, name: str) -> str:
    """Return the text of one of the script's files, or "" if it has none of that name."""
    if not isinstance(script.files, Path):
        data = script.files.get(name, "")
        return data if isinstance(data, str) else _normalize_script(data).decode(errors="replace")
    for folder in filter(None, (script.files, script.base)):
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                size = min(os.fstat(file.fileno()).st_size, MAX_TEXT_BYTES)  # asking for the limit would allocate it
                return _normalize_script(file.read(size)).decode(errors="replace")
    return ""


def script_mentions(script: Script, words: Sequence[str]) -> bool:
    """Return whether any of the script's files holds one of `words`."""
    test_script = read_script_text(script, "test.sh")
    if any(word in test_script for word in words):  # the usual case, which needs no other file
        return True
    texts = []
    for files in filter(None, (script.files, script.base)):
        if isinstance(files, Path):
            paths = [path for path in files.rglob("*") if path.is_file() and path.stat().st_size < MAX_TEXT_BYTES]
            texts += [path.read_text(errors="replace") for path in paths]
        else:
            texts += [data if isinstance(data, str) else data.decode(errors="replace") for data in files.values()]
    return any(word in text for text in texts for word in words)


async def prepare_solution(solution: Script | str | tuple[str, ...], shell: Shell) -> tuple[str, ...]:
    """Upload a solution's files, if it has any, and return the commands that run it."""
    if isinstance(solution, Script):
        return (await install_script(solution, shell, SOLUTION),)
    return solution_commands(solution)


def solution_commands(solution: Script | str | tuple[str, ...]) -> tuple[str, ...]:
    """Return a solution as commands that an agent could type, with no /solution folder."""
    if isinstance(solution, Script):
        return (re.sub(r"\A#!.*", "", read_script_text(solution, "solve.sh")).strip(),)
    return (solution,) if isinstance(solution, str) else solution


def _read_unignored_files(folder: Path, root: Path) -> dict[str, bytes]:
    """Read the files in `folder`, except those that link out of `root`, or that a .harborignore above them matches."""
    import pathspec

    rules = {
        path.parent: pathspec.GitIgnoreSpec.from_lines(read_text(path).splitlines())
        for path in folder.rglob(IGNORE_FILE)
        if path.is_file()
    }

    def is_ignored(path: Path) -> bool:
        for parent in path.parents:  # the nearest rule that matches decides
            if parent in rules and (verdict := rules[parent].check_file(path.relative_to(parent)).include) is not None:
                return verdict
        return False

    files = {}
    for path in folder.rglob("*"):
        if path.is_file() and path.resolve().is_relative_to(root) and path.name != IGNORE_FILE and not is_ignored(path):
            data = path.read_bytes()
            files[str(path.relative_to(folder))] = Executable(data) if path.stat().st_mode & 0o100 else data
    return files


def _prepare_shell_scripts(files: Path | Mapping[str, str | bytes], entry_point: str) -> dict[str, bytes]:
    """Return normalized copies of the .sh files that would not run as they are.

    These are scripts saved as Windows saves them, and an entry point with no execute bit: uploading a file as bytes
    sets that bit if it has a #! line.
    """
    if isinstance(files, Path):
        paths = [f"{folder}/{name}" for folder, _, names in os.walk(files) for name in names if name.endswith(".sh")]
        regular_paths = [path for path in paths if stat.S_ISREG(os.lstat(path).st_mode)]
        scripts = {path.removeprefix(f"{files}/"): Path(path).read_bytes() for path in regular_paths}
        lacks_execute_bit = entry_point in scripts and not (files / entry_point).stat().st_mode & 0o001
    else:
        scripts = {name: data for name, data in files.items() if name.endswith(".sh") and isinstance(data, bytes)}
        lacks_execute_bit = False
    replacements = {}
    for name, data in scripts.items():
        normalized = _normalize_script(data)
        if normalized != data or (name == entry_point and lacks_execute_bit):
            replacements[name] = normalized
    return replacements


def _normalize_script(data: bytes) -> bytes:
    """Convert a script to UTF-8 with LF line ends. Bytes that are not UTF-8, and a CR inside a line, stay."""
    try:
        text = decode_text(data, "surrogateescape", newline="")
    except UnicodeDecodeError:  # damaged UTF-16, which that handler cannot escape
        text = decode_text(data, "replace", newline="")
    text = text.removeprefix("\ufeff")  # converting a file with a BOM to UTF-16 gives it a second one
    line_end = "\r\n" if "\n" in text else "\r"
    return text.replace(line_end, "\n").encode(errors="surrogateescape")
