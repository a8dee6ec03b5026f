"""Where ranks run: the interface, and ranks that are processes on this machine."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Protocol

import torch

from sandgym.errors import ConfigError, RunError
from sandgym.utils.processes import error_tail

PROGRAM = "import sys; from sandgym.trainer.sharding.rank import serve; serve(int(sys.argv[1]))"


class RankProcess(Protocol):
    """A process that holds a `Rank`."""

    @property
    def device(self) -> torch.device:
        """Its device, as it numbers them."""

    def submit(self, payload: bytes) -> Future[bytes]:
        """Start `Rank.call`. The future fails if the process dies."""

    def kill(self) -> None:
        """End the process, if it is still there."""


@dataclass(frozen=True)
class RankGroup:
    """A learner's processes, and the URL at which they find each other."""

    processes: Sequence[RankProcess]
    rendezvous: str


class LocalRankProcess:
    """Implements `RankProcess` as a child process, out of Ctrl-C's reach, whose output goes to `log`."""

    def __init__(self, device: torch.device, threads: int, log: Path) -> None:
        self.device = device
        self._log = log
        self._connection, childs_end = Pipe()
        env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **os.environ}
        env |= {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": str(threads)}
        with childs_end, log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-c", PROGRAM, str(childs_end.fileno())],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=env,
                pass_fds=[childs_end.fileno()],
                start_new_session=True,
            )
        self.pid = self._process.pid
        self._thread = ThreadPoolExecutor(1, "sandgym-rank")

    def submit(self, payload: bytes) -> Future[bytes]:
        return self._thread.submit(self._call, payload)

    def kill(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._thread.shutdown()
        self._connection.close()

    def _call(self, payload: bytes) -> bytes:
        try:
            self._connection.send_bytes(payload)
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            status = self._process.wait()
            cause = "it was killed, perhaps for want of memory" if status == -9 else f"its exit status is {status}"
            raise RunError(f"{cause}\n{error_tail(self._log)}".strip()) from None


@contextmanager
def start_local_ranks(count: int, device: torch.device) -> Iterator[RankGroup]:
    """Run `count` ranks for the length of the block: on the CPU, or on one GPU each from `device` on."""
    devices = [device] * count
    if device.type == "cuda":
        devices = [torch.device("cuda", (device.index or 0) + index) for index in range(count)]
        if devices[-1].index >= torch.cuda.device_count():
            raise ConfigError(f"learner.ranks: they need GPUs up to {devices[-1]}, and torch does not see that one")
    threads = max(1, torch.get_num_threads() // count)
    with tempfile.TemporaryDirectory(prefix="sandgym-ranks-") as scratch, ExitStack() as stack:
        processes = []
        for index, rank_device in enumerate(devices):
            processes.append(LocalRankProcess(rank_device, threads, Path(scratch, f"rank-{index}.log")))
            stack.callback(processes[-1].kill)
        yield RankGroup(processes, f"file://{scratch}/rendezvous")
