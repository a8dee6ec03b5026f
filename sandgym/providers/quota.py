"""Admission control: limits on active sandboxes and on their start rate, which hold across event loops and threads."""

import asyncio
import copy
import math
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

from asyncio_throttle import Throttler  # type: ignore[attr-defined]

from sandgym.errors import ConfigError, RunError
from sandgym.providers.waits import stopwatch

# A loop that closes while it holds slots notifies nobody, so waiters check again this often.
RECHECK_SECONDS = 1.0
POLL_SECONDS = 0.02


class _FairSemaphore:
    """A first-come, first-served semaphore that works across event loops and threads.

    A ticket is a future of the loop that asked for it, so each loop waits on its own primitives and only the queue is
    shared.
    """

    def __init__(self, cap: float) -> None:
        self._cap = cap
        self._lock = threading.RLock()  # collecting a dead loop's coroutine can release a slot under the lock
        self.waiting: deque[asyncio.Future[None]] = deque()
        self.holding: set[asyncio.Future[None]] = set()

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[None]:
        """Hold one of the `cap` slots for the block. The wait is kept off the agent's clock."""
        ticket: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        with self._lock:
            self.waiting.append(ticket)
        try:
            with stopwatch.get().paused("quota"):
                while not ticket.done():
                    self.admit_waiters()
                    await asyncio.wait([ticket], timeout=RECHECK_SECONDS)
            yield
        finally:
            with self._lock:
                if ticket in self.holding:
                    self.holding.remove(ticket)
                else:
                    with suppress(ValueError):
                        self.waiting.remove(ticket)
            self.admit_waiters()

    def admit_waiters(self) -> None:
        """Reclaim the slots of closed loops, and give the free slots to the oldest waiters."""
        with self._lock:
            self.holding -= {ticket for ticket in tuple(self.holding) if ticket.get_loop().is_closed()}
            while self.waiting and len(self.holding) < self._cap:
                ticket = self.waiting.popleft()
                self.holding.add(ticket)  # first, since its own thread may wake at once and count the holders
                try:
                    ticket.get_loop().call_soon_threadsafe(ticket.set_result, None)
                except RuntimeError:  # its loop has closed
                    self.holding.discard(ticket)


class Quota:
    """Limits how many sandboxes are active at once, and how fast they start.

    `Quota(active=50, starts={60: 120})` allows 50 at once, and 120 starts in any 60 seconds. One quota can be shared by
    several runs, on any event loops and threads.
    """

    def __init__(self, active: int | None = None, starts: Mapping[float, int] | None = None) -> None:
        starts = starts or {}
        has_no_slots = active is not None and active < 1
        has_empty_window = any(seconds <= 0 or count < 1 for seconds, count in starts.items())
        if has_no_slots or has_empty_window:
            raise ConfigError(f"a quota with active={active} and starts={dict(starts)} would admit nothing")
        self.cap = active or math.inf
        self.started = 0
        self.peak = 0
        self.seconds_waited = 0.0
        self._slots = _FairSemaphore(self.cap)
        # Throttler is neither fair nor thread-safe, so only the head of this queue touches one.
        self._start_queue = _FairSemaphore(1)
        self._throttlers = [Throttler(count, seconds, POLL_SECONDS) for seconds, count in starts.items()]
        self._draining = False

    @property
    def active(self) -> int:
        """The number of sandboxes that have been admitted and have not ended."""
        return len(self._slots.holding) - len(self._start_queue.holding) - len(self._start_queue.waiting)

    @property
    def waiting(self) -> int:
        """The number of sandboxes that are waiting for a slot or for the start rate."""
        return len(self._slots.waiting) + len(self._start_queue.holding) + len(self._start_queue.waiting)

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Wait until a sandbox may start, and count it as active for the block."""
        self._refuse_if_draining()
        requested_at = time.monotonic()
        async with self._slots.acquire():
            async with self._start_queue.acquire():
                # Wait for every window before recording the start in any. Otherwise the first record would be
                # older than the start, and a waiter that is cancelled would have spent a start.
                with stopwatch.get().paused("quota"):
                    for throttler in self._throttlers:
                        await self._wait_for_capacity(throttler)
                self._refuse_if_draining()
                for throttler in self._throttlers:
                    await throttler.acquire()  # type: ignore[no-untyped-call]
                self.started += 1
                self.peak = max(self.peak, self.active + 1)
                self.seconds_waited += time.monotonic() - requested_at
            yield

    async def drain(self) -> None:
        """Stop admitting sandboxes, and return when every slot is free. Waiters get a RunError."""
        self._draining = True
        while self._slots.holding:
            await asyncio.sleep(POLL_SECONDS)
            self._slots.admit_waiters()

    async def _wait_for_capacity(self, throttler: Throttler) -> None:
        """Wait until `throttler` would admit a start, without spending one, or until the quota is drained."""
        # Throttler cannot be asked whether it is full, so the start is spent on a copy.
        probe = copy.deepcopy(throttler)
        while not self._draining:
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await probe.acquire()  # type: ignore[no-untyped-call]
                    return

    def _refuse_if_draining(self) -> None:
        if self._draining:
            raise RunError("the quota was drained, and admits no more sandboxes")
