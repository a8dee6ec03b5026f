"""Starts a sandbox's programs, as its current user and within its limits."""

import os
import resource
import signal
from collections.abc import Sequence

from sandgym.providers.local.runtime import linux, wire
from sandgym.providers.local.runtime.users import User

NOT_FOUND = 127
FIRST_FREE_DESCRIPTOR = 32


class Programs:
    """Starts programs that join the cgroups of `cgroup_files`. One that cannot start says why on `errors`."""

    def __init__(self, env: dict[str, str], rlimits: dict[int, int], cgroup_files: Sequence[int], errors: int) -> None:
        self.user: User | None = None
        """The user that programs run as, or None for the sandbox's root."""
        self._env = env
        self._rlimits = rlimits
        self._cgroup_files = cgroup_files
        self._errors = errors
        self._bash = self._find("bash")  # once, since the agent may put another ahead of it in PATH

    @property
    def env(self) -> dict[str, str]:
        """The variables of the current user's programs."""
        return self._env | {"HOME": self.user.home} if self.user and self._env["HOME"] == "/root" else self._env

    def start(self, argv: list[str], descriptors: dict[int, int]) -> int:
        """Start a program in a session of its own, with `descriptors` by number, and return its process id."""
        return linux.fork(lambda: self._execute(argv, descriptors))

    def _execute(self, argv: list[str], descriptors: dict[int, int]) -> None:
        errors = linux.copy_descriptor(self._errors, FIRST_FREE_DESCRIPTOR)
        try:
            for cgroup_file in self._cgroup_files:
                os.write(cgroup_file, b"0")
            os.setsid()
            if self.user:
                self.user.take_ids()
            elif os.getuid() != os.geteuid():  # a chroot's supervisor has a real id of its own
                os.setresuid(os.geteuid(), os.geteuid(), os.geteuid())
            for kind, value in self._rlimits.items():
                resource.setrlimit(kind, (value, value))
            copies = {number: linux.copy_descriptor(old, FIRST_FREE_DESCRIPTOR) for number, old in descriptors.items()}
            for number, copy in copies.items():
                os.dup2(copy, number)
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
                signal.signal(number, signal.SIG_DFL)
            os.execve(self._bash if argv[0] == "bash" else self._find(argv[0]), argv, self.env)
        except (OSError, ValueError) as error:
            os.write(errors, os.fsencode(f"could not start {argv[0]}: {wire.describe_error(error)}\n"))
            os._exit(NOT_FOUND)

    def _find(self, name: str) -> str:
        if "/" in name:
            return name
        for folder in self._env["PATH"].split(":"):
            path = f"{folder}/{name}"
            if os.path.isfile(path) and os.access(path, os.X_OK):
                return path
        raise ValueError(f"{name} not found in $PATH")
