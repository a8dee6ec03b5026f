"""The launcher, from which every sandbox of a provider is forked."""

import gc
import os
import resource
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress

from sandgym.providers.local.runtime import chroot_init, filesystem, linux, namespace_init, seccomp, wire

STAGING_DIR = "/tmp"  # where the launcher's new root is put together, over whatever is there


class Launcher:
    """The calls that a launcher serves. For namespaces, `unshare` and `enter_root` come first."""

    def __init__(self) -> None:
        self._id_map = ""
        self.must_restart = False

    def unshare(self) -> None:
        """Move into a user and a mount namespace of our own. Sandgym then says which ids of the host's they have."""
        linux.call("unshare", linux.CLONE_NEWUSER | linux.CLONE_NEWNS)
        filesystem.detach_from_host()

    def protect_interpreter(self) -> None:
        """Restart from a read-only mount of this Python. An ordinary user may own it, and is then a sandbox's root.

        A sandbox reaches that file if it has a fork of ours execute a script that begins `#!/proc/self/exe`.
        """
        filesystem.protect(os.readlink("/proc/self/exe"))
        self.must_restart = True

    def enter_root(self, id_map: str, binds: dict[str, str], steps: Sequence[filesystem.Step]) -> None:
        """Become the sandboxes' root user, in a new root that has the host's `binds`, by path, and then `steps` taken.

        `id_map` is the uid_map of each sandbox.
        """
        self._id_map = id_map
        # Opened first, since the sandboxes' ids could not reach a Python or a cache under /root.
        sources = {path: os.open(source, os.O_PATH) for path, source in binds.items()}
        with suppress(PermissionError):  # an ordinary user with no subordinate ids must keep its groups
            os.setgroups([])
        os.setresgid(0, 0, 0)
        os.setresuid(0, 0, 0)
        linux.prctl(linux.PR_SET_DUMPABLE, 1)  # or we could not write our children's id maps
        filesystem.mount(STAGING_DIR, "tmpfs", "mode=755")
        for path, descriptor in sources.items():
            filesystem.bind(STAGING_DIR + path, f"/proc/self/fd/{descriptor}")
            os.close(descriptor)
        filesystem.enter(STAGING_DIR)
        filesystem.apply(steps)
        seccomp.protect_process_1()

    def start_namespace_init(self) -> socket.socket:
        """Fork the init of a new sandbox, in new namespaces, and return its socket."""
        pid, connection = wire.fork_server(namespace_init.main, namespace_init.NAMESPACES)
        for name in ("uid_map", "gid_map"):
            descriptor = os.open(f"/proc/{pid}/{name}", os.O_WRONLY)
            os.write(descriptor, self._id_map.encode())
            os.close(descriptor)
        return connection

    def start_chroot_init(self, root: str, uid: int, *locks: int) -> socket.socket:
        """Fork the init of a new sandbox in the folder `root`, and return its socket. It holds `locks` for life."""
        try:
            return wire.fork_server(lambda endpoint: chroot_init.main(root, uid, endpoint), keep=locks)[1]
        finally:
            for lock in locks:
                os.close(lock)

    def kill_user(self, uid: int) -> None:
        """Kill every process of the sandbox that has this user id."""
        chroot_init.kill_user(uid)


def _reset_signals() -> None:
    """Undo what the host ignores or blocks, as `nohup` does, since every sandboxed program would inherit it.

    That also removes Python's handler of SIGINT, with which a sandbox could interrupt its process 1.
    """
    kept = {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}  # Python relies on ignoring the last two
    for number in signal.valid_signals() - kept:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the inits


def main() -> None:
    """Serve calls on the socket that is stdin."""
    endpoint = wire.Endpoint(socket.socket(fileno=os.dup(0)))
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):  # which every sandboxed program inherits
        os.dup2(null, descriptor)
    os.chdir("/")
    os.umask(0o022)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    linux.rename_process("sandgym")
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    _reset_signals()
    sys.meta_path.clear()  # a later import could find a sandbox's files
    gc.freeze()  # so that no child copies pages only to collect in them
    launcher = Launcher()
    with suppress(EOFError):
        while not launcher.must_restart:
            endpoint.answer_requests(launcher)
        os.dup2(endpoint.socket.fileno(), 0)
        os.execv(sys.executable, sys.orig_argv)
    linux.wait_for_children()
    os._exit(0)


def probe_namespaces() -> None:
    """Try what a sandbox in namespaces needs of the kernel. If the host forbids any of it, exit with the reason."""

    def try_mounts() -> None:
        try:
            filesystem.detach_from_host()
            filesystem.mount("/proc", "proc")
        except OSError as error:
            os.write(2, f"a mount in a user namespace is refused: {os.strerror(error.errno or 0)}".encode())
            raise

    try:
        pid = linux.fork(try_mounts, namespace_init.NAMESPACES)
    except OSError as error:
        sys.exit(f"a user namespace is refused: {os.strerror(error.errno or 0)}")
    sys.exit(1 if os.waitpid(pid, 0)[1] else 0)
