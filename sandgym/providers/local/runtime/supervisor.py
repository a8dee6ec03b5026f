"""The supervisor, which runs a sandbox's shell and moves its files. On other providers, `supervisor.sh` does that.

It is outside the sandbox's limits, and needs none of the sandbox's programs. So the agent cannot make it fail.
"""

import fcntl
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from sandgym.providers.local.runtime import files, filesystem, linux, wire
from sandgym.providers.local.runtime.bashrc import has_bashrc
from sandgym.providers.local.runtime.process_tree import kill_new_processes, list_pids
from sandgym.providers.local.runtime.programs import Programs
from sandgym.providers.local.runtime.users import User
from sandgym.providers.shell.clipping import IDLE_LIMIT, ClippedBuffer

TIMED_OUT = 124
ROOT_USERS = "", "0", "root", "0:0", "root:root"  # as in providers/base.py, which is too heavy to import here
FIONREAD = 0x4004667F if linux.MACHINE == "ppc64le" else 0x541B
ENTRYPOINT_SECONDS = 5
ENTRYPOINT_MARK = "/dev/shm/.up"
START_SECONDS = 30
EXIT_SECONDS = 5
LONGEST_POLL_SECONDS = 3600
AGENT_STATE_FILE = "/dev/shm/.shell"

# The shell saves its state after each command, so that its successor can go on after an exit or a timeout.
# Variables that are not exported take longer to list, so they are saved only at an exit, such as `set -e` causes.
# Its descriptors: 7 command output, 8 exit status.
PRELUDE = """
echo 1000 >/proc/self/oom_score_adj
[ -s STATE ] && { unset $(compgen -e); . STATE; }
__save() {
    { builtin declare -px; builtin declare -f; builtin umask -p; builtin printf "cd -- %q\\n" "$PWD"; } >|STATE
}
__done() { builtin set +e; __save; builtin printf "%d\\n" "$1" >&8; }
__exit() {
    builtin set +eu; builtin unset IFS; __save
    for __name in $(builtin compgen -v); do
        case $__name in
        _ | __* | BASH* | COMP_* | DIRSTACK | EPOCH* | EUID | FUNCNAME | GROUPS | HISTCMD | LINENO | PIPESTATUS) ;;
        PPID | RANDOM | SECONDS | SHELLOPTS | SRANDOM | UID) ;;
        *) builtin declare -p "$__name" ;;
        esac
    done >>STATE
}
trap __exit EXIT
"""
RUN_COMMAND = b"builtin eval -- '%b' </dev/null >&7 2>&7 7>&- 8>&-\n__done $?\n"
REPORT_READY = b"builtin echo 0 >&8\n"
SAVE_BASHRC = "{ echo shopt -s extglob; builtin declare -px; builtin declare -f; } >|STATE"


class Supervisor:
    """The calls that a supervisor serves. A subclass's `start` comes first, which confines it and boots.

    While `run` waits for its command, `stop` and `start_stream` are still answered.
    """

    proc_dir: int
    """A descriptor of the /proc that lists the sandbox's processes."""

    def __init__(self, endpoint: wire.Endpoint, cgroup_files: Sequence[int]) -> None:
        self.state_file = AGENT_STATE_FILE
        self._endpoint = endpoint
        self._cgroup_files = cgroup_files
        self._is_first_command = True
        self._shell = 0  # its process id, or 0 if there is none
        self._shell_input = -1
        self._unsent = memoryview(b"")  # what the shell has yet to be given
        self._statuses: dict[int, int | None] = {}  # of the children that we wait for, by process id
        self._command_status: int | None = None
        self._is_running = False
        self._should_stop = False
        self._earlier_pids: set[str] = set()  # the processes that the running command did not start
        self._output = ClippedBuffer(IDLE_LIMIT)

        self._output_reader, self._output_writer = os.pipe()
        os.fchmod(self._output_writer, 0o666)  # or other users could not open /dev/stdout
        self._status_reader, self._status_writer = os.pipe()
        self._signal_reader, signal_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._poller = select.poll()
        for reader in (self._output_reader, self._status_reader, self._signal_reader):
            os.set_blocking(reader, False)
            self._poller.register(reader, select.POLLIN)
        self._poller.register(endpoint.socket, select.POLLIN)
        signal.set_wakeup_fd(signal_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> None:
        """Answer calls until sandgym closes the socket."""
        with suppress(EOFError):
            self._wait_until(lambda: False, None)

    def boot(
        self, workdir: str, env: dict[str, str], user: str, rlimits: dict[int, int], entrypoint: list[str] | None
    ) -> None:
        """Prepare the sandbox, and start the image's entrypoint and the first shell.

        `entrypoint` is None for a grader, whose shell starts with its first command and must not read ~/.bashrc.
        """
        self._programs = Programs(env, rlimits, self._cgroup_files, self._output_writer)
        self._image_user = user
        self._reads_bashrc = entrypoint is not None
        for folder in ("/logs/agent", "/logs/artifacts", "/logs/verifier"):
            with suppress(OSError):
                filesystem.make_folder(folder, 0o777)
        with suppress(OSError):
            filesystem.make_folder(workdir)
            os.chdir(workdir)
        self._select_user(user)
        if entrypoint:
            self._start_entrypoint(entrypoint)
        if entrypoint is not None:
            self._start_first_shell()

    def become(self, user: str) -> None:
        """Replace the shell with a fresh one for `user`, or for the image's user."""
        self._select_user(user or self._image_user)
        self._kill_shell()
        with suppress(OSError):
            os.unlink(self.state_file)

    def run(self, command: bytes, timeout: float | None, limit: int) -> tuple[bytes, int, bool]:
        """Run a command in the shell. Return its output, its exit status, and whether it was killed for its time."""
        # As in a terminal, the output starts with what background jobs wrote meanwhile.
        background_output = bytes(self._output)
        self._output = ClippedBuffer(limit)
        self._output.add(background_output)
        self._is_running = True
        self._should_stop = False
        try:
            timed_out = not self._run_in_shell(command, timeout)
            self._read_output()
            return bytes(self._output), TIMED_OUT if timed_out else self._command_status or 0, timed_out
        finally:
            self._is_running = False
            self._output = ClippedBuffer(IDLE_LIMIT)

    def stop(self) -> None:
        """End the running command, as its timeout would."""
        self._should_stop = True

    def put(self, folder: str, entries: Sequence[files.Entry]) -> None:
        """Create files in `folder`."""
        files.write_entries(folder, entries)

    def get(self, path: str, size: int) -> bytes | None:
        """Return up to `size` bytes of a regular file, or None if there is no such file."""
        # Our own /proc/self has the host's paths.
        return files.read_regular_file(path, size, hidden_device=os.fstat(self.proc_dir).st_dev)

    def start_stream(self, arguments: list[str]) -> socket.socket:
        """Start bash with `arguments` beside the shell, and return a socket that is its stdin and its stdout."""
        ours, theirs = socket.socketpair()
        with closing(theirs):
            pid = self._programs.start(["bash", *arguments], {0: theirs.fileno(), 1: theirs.fileno()})
        self._earlier_pids.add(str(pid))
        return ours

    def forget_shell(self) -> None:
        """Note that the shell has ended."""
        if self._shell:
            self._stop_sending_to_shell()
            os.close(self._shell_input)
            self._shell = 0

    def _start_first_shell(self) -> None:
        """Start the first shell, and raise ValueError unless it answers. Later, such a failure is the agent's doing."""
        self._give_to_shell(self._start_shell() + REPORT_READY, START_SECONDS)
        if not self._shell or self._command_status != 0:
            self._read_output()
            raise ValueError(bytes(self._output).decode(errors="replace").strip() or "bash did not start")

    def _run_in_shell(self, command: bytes, timeout: float | None) -> bool:
        """Run `command`, and return whether it ended by itself. If not, every process that it started is killed."""
        self._reap_children()
        if (self._is_first_command or not self._shell) and self._needs_bashrc():
            self._kill_shell()
            self._read_bashrc()
        self._is_first_command = False
        prelude = b"" if self._shell else self._start_shell()
        self._earlier_pids = list_pids(self.proc_dir)
        self._give_to_shell(prelude + RUN_COMMAND % command.replace(b"'", b"'\\''"), timeout)
        if self._command_status is not None:
            return True
        kill_new_processes(self.proc_dir, self._earlier_pids, self._shell)
        self._kill_shell()
        return False

    def _give_to_shell(self, script: bytes, timeout: float | None) -> None:
        """Send the shell `script`, and wait until it reports a status or ends, or until a timeout or `stop`."""
        self._read_status()  # a shell that was killed as its command ended has left one
        self._command_status = None
        self._unsent = memoryview(script)
        self._poller.register(self._shell_input, select.POLLOUT)
        self._wait_until(lambda: self._command_status is not None or self._should_stop, timeout)

    def _start_shell(self) -> bytes:
        """Start a shell, and return the commands that it must be given first."""
        reader, self._shell_input = os.pipe()
        os.set_blocking(self._shell_input, False)
        descriptors = {0: reader, 7: self._output_writer, 8: self._status_writer}
        self._shell = self._programs.start(["bash", "--noprofile", "--norc", "-s"], descriptors)
        os.close(reader)
        return PRELUDE.replace("STATE", self.state_file).encode()

    def _kill_shell(self) -> None:
        if self._shell:
            os.kill(self._shell, signal.SIGKILL)
            self._wait_until(lambda: not self._shell, EXIT_SECONDS)  # a tracer could keep it from us for ever
            self.forget_shell()

    def _needs_bashrc(self) -> bool:
        """Return whether the next shell is the agent's, has no saved state, and has something to read in its place."""
        if not (self._reads_bashrc and self.state_file == AGENT_STATE_FILE):
            return False
        with suppress(OSError):
            if os.path.getsize(self.state_file):
                return False
        return has_bashrc(self._programs.env["HOME"])

    def _read_bashrc(self) -> None:
        """Save what ~/.bashrc exports and defines as the shell's state.

        Most such files stop early unless bash is interactive. A login shell would not do, as /etc/profile replaces the
        image's PATH.
        """
        pid = self._programs.start(["bash", "+m", "-ic", SAVE_BASHRC.replace("STATE", self.state_file)], {})
        self._wait_for_child(pid, START_SECONDS)

    def _start_entrypoint(self, entrypoint: list[str]) -> None:
        """As under Harbor, give the entrypoint an endless sleep to run, and some seconds to reach it."""
        pid = self._programs.start([*entrypoint, "sh", "-c", f": >{ENTRYPOINT_MARK}; exec sleep infinity"], {})
        self._statuses[pid] = None
        deadline = time.monotonic() + ENTRYPOINT_SECONDS
        while self._statuses[pid] is None and not os.path.exists(ENTRYPOINT_MARK) and time.monotonic() < deadline:
            self._wait_until(lambda: self._statuses[pid] is not None, 0.005)
        if status := self._statuses.pop(pid):
            raise ValueError(f"the image's ENTRYPOINT exited with status {status}")

    def _select_user(self, name: str) -> None:
        """Choose the user of the programs to come, once a child has shown that they can run as it."""
        if name in ROOT_USERS:
            self._programs.user = None
            return
        with suppress(ValueError):
            user = User(name)
            if self._wait_for_child(linux.fork(user.take_ids), START_SECONDS) == 0:
                self._programs.user = user
                return
        raise ValueError(f"cannot become the user {name}")

    def _wait_until(self, is_done: Callable[[], bool], seconds: float | None) -> None:
        """Handle events until `is_done`, or for `seconds`."""
        deadline = float("inf") if seconds is None else time.monotonic() + seconds
        while not is_done() and (seconds_left := deadline - time.monotonic()) > 0:
            has_request = bool(self._endpoint.requests)
            poll_seconds = 0 if has_request else min(seconds_left, LONGEST_POLL_SECONDS)
            for descriptor, _ in self._poller.poll(1000 * poll_seconds):
                if descriptor == self._endpoint.socket.fileno():
                    has_request = True
                else:
                    self._handle_event(descriptor)
            if has_request:
                self._endpoint.answer_requests(self)

    def _wait_for_child(self, pid: int, seconds: float) -> int | None:
        """Return a child's exit status, or kill it and return None if it takes longer than `seconds`."""
        self._statuses[pid] = None
        self._wait_until(lambda: self._statuses[pid] is not None, seconds)
        status = self._statuses.pop(pid)
        if status is None:
            os.kill(pid, signal.SIGKILL)
        return status

    def _handle_event(self, descriptor: int) -> None:
        if descriptor == self._output_reader:
            self._read_output()
            if not self._is_running:
                time.sleep(0.005)  # a flood in the background must not keep a core busy outside the sandbox's limits
        elif descriptor == self._status_reader:
            self._read_status()
        elif descriptor == self._signal_reader:
            os.read(descriptor, 4096)
            self._reap_children()
        elif self._unsent:
            self._send_to_shell()

    def _read_status(self) -> None:
        with suppress(BlockingIOError):  # a sandbox can open that pipe for reading too
            digits = os.read(self._status_reader, 4096).strip()
            self._command_status = int(digits) if digits.isdigit() and len(digits) <= 3 else 255

    def _read_output(self) -> None:
        """Take in all that is in the output pipe just now."""
        size = int.from_bytes(fcntl.ioctl(self._output_reader, FIONREAD, bytes(4)), sys.byteorder)
        if size:
            with suppress(BlockingIOError):
                self._output.add(os.read(self._output_reader, size))

    def _send_to_shell(self) -> None:
        try:
            self._unsent = self._unsent[os.write(self._shell_input, self._unsent) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._unsent = memoryview(b"")
        if not self._unsent:
            self._stop_sending_to_shell()

    def _stop_sending_to_shell(self) -> None:
        self._unsent = memoryview(b"")
        with suppress(KeyError):
            self._poller.unregister(self._shell_input)

    def _reap_children(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, code = ended[0], os.waitstatus_to_exitcode(ended[1])
                status = code if code >= 0 else 128 - code
                if pid in self._statuses:
                    self._statuses[pid] = status
                if pid == self._shell:
                    self.forget_shell()
                    if self._command_status is None:
                        self._command_status = status
