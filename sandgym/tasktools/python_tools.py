"""Giving a repository's sandboxes what its tests need: pytest, and any packages that the user names."""

import logging
from collections.abc import Sequence
from pathlib import Path

from sandgym.envs.grading.builtin.host_packages import read_host_packages
from sandgym.errors import ConfigError
from sandgym.providers.base import DEFAULT_WORKDIR, Provider, SandboxSpec

log = logging.getLogger(__name__)

PYTEST_ZIP = ".tools/pytest.zip"
PACKAGES = ".tools/packages"
PYTHON_PATH = ":".join(f"{DEFAULT_WORKDIR}/{folder}" for folder in ("src", "", PYTEST_ZIP, PACKAGES))
# Compiled by the sandbox's own Python, or every run of the tests would spend a second on it.
PACK_PYTEST = "cd /tmp/tools && python3 -m compileall -q -b . ; python3 -m zipfile -c /tmp/pytest.zip *"
PACK_SECONDS = 600
MAX_ZIP_BYTES = 2**27


async def add_python_tools(
    provider: Provider, spec: SandboxSpec, base: Path, packages: Sequence[str], programs: Sequence[str] = ()
) -> None:
    """Check that the sandboxes run and have `programs`. Add `packages` to `base`, and pytest if they lack it."""
    for name, data in read_host_packages(packages).items():
        _write_file(base / PACKAGES / name, data)
    for warning in await provider.check(spec):
        log.warning(warning)
    await provider.plan([spec], 1)
    async with provider.open(spec) as sandbox:
        for program in ("python3", *programs):
            if (await sandbox.exec(f"command -v {program}")).exit_code:
                raise ConfigError(f"the sandbox has no {program}; give an --image that has it")
        if (await sandbox.exec("python3 -c 'import pytest'")).exit_code:
            await sandbox.upload(read_host_packages(["pytest"]), "/tmp/tools")
            await sandbox.exec(PACK_PYTEST, timeout=PACK_SECONDS)
            _write_file(base / PYTEST_ZIP, await sandbox.download("/tmp/pytest.zip", limit=MAX_ZIP_BYTES) or b"")


def _write_file(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
