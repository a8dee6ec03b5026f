"""The system calls that Python's `os` lacks."""

import ctypes
import fcntl
import os
import signal
import struct
from collections.abc import Callable, Collection
from contextlib import suppress

CLONE_NEWNS = 0x20000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

PR_SET_DUMPABLE = 4
PR_SET_NAME = 15
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
CAPABILITY_VERSION = 0x20080522

MACHINE = os.uname().machine
SYS_CLONE = {"x86_64": 56, "ppc64le": 120}.get(MACHINE, 220)
MAX_DESCRIPTOR = 1024  # none of these processes has nearly as many

# With PyDLL a call keeps the interpreter's lock, so a child of `clone` wakes up holding it.
_libc = ctypes.PyDLL(None, use_errno=True)


def call(function: str, *arguments: int | str | bytes | ctypes.Array[ctypes.c_char] | None) -> int:
    """Call a function of the C library. Raise OSError if it fails."""
    converted = [
        ctypes.c_long(value) if isinstance(value, int) else os.fsencode(value) if isinstance(value, str) else value
        for value in arguments
    ]
    result: int = getattr(_libc, function)(*converted)
    if result < 0:
        number = ctypes.get_errno()
        subject = " ".join([function, *(value for value in arguments[:2] if isinstance(value, str))])
        raise OSError(number, f"{subject}: {os.strerror(number)}")
    return result


def prctl(option: int, value: int | bytes) -> None:
    """Set an attribute of this process."""
    call("prctl", option, value, 0, 0, 0)


def fork(child: Callable[[], object], namespaces: int = 0) -> int:
    """Run `child` in a copy of this process that has new `namespaces`, and return its process id."""
    pid = call("syscall", SYS_CLONE, namespaces | signal.SIGCHLD, 0, 0, 0, 0)
    if pid:
        return pid
    status = 1
    try:
        child()
        status = 0
    finally:
        os._exit(status)  # it must never return into its parent's code


def close_other_descriptors(keep: Collection[int]) -> None:
    """Close every descriptor but the standard three and those in `keep`."""
    first = 3
    for descriptor in (*sorted(keep), MAX_DESCRIPTOR):
        if first < descriptor:
            os.closerange(first, descriptor)
        first = descriptor + 1


def copy_descriptor(descriptor: int, lowest: int) -> int:
    """Return a copy of `descriptor` that is numbered `lowest` or more, and that no program inherits."""
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, lowest)


def limit_capabilities(keep: Collection[int]) -> None:
    """Give up every capability but those numbered in `keep`, all of which are below 32."""
    mask = sum(1 << number for number in keep)
    effective_permitted_inheritable = struct.pack("6I", mask, mask, 0, 0, 0, 0)
    call("capset", struct.pack("Ii", CAPABILITY_VERSION, 0), effective_permitted_inheritable)


def limit_inherited_capabilities(keep: Collection[int]) -> None:
    """Keep the programs that this process and its children execute from getting any capability outside `keep`."""
    for number in range(64):
        if number not in keep and _libc.prctl(PR_CAPBSET_DROP, number, 0, 0, 0) < 0:
            return  # past the last one that this kernel knows


def set_file_ids(uid: int) -> None:
    """Reach files as the user and the group that are both numbered `uid`, while still signalling as before."""
    _libc.setfsgid(uid)
    _libc.setfsuid(uid)


def rename_process(name: str) -> None:
    """Replace this process's name and command line, which has the host's paths and would match `pkill -f python`."""
    with open("/proc/self/stat", "rb") as stat:
        start, end = map(int, stat.read().rpartition(b") ")[2].split()[45:47])
    if start:  # gVisor does not tell
        ctypes.memmove(start, name.encode().ljust(end - start, b"\0"), end - start)
    prctl(PR_SET_NAME, name.encode())


def kill_all(signal_number: int) -> None:
    """Signal every other process of the sandbox. Raise ValueError where that could reach the host's too."""
    has_own_namespace = os.getpid() == 1
    has_supervisors_ids = os.getuid() == os.geteuid() + 1 and os.geteuid() != 0  # see chroot_init.py
    if not (has_own_namespace or has_supervisors_ids):
        raise ValueError("this process is not confined")
    _libc.kill(-1, signal_number)


def wait_for_children() -> None:
    """Wait until this process has no child left."""
    with suppress(ChildProcessError):
        while True:
            os.wait()
