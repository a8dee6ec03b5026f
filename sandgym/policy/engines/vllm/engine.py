"""Sampling on several vLLM replicas, keeping their weights in sync, and bringing back those that fail.

    live --- it dies, hangs or has other weights ---> lost --- restarted, checked and synced ---> live
                                                        +--- too many restarts, or unfit ---> retired

Requests wait while no replica is live and one is lost. The run stops when all are retired.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import torch

from sandgym.errors import EngineError, RunError
from sandgym.policy.config import VllmConfig
from sandgym.policy.engine import Completion, Request
from sandgym.policy.engines.http import ServerError
from sandgym.policy.engines.vllm.launch import ServerRequirements
from sandgym.policy.engines.vllm.replica import DEFAULT_VERSION_LABEL, Replica, ReplicaState, WrongVersion
from sandgym.policy.engines.vllm.scoring import score_row
from sandgym.policy.engines.vllm.transports import Transport
from sandgym.policy.engines.vllm.watchdog import wait_for_stall
from sandgym.policy.rendering.template import Template
from sandgym.policy.weight_sync import Probe, Weights
from sandgym.records import Row
from sandgym.utils.processes import error_tail
from sandgym.utils.seeds import derive_seed

log = logging.getLogger(__name__)

T = TypeVar("T")

RELEASE_TIMEOUT_SECONDS = 10
POLL_SECONDS = 1
MAX_FAILED_REQUESTS = 8  # in a row, on a server that still calls itself healthy


class _ReplicaLost(EngineError):
    """A request failed because its server did."""


class VllmEngine:
    """Routes requests to the live replicas, and coordinates weight syncs and recoveries."""

    def __init__(
        self,
        replicas: list[Replica],
        transport: Transport,
        config: VllmConfig,
        requirements: ServerRequirements,
        template: Template,
    ) -> None:
        self.replicas = replicas
        self._transport = transport
        self._config = config
        self._requirements = requirements
        self._template = template
        self._last_failure = ""
        self._state_changed = asyncio.Event()  # wakes `_wait_until`

        self._holds_requests = False  # from before a pause until the new weights are verified
        self._staged: tuple[int, Probe] | None = None  # the version that the transport can load, and its probe
        self._probe_gap: float | None = None  # the last that was measured
        self._learner_is_ahead = False  # of what is staged, which for NCCL is the learner's own tensors
        self._weights_lock = asyncio.Lock()  # held while weights are staged or loaded
        self._supervisors = [asyncio.create_task(self._supervise(replica)) for replica in replicas]

    async def generate(self, request: Request) -> Completion:
        """Sample a reply on the episode's replica. If that is lost meanwhile, the request is sent once more."""
        return await self._send(request.episode, lambda replica: replica.generate(request))

    async def score(self, row: Row, temperature: float) -> list[float]:
        """Compute the log-probs of a row's sampled tokens, as a teacher does."""
        return await self._send(hash(row.ids), lambda replica: score_row(replica, row, temperature))

    async def sync(self, weights: Weights, version: int, probe: Probe) -> float:
        """Load the weights on every replica, and return the largest gap on `probe`. See `Sampler.sync`."""
        async with self._weights_lock:
            await self._transport.stage(weights, version)
            self._staged = version, probe
            self._learner_is_ahead = False
            async with self._holding_requests():
                await asyncio.gather(*map(self._sync_replica, self._list_replicas("live")))
        # Only the first sync waits for a lost replica, as an interrupt waits for a sync. It is probed on rejoining.
        await self._wait_until(lambda: self._can_sample() or self._probe_gap is not None)
        gaps = [replica.last_probe.gap for replica in self._list_replicas("live") if replica.last_probe]
        self._probe_gap = max(gaps, default=self._probe_gap or 0.0)
        return self._probe_gap

    @asynccontextmanager
    async def yield_to_learner(self) -> AsyncIterator[None]:
        """Put the servers to sleep, if they are set to. Recoveries then wait for the next sync."""
        async with self._weights_lock:
            self._learner_is_ahead = True
        if not self._requirements.sleeps:
            yield
            return
        async with self._holding_requests():
            await self._post_to_all("/sleep?level=1")  # the weights go to the CPU, and the KV cache is dropped
            yield
            torch.cuda.empty_cache()
            await self._post_to_all("/wake_up")

    async def close(self) -> None:
        """Stop supervising, and undo what the transport set up on each server, as far as it responds."""
        for supervisor in self._supervisors:
            supervisor.cancel()
        await asyncio.wait(self._supervisors)
        for replica in self.replicas:
            await self._release(replica)

    async def _send(self, episode: int, call: Callable[[Replica], Awaitable[T]]) -> T:
        try:
            return await self._send_once(episode, call)
        except _ReplicaLost:
            return await self._send_once(episode, call)

    async def _send_once(self, episode: int, call: Callable[[Replica], Awaitable[T]]) -> T:
        await self._wait_until(self._can_sample)
        # Rendezvous hashing keeps an episode with its cache, and moves only a lost replica's episodes.
        replica = max(self._list_replicas("live"), key=lambda replica: derive_seed(episode, replica.url))
        replica.request_count += 1
        try:
            result = await call(replica)
        except ServerError as error:
            if not await _has_failed(replica, error):  # the fault is this request's, so only its episode aborts
                raise
            self._set_state(replica, "lost", str(error))
            raise _ReplicaLost(str(error)) from None
        finally:
            replica.request_count -= 1
            self._state_changed.set()
        replica.restarts = 0
        replica.failed_requests = 0
        return result

    async def _sync_replica(self, replica: Replica) -> None:
        """Give a live replica the staged weights. If that fails, it is lost or retired, and nothing is raised."""
        try:
            await self._load_staged(replica)
        except EngineError as error:
            # A user's server that is healthy, and still refuses twice, is set up wrongly.
            is_unfit = not replica.process and replica.state == "live" and await replica.is_healthy()
            self._set_state(replica, "retired" if is_unfit else "lost", str(error))

    async def _load_staged(self, replica: Replica) -> None:
        """Give a replica the staged weights and check it on their probe, with one retry. Raises EngineError."""
        assert self._staged
        version, probe = self._staged
        for is_last_attempt in (False, True):
            try:
                await replica.pause()
                await self._transport.load(replica)
                await replica.set_version_label(str(version))
                await replica.resume()
                replica.version = version
                # One by one, since rounding depends on how requests happen to be batched.
                replies = [await replica.generate(request, is_probe=True) for request in probe.requests]
                replica.last_probe = probe.verify(replies, replica.last_probe)
                return
            except (EngineError, OSError, LookupError) as error:
                problem = f"{replica.url} did not take version {version}: {error}"
                if not await replica.is_healthy():
                    raise EngineError(problem) from None
                is_restored = await self._restore_original_model(replica)
                if is_last_attempt or not is_restored:
                    raise EngineError(f"{problem} ({self._transport.failure_hint})") from None
                log.warning("%s; trying again", problem)

    async def _restore_original_model(self, replica: Replica) -> bool:
        """After a failed sync, reload the model that the server started with, which is complete, and unpause it."""
        await self._release(replica)
        try:
            async with asyncio.timeout(self._config.stall_seconds):  # its workers may still wait for a broken send
                await replica.pause()
                await replica.reload(replica.original_model_path)
                await replica.set_version_label(DEFAULT_VERSION_LABEL)
                await replica.resume()
        except (EngineError, TimeoutError) as error:
            log.warning("%s could not reload its original model, and needs a restart: %r", replica.url, error)
            return False
        return True

    async def _supervise(self, replica: Replica) -> None:
        """Watch a replica while it is live, and bring it back whenever it is lost, until it is retired."""
        while replica.state != "retired":
            watchdog = asyncio.create_task(self._watch(replica))
            try:
                await self._wait_until(lambda: replica.state != "live")
            finally:
                watchdog.cancel()
            while replica.state == "lost":
                await self._try_to_recover(replica)

    async def _watch(self, replica: Replica) -> None:
        await wait_for_stall(replica, self._config.stall_seconds)
        self._set_state(replica, "lost", f"{replica.url} has done nothing for {self._config.stall_seconds:g} s")

    async def _try_to_recover(self, replica: Replica) -> None:
        """Restart a server of our own, or wait for one of the user's, and give it the current weights."""
        if replica.process:
            await replica.process.stop()
        if replica.restarts >= self._config.max_restarts:
            self._set_state(replica, "retired", self._last_failure)
            return
        replica.restarts += 1
        await self._wait_until(lambda: not replica.request_count)  # so that their errors are not taken for new ones
        await self._release(replica)
        try:
            if replica.process:
                await self._wait_until(lambda: not (self._requirements.sleeps and self._learner_is_ahead))
                replica.url = await replica.process.start()
            elif not await self._wait_for_return(replica):
                self._set_state(replica, "retired", self._last_failure)
                return
            async with asyncio.timeout(self._config.timeout):
                await replica.check(self._requirements, self._template)
            await self._rejoin(replica)
        except Exception as error:  # whatever ended this task would leave the requests waiting for ever
            self._last_failure = str(error) or f"{replica.url} did not answer"
            log.warning("a vLLM server did not come back: %s", self._last_failure)

    async def _wait_for_return(self, replica: Replica) -> bool:
        """Wait for one of the user's servers to answer. Gives up once no replica has been live for `timeout`."""
        polls_left = self._config.timeout / POLL_SECONDS
        while not await replica.is_healthy():
            polls_left = self._config.timeout / POLL_SECONDS if self._list_replicas("live") else polls_left - 1
            if polls_left <= 0:
                return False
            await asyncio.sleep(POLL_SECONDS)
        return True

    async def _rejoin(self, replica: Replica) -> None:
        """Give a recovered replica the staged weights, once they are the learner's latest, and make it live."""
        while replica.state == "lost":
            await self._wait_until(lambda: not self._learner_is_ahead)
            async with self._weights_lock:
                if self._learner_is_ahead:  # it began again while this waited for the lock
                    continue
                if self._staged:
                    await self._load_staged(replica)
                self._set_state(replica, "live")

    def _set_state(self, replica: Replica, state: ReplicaState, reason: str = "") -> None:
        """Move a replica to `state`, and say so. One that stops being live fails its calls at once."""
        if replica.state in (state, "retired"):
            return
        if replica.state == "live":
            self._last_failure = f"{reason}\n{error_tail(replica.process.log_path)}" if replica.process else reason
            replica.abort_calls()
        replica.state = state
        self._state_changed.set()
        if state == "live":
            log.info("%s is back", replica.url)
        elif state == "lost":
            action = "restarting" if replica.process else "waiting for"
            log.warning("%s a vLLM server that failed: %s", action, self._last_failure)
        elif self._list_replicas("live"):
            log.warning("continuing without a replica: %s", self._last_failure)

    def _list_replicas(self, state: ReplicaState) -> list[Replica]:
        return [replica for replica in self.replicas if replica.state == state]

    def _can_sample(self) -> bool:
        """Return whether a request can be sent now. Raises RunError if none ever can."""
        if len(self._list_replicas("retired")) == len(self.replicas):
            raise RunError(f"no vLLM server is left. The last: {self._last_failure}")
        return bool(self._list_replicas("live")) and not self._holds_requests

    async def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        while not is_ready():
            self._state_changed.clear()
            await self._state_changed.wait()

    @asynccontextmanager
    async def _holding_requests(self) -> AsyncIterator[None]:
        """Wait for the requests in flight, and hold new ones until the block has succeeded."""
        self._holds_requests = True
        await self._wait_until(lambda: not any(replica.request_count for replica in self.replicas))
        yield
        self._holds_requests = False
        self._state_changed.set()

    async def _post_to_all(self, route: str) -> None:
        async def post(replica: Replica) -> None:
            try:
                await replica.call_once(route, {})
            except ServerError as error:
                self._set_state(replica, "lost", str(error))

        await asyncio.gather(*map(post, self._list_replicas("live")))

    async def _release(self, replica: Replica) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(RELEASE_TIMEOUT_SECONDS):
                await self._transport.release(replica)


async def _has_failed(replica: Replica, error: ServerError) -> bool:
    """Decide whether a request's error means that its server has failed."""
    if error.status in (400, 429):
        return False
    replica.failed_requests += 1
    if replica.state != "live" or isinstance(error, WrongVersion) or replica.failed_requests >= MAX_FAILED_REQUESTS:
        return True
    return not await replica.is_healthy()
