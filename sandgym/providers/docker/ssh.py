"""Reaches the engine of `DOCKER_HOST=ssh://`, by forwarding its socket over one connection.

Docker's own client opens a connection for each request, and sshd by default refuses more than ten at once.
"""

import shutil
import subprocess
import tempfile
import threading
from pathlib import Path
from urllib.parse import unquote, urlsplit

from sandgym.errors import ConfigError

OPTIONS = "BatchMode=yes", "ConnectTimeout=30", "ServerAliveInterval=15", "ExitOnForwardFailure=yes", "ControlPath=none"
FIND_ENGINE = "docker context inspect --format '{{.Endpoints.docker.Host}}'"
READY = "sandgym-ready"


class SshForward:
    """A socket here that leads to the remote engine's. Its methods block."""

    def __init__(self, url: str) -> None:
        self._url = url
        parts = urlsplit(url)
        if not shutil.which("ssh"):
            raise ConfigError(f"{url} needs ssh, which is not on PATH: install the openssh-client package")
        self._ssh = ["ssh", "-T", *(f"-o{option}" for option in OPTIONS)]
        self._ssh += [f"-l{unquote(parts.username)}"] if parts.username else []
        self._ssh += [f"-p{parts.port}"] if parts.port else []
        self._host = parts.hostname or ""
        self._remote_socket = parts.path if parts.path.strip("/") else self._find_remote_socket()
        self._folder = tempfile.TemporaryDirectory(prefix="sandgym-")  # which only this user can enter
        self.socket_path = Path(self._folder.name, "docker.sock")
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def ensure_connected(self) -> None:
        """Connect, unless the connection is still up. Raises ConnectionError if that fails."""
        with self._lock:
            if self._process and self._process.poll() is None:
                return
            self._disconnect()
            self.socket_path.unlink(missing_ok=True)
            # However we exit, `cat` sees its stdin close, and ssh ends with it.
            argv = [*self._ssh, f"-L{self.socket_path}:{self._remote_socket}", "--", self._host, f"echo {READY}; cat"]
            errors = Path(self._folder.name, "errors")
            with errors.open("w") as stderr:
                self._process = subprocess.Popen(
                    argv,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=stderr,
                    text=True,
                    start_new_session=True,
                )
            assert self._process.stdout
            if not any(line.strip() == READY for line in self._process.stdout):
                self._disconnect()
                raise ConnectionError(f"ssh to {self._url} failed: {' '.join(errors.read_text().split())[-300:]}")

    def close(self) -> None:
        """End the connection."""
        self._disconnect()
        self._folder.cleanup()

    def _disconnect(self) -> None:
        if self._process:
            with self._process:
                self._process.kill()
            self._process = None

    def _find_remote_socket(self) -> str:
        argv = [*self._ssh, "--", self._host, FIND_ENGINE]
        answer = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        address = answer.stdout.strip().rpartition("\n")[2]
        if answer.returncode or not address.startswith("unix://"):
            problem = " ".join(answer.stderr.split())[-300:] or f"its engine is at '{address}', and not on a socket"
            raise ConfigError(f"no Docker engine answers at {self._url} ({problem}); ssh must log in with no prompt")
        return address.removeprefix("unix://")
