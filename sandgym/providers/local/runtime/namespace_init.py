"""The init of a sandbox in namespaces. Like a pod's pause process, it owns the sandbox's files and network.

It is process 1 of a namespace that holds every other process of the sandbox, so the kernel kills them if it dies.
"""

import fcntl
import os
import select
import signal
import socket
import struct
from collections.abc import Sequence
from contextlib import closing

from sandgym.providers.local.runtime import filesystem, linux, wire
from sandgym.providers.local.runtime.supervisor import Supervisor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NAMESPACES = linux.CLONE_NEWUSER | linux.CLONE_NEWNS | linux.CLONE_NEWPID | linux.CLONE_NEWNET | linux.CLONE_NEWUTS
SUPERVISOR_NAMESPACES = linux.CLONE_NEWNS | linux.CLONE_NEWPID | linux.CLONE_NEWIPC

# Docker's defaults without raw sockets, devices and audit: enough to be root of the files, but not to mount or trace.
# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP, NET_BIND_SERVICE, SYS_CHROOT and SETFCAP.
CAPABILITIES = 0, 1, 3, 4, 5, 6, 7, 8, 10, 18, 31

SIOCSIFFLAGS = 0x8914
LOOPBACK_UP = struct.pack("16sH22x", b"lo", 0x49)
TOOL_ENV = {"PATH": "/usr/bin:/bin"}


class NamespaceInit:
    """The calls that an init serves. `prepare` comes first."""

    def __init__(self, endpoint: wire.Endpoint) -> None:
        self._endpoint = endpoint

    def prepare(self, steps: Sequence[filesystem.Step]) -> int:
        """Set up the network and the files, and return the id that this process has on the host."""
        socket.sethostname("sandbox")
        with closing(socket.socket(socket.AF_INET, socket.SOCK_DGRAM)) as control:
            fcntl.ioctl(control, SIOCSIFFLAGS, LOOPBACK_UP)
        linux.limit_inherited_capabilities(CAPABILITIES)
        filesystem.apply(steps)
        return int(os.readlink("/proc/self"))

    def apply(self, steps: Sequence[filesystem.Step]) -> None:
        """Take more steps on the files."""
        filesystem.apply(steps)

    def start_supervisor(self, *cgroup_files: int) -> socket.socket:
        """Fork a supervisor with mounts and processes of its own, and return its socket."""

        def main(endpoint: wire.Endpoint) -> None:
            NamespaceSupervisor(endpoint, cgroup_files).serve()
            _end_namespace()

        try:
            return wire.fork_server(main, SUPERVISOR_NAMESPACES, cgroup_files)[1]
        finally:
            for descriptor in cgroup_files:
                os.close(descriptor)

    def listen(self, port: int) -> socket.socket:
        """Return a socket that listens on the sandbox's loopback."""
        listener = socket.socket()
        listener.bind(("127.0.0.1", port))
        listener.listen(socket.SOMAXCONN)
        return listener

    def run(self, argv: list[str], stream: int, file: int) -> str:
        """Run one of the host's tools, with `file` as its standard `stream`, and return what else it printed."""
        reader, writer = os.pipe()
        copies = [
            (os.POSIX_SPAWN_DUP2, source, number) for number, source in {1: writer, 2: writer, stream: file}.items()
        ]
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        try:
            pid = os.posix_spawn(argv[0], argv, TOOL_ENV, file_actions=copies, setsigdef=[signal.SIGPIPE])
        finally:
            os.close(writer)
            os.close(file)
        output = self._read_to_end(reader).decode(errors="replace").strip()
        status = os.waitpid(pid, 0)[1]
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        if status:
            raise ValueError(output[-400:] or f"{argv[0]} failed")
        return output

    def _read_to_end(self, reader: int) -> bytes:
        """Return the last of what comes through a pipe. Raise EOFError if sandgym closes our socket meanwhile."""
        poller = select.poll()
        poller.register(reader, select.POLLIN)
        poller.register(self._endpoint.socket, select.POLLRDHUP)
        output = b""
        while all(descriptor == reader for descriptor, _ in poller.poll()):
            chunk = os.read(reader, 4096)
            if not chunk:
                os.close(reader)
                return output
            output = output[-4096:] + chunk
        raise EOFError


class NamespaceSupervisor(Supervisor):
    """A supervisor that is process 1 of its own namespace, where no signal from inside can reach it."""

    def start(self, steps: Sequence[filesystem.Step], *boot_arguments: "Any") -> None:
        """Enter the root that `steps` build, give up all that the sandbox's root may not do, and boot."""
        filesystem.apply(steps)
        linux.limit_capabilities(CAPABILITIES)
        linux.prctl(linux.PR_SET_DUMPABLE, 0)  # which closes our memory and descriptors in /proc
        self.proc_dir = os.open("/proc", os.O_RDONLY)
        self.boot(*boot_arguments)


def _end_namespace() -> None:
    """Kill every other process of this namespace. Our socket closes after that, and so says that none is left."""
    linux.kill_all(signal.SIGKILL)
    linux.wait_for_children()


def main(endpoint: wire.Endpoint) -> None:
    """Serve calls, and then end the sandbox."""
    wire.serve(endpoint, NamespaceInit(endpoint))
    _end_namespace()
