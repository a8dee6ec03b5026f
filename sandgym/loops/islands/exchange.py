"""What islands tell each other through their store. Each writes only its own files.

    islands/1.json           its settings and its model's digest, as it joined
    status/1.json            its step, the first round that it could still need, and the first that it has kept
    rounds/7-1.safetensors   its change in round 7, in float32
    rounds/7-1.json          written after that: its digest, and that of the weights that it started from

A change is never written twice. An island that takes a step again after a resume goes on with the change that the
others have seen, and so all stay equal.
"""

import hashlib
import json
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from sandgym.errors import ConfigError, RunError, StoreError
from sandgym.loops.islands.config import IslandsConfig
from sandgym.runs.checkpoints import hash_file
from sandgym.runs.object_store import ObjectStore

FORMAT_VERSION = 1
MIN_POLL_SECONDS = 0.05
MAX_POLL_SECONDS = 2

Tensors = dict[str, Tensor]


def hash_tensors(tensors: Iterable[tuple[str, Tensor]]) -> str:
    """Hash tensors' names and values, whatever their device."""
    digest = hashlib.sha256()
    for name, tensor in tensors:
        digest.update(name.encode())
        digest.update(tensor.detach().float().cpu().contiguous().numpy().data)
    return digest.hexdigest()


class Exchange:
    """One island's view of the store. A wait ends early if `is_cancelled`."""

    def __init__(self, config: IslandsConfig, is_cancelled: Callable[[], bool]) -> None:
        self._config = config
        self._store = ObjectStore(config.store, "islands.store")
        self._is_cancelled = is_cancelled
        self._last_seen: dict[int, tuple[Any, float]] = {}  # each island's status, and when this one first saw that
        self._first_kept_round = 0  # of which this process has removed all earlier ones

    def join(self, identity: Mapping[str, Any], *, may_rejoin: bool) -> None:
        """Announce this island. Raises ConfigError unless those that have joined have the same `identity`."""
        own_name = f"islands/{self._config.index}.json"
        has_joined = self._read_json(own_name) is not None
        if has_joined and not may_rejoin:
            raise ConfigError(
                f"islands.store: island {self._config.index} has already joined {self._store.url}; "
                "give each island its own index, and a new run a new store, or go on with --resume"
            )
        identity = json.loads(json.dumps({"format_version": FORMAT_VERSION, **identity}))
        if not has_joined:  # first, so that of two that join at once, at least one sees the other
            self._write_json(own_name, identity)
        for index in range(self._config.count):
            other = self._read_json(f"islands/{index}.json") or identity
            differences = [
                f"{key} ({other.get(key)!r:.40} there, {identity.get(key)!r:.40} here)"
                for key in other | identity
                if other.get(key) != identity.get(key)
            ]
            if differences:
                if not has_joined:
                    self._store.remove(own_name)
                raise ConfigError(f"islands: this one differs from island {index} in {', '.join(differences)}")

    def check_joined(self) -> None:
        """Raise ConfigError unless this island has joined before."""
        if self._read_json(f"islands/{self._config.index}.json") is None:
            raise ConfigError(f"islands.store: {self._store.url} does not have this run's earlier merges")

    def check_rounds_kept(self, first_round: int) -> None:
        """Raise ConfigError if an island has removed its change for a round that this one has yet to merge."""
        for index, status in enumerate(self._read_statuses()):
            if status["kept"] > first_round:
                raise ConfigError(
                    f"islands: this one would go on from round {first_round}, and island {index} has kept only those "
                    f"from {status['kept']}. Resume from a later checkpoint, or start all anew in a new store"
                )

    def report(self, step: int, first_needed_round: int) -> None:
        """Tell the others that this island is alive, and remove its changes that none of them can need again."""
        index = self._config.index
        statuses = self._read_statuses()
        statuses[index]["needs"] = first_needed_round
        kept = max(statuses[index]["kept"], min(status["needs"] for status in statuses))
        self._write_json(f"status/{index}.json", {"step": step, "needs": first_needed_round, "kept": kept})
        for number in range(self._first_kept_round, kept):
            for suffix in ("json", "safetensors"):
                self._store.remove(f"rounds/{number}-{index}.{suffix}")
        self._first_kept_round = kept

    def push(self, round_name: int | str, change: Tensors, base_digest: str) -> None:
        """Publish this island's change to the weights with `base_digest`, unless it has for this round."""
        name = f"rounds/{round_name}-{self._config.index}"
        if self._read_json(f"{name}.json"):
            return
        with tempfile.TemporaryDirectory(prefix="sandgym-island-") as scratch:
            path = Path(scratch, "change")
            save_file(change, path)
            self._store.upload(f"{name}.safetensors", path)
            self._write_json(f"{name}.json", {"sha256": hash_file(path), "base": base_digest})

    def list_missing(self, round_name: int | str) -> list[int]:
        """List the islands that have not pushed their change for a round."""
        indices = range(self._config.count)
        return [index for index in indices if self._read_json(f"rounds/{round_name}-{index}.json") is None]

    def wait_for(self, round_name: int | str) -> None:
        """Wait until all islands have pushed a round. Raises RunError if one stays away."""
        seconds = MIN_POLL_SECONDS
        while missing := self.list_missing(round_name):
            self.check_alive(missing)
            if self._is_cancelled():
                raise RunError("interrupted while waiting for the other islands")
            time.sleep(seconds)
            seconds = min(MAX_POLL_SECONDS, seconds * 1.2)

    def check_alive(self, indices: Iterable[int], last_step: int | None = None) -> None:
        """Raise RunError if one of these islands has long taken no step, unless it has taken the `last_step`."""
        for index in indices:
            status = self._read_json(f"status/{index}.json")
            if index not in self._last_seen or self._last_seen[index][0] != status:
                self._last_seen[index] = status, time.monotonic()  # another machine's clock is not ours
            is_done = status and status["step"] == last_step
            if time.monotonic() - self._last_seen[index][1] > self._config.timeout and not is_done:
                where = f"was last at step {status['step']}" if status else "has not taken its first step"
                raise RunError(
                    f"island {index} {where}, and has been silent for {self._config.timeout:g} s; "
                    "start it with --resume, and then this one too"
                )

    def pull(self, round_name: int | str, base_digest: str) -> tuple[Tensors, Tensors]:
        """Read a whole round. Returns the mean of its changes, which is the same on any island, and this one's own."""
        total: Tensors = {}
        own: Tensors = {}
        for index in range(self._config.count):
            change = self._read_change(round_name, index, base_digest)
            total = {name: total[name] + value for name, value in change.items()} if total else change
            own = change if index == self._config.index else own
        return {name: value / self._config.count for name, value in total.items()}, own

    def _read_statuses(self) -> list[dict[str, int]]:
        names = (f"status/{index}.json" for index in range(self._config.count))
        return [self._read_json(name) or {"needs": 0, "kept": 0} for name in names]

    def _read_change(self, round_name: int | str, index: int, base_digest: str) -> Tensors:
        name = f"rounds/{round_name}-{index}"
        header = self._read_json(f"{name}.json") or {}
        if header.get("base") != base_digest:
            raise RunError(
                f"island {index} began round {round_name} from other weights than this one, so they cannot merge"
            )
        with tempfile.TemporaryDirectory(prefix="sandgym-island-") as scratch:
            path = Path(scratch, "change")
            self._store.download(f"{name}.safetensors", path)
            if hash_file(path) != header["sha256"]:
                raise StoreError(f"{self._store.url}/{name}.safetensors is damaged, as its SHA-256 digest shows")
            return load_file(path)

    def _read_json(self, name: str) -> Any:
        data = self._store.read(name)
        try:
            return None if data is None else json.loads(data)
        except ValueError:
            raise StoreError(f"{self._store.url}/{name} is damaged") from None

    def _write_json(self, name: str, value: Any) -> None:
        self._store.write(name, json.dumps(value).encode())
