"""Running a task's `test.sh` or `solve.sh`."""

import codecs
import shlex
from pathlib import Path

from sandgym.envs.task import Script
from sandgym.providers.base import Shell

# Shell scripts saved on Windows: drop the BOM and the carriage returns. Other files stay byte for byte.
TIDY = r"LC_ALL=C find {} -type f -name '*.sh' -exec sed -i $'1s/^\xef\xbb\xbf//; s/\r$//' '{{}}' +"


async def install(script: Script, shell: Shell, path: str) -> str:
    """Upload the folder of the script at `path`, and return the command that runs it."""
    folder = path.rpartition("/")[0]
    await shell.upload(script.files, folder)
    if _needs_tidying(script):
        await shell.exec(TIDY.format(folder))
    variables = "".join(f"{name}={shlex.quote(value)} " for name, value in script.env.items())
    return f"[ -x {path} ] || chmod +x {path}; {variables}{path}"


def _needs_tidying(script: Script) -> bool:
    return isinstance(script.files, Path) and any(
        b"\r\n" in (data := path.read_bytes()) or data.startswith(codecs.BOM_UTF8)
        for path in script.files.rglob("*.sh")
        if path.is_file()
    )
