"""Installs a program into the cache, with a Python of its own, so that a task's image needs neither."""

import asyncio
import fcntl
import hashlib
import logging
import os
import platform
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from sandgym.errors import ConfigError
from sandgym.utils.settings import cache_home

log = logging.getLogger(__name__)

INSTALLED = ".installed"
# The relay needs Python. Most programs search with ripgrep, and would download it.
COMMON_PACKAGES = "python=3.12", "pip", "ripgrep"
NODE = "nodejs=22"
ARCHITECTURE = {"x86_64": "x64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())  # in npm's words


@dataclass(frozen=True)
class Installation:
    """A conda-forge environment with one npm package, or with the pinned Python packages of `requirements`."""

    name: str
    npm: str | None = None
    requirements: Path | None = None

    @property
    def mount_point(self) -> str:
        """Where a sandbox sees it."""
        return f"/.agent-{self.name}"

    @property
    def folder(self) -> Path:
        """Where the host keeps it. Other versions get other folders."""
        pins = COMMON_PACKAGES, NODE, self.npm, self.requirements and self.requirements.read_text()
        return cache_home() / f"sandgym/programs/{self.name}-{hashlib.sha256(repr(pins).encode()).hexdigest()[:12]}"

    async def install(self) -> Path:
        """Install it, unless that has been done, and return its folder."""
        folder = self.folder
        if not (folder / INSTALLED).exists():
            await asyncio.to_thread(self._install_once, folder)
        return folder

    def _install_once(self, folder: Path) -> None:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{folder}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # other runs and workers wait for the first
            if (folder / INSTALLED).exists():
                return
            log.info("installing %s into %s, once", self.name, folder)
            shutil.rmtree(folder, ignore_errors=True)
            for command in self._list_commands(folder):
                self._run(command, folder)
            (folder / "tools").mkdir()
            (folder / "tools/rg").symlink_to("../bin/rg")  # only this goes on PATH, or the task would get our Python
            self._run(["chmod", "-R", "a+rX", str(folder)], folder)
            (folder / INSTALLED).touch()  # last, since `install` trusts it without taking the lock

    def _list_commands(self, folder: Path) -> list[list[str]]:
        conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if not conda:
            raise ConfigError(f"agent: {self.name} is installed with micromamba, mamba or conda, and none is on PATH")
        create = [conda, "create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge"]
        create += ["--prefix", str(folder), *COMMON_PACKAGES]
        if self.npm:
            npm = [f"{folder}/bin/npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--omit=optional"]
            return [[*create, NODE], [*npm, "--prefix", f"{folder}/program", self.npm]]
        pip = [f"{folder}/bin/python", "-s", "-m", "pip", "install", "--quiet", "--no-deps"]
        return [create, [*pip, "--requirement", str(self.requirements)]]

    def _run(self, command: list[str], folder: Path) -> None:
        variables = {**os.environ, "PATH": f"{folder}/bin:{os.environ.get('PATH', os.defpath)}", "PYTHONPATH": ""}
        result = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
        if result.returncode:
            output = (result.stdout + result.stderr).decode(errors="replace").strip()[-600:]
            raise ConfigError(f"agent: could not install {self.name} with {Path(command[0]).name}: {output}")
