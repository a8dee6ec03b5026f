"""Connecting to Ray. Importing this loads it."""

import asyncio
import os
import signal
import threading
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager
from typing import TYPE_CHECKING

import ray

from sandgym.errors import ConfigError, shorten_error
from sandgym.integrations.ray.workers import RayWorkers
from sandgym.loops.cluster import Command
from sandgym.loops.config import Config
from sandgym.utils.aio import run_shielded

if TYPE_CHECKING:
    import torch

    from sandgym.trainer.sharding.processes import RankGroup


class RayCluster:
    """Starts a run's rollout workers and ranks as Ray actors. Implements `Cluster`."""

    def __init__(self, config: Config) -> None:
        self._config = config

    @asynccontextmanager
    async def start_workers(self, command: Command) -> AsyncIterator[RayWorkers]:
        workers = RayWorkers(self._config, command)
        try:
            await workers.start()
            yield workers
        finally:
            await run_shielded(workers.close())

    def start_ranks(self, device: "torch.device") -> AbstractContextManager["RankGroup"]:
        from sandgym.integrations.ray.ranks import start_ray_ranks  # it loads torch

        return start_ray_ranks(self._config, device)


@asynccontextmanager
async def connect(config: Config) -> AsyncIterator[RayCluster]:
    """Join the cluster at `ray.address`, or start one on this machine. A connection that this program has is used."""
    if ray.is_initialized():
        yield RayCluster(config)
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        # On this thread, since Ray has the processes that it starts die with the thread that started them.
        _init(config)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise ConfigError(f"ray.address: cannot use Ray: {shorten_error(error)}") from error
    if on_sigterm is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler would exit with no checkpoint
    try:
        yield RayCluster(config)
    finally:
        await run_shielded(asyncio.to_thread(ray.shutdown))


def _init(config: Config) -> None:
    if config.ray.address:
        ray.init(config.ray.address, logging_level="warning")
        return
    ray.init(
        "local",
        num_cpus=max(1, round(config.workers * config.ray.worker_cpus + 0.5)),
        include_dashboard=False,
        logging_level="warning",
    )
