"""The init of a sandbox on a host that forbids namespaces. It needs only what root has in a default container.

The sandbox is a chroot whose programs have a user id of their own. Their supervisor has that as its effective id, and
the next one as its real id. So it can signal them and use their files, while they cannot signal, trace or limit it.
"""

import os
import select
import signal
import socket
import struct
from contextlib import closing, suppress

from sandgym.providers.local.runtime import linux, seccomp, wire
from sandgym.providers.local.runtime.proc_emulation import ProcEmulation
from sandgym.providers.local.runtime.supervisor import Supervisor

SYS_LANDLOCK_CREATE_RULESET = 444
SYS_LANDLOCK_RESTRICT_SELF = 446
SCOPE_ABSTRACT_SOCKETS = struct.pack("QQQ", 0, 0, 1)


class ChrootInit:
    """Starts the supervisor, and answers for the /proc that the sandbox lacks. It stays root, outside the chroot."""

    def __init__(self, root: str, uid: int) -> None:
        self._root = root
        self._uid = uid
        self._supervisor_link, self._init_link = socket.socketpair()

    def start_supervisor(self, *cgroup_files: int) -> socket.socket:
        """Fork the sandbox's one supervisor, and return its socket."""

        def main(endpoint: wire.Endpoint) -> None:
            ChrootSupervisor(endpoint, cgroup_files).serve_chroot(self._root, self._uid, self._init_link)

        with closing(self._init_link):
            return wire.fork_server(main, keep=[self._init_link.fileno(), *cgroup_files])[1]

    def serve(self, endpoint: wire.Endpoint) -> None:
        """Answer sandgym and the sandbox's calls of `open`, until sandgym closes its socket."""
        poller = select.poll()
        for source in (endpoint.socket, self._supervisor_link):
            poller.register(source, select.POLLIN)
        proc = ProcEmulation(self._root, self._uid)
        while True:
            for descriptor, events in poller.poll():
                if descriptor == endpoint.socket.fileno():
                    endpoint.answer_requests(self)
                elif descriptor == self._supervisor_link.fileno():
                    poller.unregister(descriptor)
                    with suppress(EOFError):  # the supervisor has failed, and says why itself
                        [(_, [listener])] = wire.Endpoint(self._supervisor_link).receive()
                        poller.register(listener, select.POLLIN)
                elif events & select.POLLIN:
                    proc.answer_open(descriptor)
                else:
                    poller.unregister(descriptor)


class ChrootSupervisor(Supervisor):
    """A supervisor in a chroot. The agent and the graders take turns under it."""

    def serve_chroot(self, root: str, uid: int, init_link: socket.socket) -> None:
        """Serve calls for the sandbox in `root`, and then kill its processes, in case the init was killed."""
        self._root = root
        self._uid = uid
        self._init_link = init_link
        self.serve()
        linux.kill_all(signal.SIGKILL)

    def start(self, workdir: str, env: dict[str, str], rlimits: dict[int, int]) -> None:
        """Enter the chroot, give up root, the network and all that is shared with the host, and boot."""
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
        self.proc_dir = os.open("/proc", os.O_RDONLY)
        os.chroot(self._root)
        os.chdir("/")
        listener = seccomp.confine_to_chroot(allows_unix_sockets=_scope_abstract_sockets())
        with closing(self._init_link):
            wire.Endpoint(self._init_link).send(None, [listener])
        os.close(listener)
        _become_supervisor(self._uid)
        self.boot(workdir, env, "", rlimits, [])

    def hand_over(self, state_file: str) -> None:
        """Kill every process, and have the next shell keep its state in `state_file`."""
        linux.kill_all(signal.SIGKILL)
        linux.wait_for_children()
        self.forget_shell()
        self.state_file = state_file


def _scope_abstract_sockets() -> bool:
    """Have Landlock keep the host's abstract Unix sockets out of reach. Return False before Linux 6.12."""
    try:
        ruleset = linux.call(
            "syscall", SYS_LANDLOCK_CREATE_RULESET, SCOPE_ABSTRACT_SOCKETS, len(SCOPE_ABSTRACT_SOCKETS), 0
        )
    except OSError:
        return False
    linux.call("syscall", SYS_LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    return True


def _become_supervisor(uid: int) -> None:
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    os.setresuid(uid + 1, uid, uid + 1)
    linux.limit_capabilities(())


def kill_user(uid: int) -> None:
    """Kill every process of the sandbox that has this user id, its supervisor too. No fork can outrun that."""

    def kill() -> None:
        _become_supervisor(uid)
        linux.kill_all(signal.SIGKILL)

    with suppress(ChildProcessError):  # the kernel reaps it, and says so once it has ended
        os.waitpid(linux.fork(kill), 0)


def main(root: str, uid: int, endpoint: wire.Endpoint) -> None:
    """Serve calls, and then end the sandbox. The socket closes last, which tells sandgym that no process is left."""
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
    try:
        ChrootInit(root, uid).serve(endpoint)
    finally:
        kill_user(uid)
        linux.wait_for_children()
