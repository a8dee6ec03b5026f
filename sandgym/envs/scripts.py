"""Running a task's `test.sh` or `solve.sh`."""

import codecs
import re
import shlex
from pathlib import Path

from sandgym.envs.task import Script
from sandgym.providers.base import Shell


async def install(script: Script, shell: Shell, path: str) -> str:
    """Upload the folder of the script at `path`, and return the command that runs it."""
    folder, _, name = path.rpartition("/")
    await shell.upload(script.files, folder)
    if isinstance(script.files, Path) and (mended := _mended(script.files, name)):
        await shell.upload(mended, folder)
    variables = "".join(f"{name}={shlex.quote(value)} " for name, value in script.env.items())
    return f"if [ -x {path} ]; then {variables}{path}; else {variables}bash {path}; fi"


def solution_commands(solution: Script | str | tuple[str, ...]) -> tuple[str, ...]:
    """As an agent could type them, with no /solution folder to draw on."""
    if not isinstance(solution, Script):
        return (solution,) if isinstance(solution, str) else solution
    files = solution.files
    data = (files / "solve.sh").read_bytes() if isinstance(files, Path) else files["solve.sh"]
    text = (data if isinstance(data, str) else data.decode("utf-8-sig", "replace")).replace("\r\n", "\n")
    return (re.sub(r"\A#!.*", "", text).strip(),)


def _mended(folder: Path, entry: str) -> dict[str, bytes]:
    """Scripts saved with a BOM or carriage returns, and an `entry` with no run bit, which a #! line then gets."""
    mended = {}
    for path in folder.rglob("*.sh"):
        if path.is_file() and not path.is_symlink():
            name, data = str(path.relative_to(folder)), path.read_bytes()
            clean = data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
            if clean != data or (name == entry and not path.stat().st_mode & 0o001):
                mended[name] = clean
    return mended
