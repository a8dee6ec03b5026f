"""Finds and kills the processes that a command started, and spares those of earlier commands."""

import os
import signal
from contextlib import suppress

from sandgym.providers.local.runtime import linux


def list_pids(proc_dir: int) -> set[str]:
    """Return the ids of the processes in a /proc."""
    return set(filter(str.isdecimal, os.listdir(proc_dir)))


def kill_new_processes(proc_dir: int, earlier_pids: set[str], shell: int) -> None:
    """Kill the shell, and each new process that is its descendant or an orphan.

    Everything is stopped first, which beats a fork bomb.
    """
    linux.kill_all(signal.SIGSTOP)
    parents = {pid: _read_parent(proc_dir, pid) for pid in list_pids(proc_dir) - earlier_pids}
    victims = [shell]
    for pid, ancestor in parents.items():
        while ancestor in parents:
            ancestor = parents[ancestor]
        if ancestor in (str(os.getpid()), str(shell)):
            victims.append(int(pid))
    for victim in victims:
        with suppress(ProcessLookupError):
            os.kill(victim, signal.SIGKILL)
    linux.kill_all(signal.SIGCONT)


def _read_parent(proc_dir: int, pid: str) -> str:
    """Return the id of a process's parent, or "" if it has ended."""
    try:
        with open(os.open(f"{pid}/stat", os.O_RDONLY, dir_fd=proc_dir), "rb") as stat:
            return stat.read().rpartition(b") ")[2].split()[1].decode()
    except (OSError, IndexError):
        return ""
