"""Weight sync by vLLM's own transfer engine: HTTP lists the tensors, and NCCL carries them from GPU to GPU."""

import asyncio
import importlib.util
import socket
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Protocol, TypeVar
from urllib.parse import urlsplit

import torch
from torch import Tensor

from sandgym.errors import ConfigError, EngineError
from sandgym.policy.engines.vllm.launch import find_free_port
from sandgym.policy.engines.vllm.replica import Replica
from sandgym.policy.precision import name_dtype
from sandgym.policy.weight_sync import Weights

T = TypeVar("T")

SHUTDOWN_SECONDS = 5


class ProcessGroup(Protocol):
    """The trainer's end of an NCCL group with one server's workers."""

    def send(self, tensors: Iterable[Tensor]) -> None:
        """Send tensors in order, and block until they have arrived."""

    def destroy(self) -> None:
        """Abort any send that is under way, which would otherwise stay on the learner's GPU for good."""


def check_host(device: torch.device) -> None:
    """Raise ConfigError unless this process can send weights over NCCL."""
    if device.type != "cuda" or not importlib.util.find_spec("vllm"):
        raise ConfigError(
            "engine.sync: nccl needs a learner on a GPU, and vLLM in sandgym's own environment; use folder"
        )


class NcclGroup:
    """A `ProcessGroup` in which this process is rank 0. Creating it blocks until the workers have joined."""

    def __init__(self, rendezvous: dict[str, object], device: torch.device) -> None:
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        with torch.cuda.device(device):
            self._communicator = trainer_init(rendezvous)
        self._device = device
        self._stream = torch.cuda.Stream(device)  # its own, so that a send which never ends does not block the learner

    def send(self, tensors: Iterable[Tensor]) -> None:
        self._stream.wait_stream(torch.cuda.default_stream(self._device))
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            for tensor in tensors:
                self._communicator.broadcast(tensor, src=0, stream=self._stream)
        self._stream.synchronize()

    def destroy(self) -> None:
        self._communicator.destroy()


class NcclTransport:
    """A `Transport` with a separate NCCL group for each replica, so that one that dies holds up no other."""

    failure_hint = """it needs --weight-transfer-config '{"backend": "nccl"}', and GPUs other than the learner's"""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: dict[str, Tensor] = {}
        self._groups: dict[Replica, ProcessGroup] = {}
        self._lock = asyncio.Lock()  # NCCL can deadlock when one GPU serves two groups at once

    async def stage(self, weights: Weights, version: int) -> None:
        self._tensors = {}  # under LoRA they are a merged copy, of which one is enough
        self._tensors = await asyncio.to_thread(weights.checkpoint_tensors)

    async def load(self, replica: Replica) -> None:
        tensors = self._tensors
        update_info = {
            "names": list(tensors),
            "dtype_names": [name_dtype(tensor.dtype) for tensor in tensors.values()],
            "shapes": [list(tensor.shape) for tensor in tensors.values()],
        }
        async with self._lock:
            if replica not in self._groups:
                self._groups[replica] = await self._create_group(replica)
            group = self._groups[replica]
            try:
                await replica.call_once("/start_weight_update", {})
                await _run_collective(
                    trainer_side=lambda: group.send(tensor.contiguous() for tensor in tensors.values()),
                    server_side=replica.call_once("/update_weights", {"update_info": update_info}),
                )
                await replica.call_once("/finish_weight_update", {})
            except BaseException:
                await self.release(replica)  # before another group may use the GPU
                raise

    async def release(self, replica: Replica) -> None:
        group = self._groups.pop(replica, None)
        if group:
            await asyncio.to_thread(group.destroy)
            with suppress(EngineError, TimeoutError):
                async with asyncio.timeout(SHUTDOWN_SECONDS):
                    await replica.call_once("/shutdown_weight_transfer_engine", {})

    async def _create_group(self, replica: Replica) -> ProcessGroup:
        """Tell the replica's workers where to rendezvous, and join them there."""
        worker_count = (await replica.call_once("/get_world_size"))["world_size"]
        address = _find_local_address(replica.url)
        rendezvous = {"master_address": address, "master_port": find_free_port(address), "world_size": worker_count + 1}
        init_info = {**rendezvous, "rank_offset": 1, "packed": False}
        return await _run_collective(
            trainer_side=lambda: NcclGroup(rendezvous, self._device),
            server_side=replica.call_once("/init_weight_transfer_engine", {"init_info": init_info}),
        )


def _find_local_address(server_url: str) -> str:
    """Return this machine's address on the route to a server, IPv4 if possible."""
    candidates = socket.getaddrinfo(urlsplit(server_url).hostname, 9, type=socket.SOCK_DGRAM)
    ipv4_candidates = [candidate for candidate in candidates if candidate[0] == socket.AF_INET]
    family, socket_type, _, _, server_address = (ipv4_candidates or candidates)[0]
    with socket.socket(family, socket_type) as udp_socket:
        udp_socket.connect(server_address)  # this picks the route, and sends nothing
        return str(udp_socket.getsockname()[0])


async def _run_collective(trainer_side: Callable[[], T], server_side: Awaitable[object]) -> T:
    """Run both sides of an NCCL operation at once, and return the trainer side's result.

    Each side blocks until the other has done its part. So if one fails, the other is abandoned, which is why the
    trainer's side runs on a daemon thread.
    """
    trainer_result: Future[T] = Future()
    trainer_result.set_running_or_notify_cancel()

    def run_trainer_side() -> None:
        try:
            trainer_result.set_result(trainer_side())
        except Exception as error:
            trainer_result.set_exception(EngineError(f"NCCL: {error}"))

    threading.Thread(target=run_trainer_side, daemon=True).start()
    trainer_future = asyncio.wrap_future(trainer_result)
    server_future = asyncio.ensure_future(server_side)
    try:
        result, _ = await asyncio.gather(trainer_future, server_future)
        return result
    finally:
        trainer_future.cancel()
        server_future.cancel()
