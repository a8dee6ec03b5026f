"""Weight transports: how new weights reach a paused server. The NCCL one is in `nccl.py`."""

import asyncio
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from safetensors import SafetensorError

from sandgym.errors import EngineError, RunError
from sandgym.policy.engines.vllm.replica import Replica
from sandgym.policy.weight_sync import Weights


class Transport(Protocol):
    """One way to send weights. A sync calls `stage` once, and then `load` for each replica."""

    failure_hint: str
    """What to tell a user whose server fails to load the weights."""

    async def stage(self, weights: Weights, version: int) -> None:
        """Prepare the weights, while the servers are still sampling."""

    async def load(self, replica: Replica) -> None:
        """Make a paused server load the staged weights."""

    async def release(self, replica: Replica) -> None:
        """Undo what `load` set up on the server, ignoring its errors."""


class FolderTransport:
    """A `Transport` that writes the whole model to a folder, from which the servers reload it."""

    failure_hint = "it must see engine.weights_dir at the same path"

    def __init__(self, root: Path) -> None:
        self._root = root
        self._folder = root / "none"

    async def stage(self, weights: Weights, version: int) -> None:
        previous_folder = self._folder
        # A new path each time, since vLLM's cache keys include an adapter's path.
        self._folder = self._root / f"version-{version}"
        try:
            await asyncio.to_thread(shutil.rmtree, previous_folder, ignore_errors=True)
            await asyncio.to_thread(self._write, weights)
        except (OSError, SafetensorError) as error:
            raise RunError(f"cannot write weights to {self._folder}: {error}; set engine.weights_dir") from error

    def _write(self, weights: Weights) -> None:
        weights.save(self._folder)

    async def load(self, replica: Replica) -> None:
        await replica.reload(str(self._folder))

    async def release(self, replica: Replica) -> None:
        """Do nothing: the server keeps the last weights."""


class LoraTransport(FolderTransport):
    """A `Transport` that writes only the LoRA adapter, which the servers load in place of the previous one."""

    failure_hint = (
        f"it needs --enable-lora and a --max-lora-rank of learner.lora.rank or more, and {FolderTransport.failure_hint}"
    )

    def _write(self, weights: Weights) -> None:
        weights.save_adapter(self._folder)

    async def load(self, replica: Replica) -> None:
        await self.release(replica)
        name = f"sandgym-{self._folder.name}-{secrets.token_hex(4)}"
        await replica.call_once("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(self._folder)})
        replica.adapter_name = name

    async def release(self, replica: Replica) -> None:
        name = replica.adapter_name
        replica.adapter_name = None
        if name:
            with suppress(EngineError):
                await replica.call_once("/v1/unload_lora_adapter", {"lora_name": name})
