"""Stands in for /proc and /dev/fd in a chroot, where nothing can be mounted.

Without them `<(...)`, /dev/stdin and `ps` would fail. So seccomp announces each `open` of the sandbox. Nearly all are
left to the kernel, but for these paths we open the host's file as the sandbox's user, and hand it over. Placeholders in
the chroot answer for `stat`.
"""

import fcntl
import os
import struct
from contextlib import suppress

from sandgym.providers.local.runtime import linux, seccomp

# The kernel's ioctls on a seccomp listener, and their structures.
RECEIVE = 0xC0502100
SEND = 0xC0182101
ADD_DESCRIPTOR = 0x40182103
NOTIFICATION = struct.Struct("QIIiIQ6Q")  # id, pid, flags, call, architecture, address, arguments
RESPONSE = struct.Struct("QqiI")  # id, value, error, flags
NEW_DESCRIPTOR = struct.Struct("QIIII")  # id, flags, ours, theirs, its flags
CONTINUE = 1

MAX_PATH_BYTES = 48  # no path that we answer for is longer
STANDARD_STREAMS = {"/dev/stdin": "0", "/dev/stdout": "1", "/dev/stderr": "2"}
PROCESS_FILES = "cmdline", "comm", "environ", "limits", "stat", "statm", "status"
SYSTEM_FILES = (
    "cpuinfo",
    "loadavg",
    "meminfo",
    "stat",
    "uptime",
    "version",
    "sys/kernel/osrelease",
    "sys/kernel/pid_max",
)
PLACEHOLDER_PROCESS = "self"
LISTING_PATHS = "/proc", "/proc/", "/proc/self/stat"  # `ps` looks for itself first
KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_TRUNC


class ProcEmulation:
    """Answers the calls of `open` of the sandbox whose files are in `root`."""

    def __init__(self, root: str, uid: int) -> None:
        self._proc = f"{root}/proc"
        self._uid = uid

    def answer_open(self, listener: int) -> None:
        """Answer the call that is waiting on a seccomp `listener`."""
        notification = bytearray(NOTIFICATION.size)
        with suppress(FileNotFoundError):  # a signal has ended the call
            fcntl.ioctl(listener, RECEIVE, notification)
            call_id, pid, _, number, _, _, *arguments = NOTIFICATION.unpack(notification)
            is_openat = number == seccomp.NATIVE_CALLS[linux.MACHINE]["openat"]
            address, flags = arguments[1:3] if is_openat else arguments[:2]
            try:
                descriptor = self._open_for(pid, address, flags)
                if descriptor is None:
                    response = RESPONSE.pack(call_id, 0, 0, CONTINUE)
                else:
                    response = RESPONSE.pack(call_id, _inject_descriptor(listener, call_id, descriptor, flags), 0, 0)
            except OSError as error:
                response = RESPONSE.pack(call_id, 0, -(error.errno or 1), 0)
            fcntl.ioctl(listener, SEND, response)

    def _open_for(self, pid: int, address: int, flags: int) -> int | None:
        """Open what process `pid` asks for, or return None if the kernel can."""
        path = ""
        linux.set_file_ids(self._uid)
        try:
            path = _read_path(pid, address)
            return self._open_path(pid, path, flags)
        finally:
            linux.set_file_ids(0)
            if path in LISTING_PATHS:
                self._list_processes()

    def _open_path(self, pid: int, path: str, flags: int) -> int | None:
        folder, _, name = path.rpartition("/")
        number = name if folder in ("/dev/fd", "/proc/self/fd") else STANDARD_STREAMS.get(path, "")
        if number.isdecimal():
            # A named pipe with nobody at its other end must not hold us up.
            descriptor = self._open_process_file(str(pid), f"fd/{number}", flags & KEPT_FLAGS | os.O_NONBLOCK)
            os.set_blocking(descriptor, not flags & os.O_NONBLOCK)
            return descriptor
        if not path.startswith("/proc/") or flags & os.O_ACCMODE != os.O_RDONLY:
            return None
        if path.removeprefix("/proc/") in SYSTEM_FILES:
            return os.open(path, os.O_RDONLY)
        process = folder.removeprefix("/proc/").replace("self", str(pid))
        if name in PROCESS_FILES and process.isdecimal():
            return self._open_process_file(process, name, os.O_RDONLY)
        return None

    def _open_process_file(self, pid: str, name: str, flags: int) -> int:
        """Open a file of a process in the host's /proc. Processes of other users seem not to exist."""
        folder = os.open(f"/proc/{pid}", os.O_PATH)
        try:
            if os.fstat(folder).st_uid != self._uid:
                raise FileNotFoundError(2, "no such process")
            return os.open(name, flags, dir_fd=folder)
        finally:
            os.close(folder)

    def _list_processes(self) -> None:
        """Bring the chroot's /proc up to date, before it is listed."""
        running = set()
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with suppress(OSError):
                if os.stat(f"/proc/{pid}").st_uid == self._uid:
                    running.add(pid)
        listed = set(filter(str.isdecimal, os.listdir(self._proc)))
        for pid in running - listed:
            os.symlink(PLACEHOLDER_PROCESS, f"{self._proc}/{pid}")
        for pid in listed - running:
            os.unlink(f"{self._proc}/{pid}")


def _read_path(pid: int, address: int) -> str:
    """Return the start of the path at `address` in a process's memory, or "" if that is closed to us."""
    try:
        memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, MAX_PATH_BYTES, address).partition(b"\0")[0].decode("latin-1")
        finally:
            os.close(memory)
    except (OSError, OverflowError):
        return ""


def _inject_descriptor(listener: int, call_id: int, descriptor: int, flags: int) -> int:
    """Move `descriptor` into the process that made a call, and return its number there."""
    try:
        request = bytearray(NEW_DESCRIPTOR.pack(call_id, 0, descriptor, 0, flags & os.O_CLOEXEC))
        return int(fcntl.ioctl(listener, ADD_DESCRIPTOR, request))
    finally:
        os.close(descriptor)
