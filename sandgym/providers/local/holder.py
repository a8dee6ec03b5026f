"""The holder: an idle process that owns a sandbox's namespaces and files.

It is `cat` on a pipe from us, and process 1 of a namespace that holds every other process of the sandbox. However
we end, the pipe closes and the kernel ends them all. (`--die-with-parent` would fire when a thread exits.)
"""

import asyncio
import json
import os
import signal
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sandgym.errors import ProviderError
from sandgym.providers.local.host import Host

# Started by root, a sandbox's users are these ids, which own nothing on the host. As the real root it could
# chmod the host's /dev/null, even with no capabilities.
FIRST_ID = 2_000_000_000
ID_COUNT = 65536
ANSWER_SECONDS = 60

# Root mounts first, since the sandbox's ids could not reach a Python under /root. /host, closed to those ids, has a
# /proc with nothing mounted over it: without one the kernel refuses to mount another in a user namespace.
AS_ROOT = (
    *("--perms", "0700", "--dir", "/host", "--bind", "/proc", "/host/proc"),
    *("sh", "-c", "echo 0 >/host/proc/sys/net/ipv4/ip_unprivileged_port_start; exec unshare --user cat"),
)
AS_USER = ("--unshare-user", "--uid", "0", "--gid", "0", "cat")


@dataclass(frozen=True)
class Holder:
    host: Host
    pid: int
    process: Process

    @property
    def root(self) -> Path:
        return Path(f"/proc/{self.pid}/root")

    @property
    def owner(self) -> int:
        return FIRST_ID if self.host.is_root else os.geteuid()

    def entry(self) -> list[str]:
        """The start of a command line that runs in the holder's namespaces, as their root."""
        credentials = [] if self.host.is_root else ["--preserve-credentials"]
        return ["nsenter", f"--target={self.pid}", "--user", "--mount", "--net", "--pid", "--uts", *credentials]


async def answers(process: Process) -> bool:
    """Whether a holder echoes a line."""
    assert process.stdin and process.stdout
    if process.stdin.is_closing():
        return False
    process.stdin.write(b"\n")
    with suppress(TimeoutError):
        async with asyncio.timeout(ANSWER_SECONDS):
            return bool(await process.stdout.readline())
    return False


@asynccontextmanager
async def spawn(argv: Sequence[str], pass_fds: Sequence[int] = ()) -> AsyncIterator[Process]:
    """A process on three pipes, out of Ctrl-C's reach, whose process group ends with the block."""
    environment = {"PATH": os.environ.get("PATH", "") + ":/usr/bin:/bin"}
    starting = asyncio.ensure_future(
        asyncio.create_subprocess_exec(
            *argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment, pass_fds=pass_fds, start_new_session=True
        )
    )
    try:
        # Shielded: on cancellation asyncio would kill bubblewrap alone, and strand its half-made child.
        yield await asyncio.shield(starting)
    finally:
        await asyncio.shield(_end(starting))


async def _end(starting: asyncio.Future[Process]) -> None:
    with suppress(OSError):
        process = await starting
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        await process.communicate(b"")


@asynccontextmanager
async def hold(host: Host, mounts: Sequence[str]) -> AsyncIterator[Holder]:
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as info, open(writing, "wb") as info_writer:
        argv = [
            *(host.bwrap, "--unshare-pid", "--unshare-net", "--unshare-uts", "--hostname", "sandbox", "--as-pid-1"),
            *("--info-fd", str(writing), "--clearenv", "--setenv", "PATH", "/usr/bin:/bin", *mounts),
            *(AS_ROOT if host.is_root else AS_USER),
        ]
        async with spawn(argv, [writing]) as process:
            info_writer.close()
            if not await answers(process):
                assert process.stderr
                complaint = b"" if process.stdout and not process.stdout.at_eof() else await process.stderr.read()
                raise ProviderError(complaint.decode(errors="replace").strip() or "bubblewrap did not start")
            pid = json.loads(info.read(4096))["child-pid"]
            info.close()
            if host.is_root:
                for ids in ("uid_map", "gid_map"):
                    Path(f"/proc/{pid}/{ids}").write_text(f"0 {FIRST_ID} {ID_COUNT}")
            yield Holder(host, pid, process)
