"""Admission: a cap on what is active and on how fast it starts, which holds across event loops and threads."""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

from asyncio_throttle import Throttler  # type: ignore[attr-defined]

from sandgym.errors import ConfigError, RunError
from sandgym.providers.waits import stopwatch

# A loop that is closed while it holds slots tells nobody, so those who wait look again this often.
RECHECK_SECONDS = 1.0


class _Gate:
    """At most `cap` inside, first come first served.

    A ticket is a future of the loop that asked for it, so each loop waits on primitives of its own and only
    the queue is shared.
    """

    def __init__(self, cap: float) -> None:
        self._cap = cap
        self._lock = threading.RLock()  # collecting a dead loop's coroutine can release a slot under the lock
        self.waiting: deque[asyncio.Future[None]] = deque()
        self.holding: set[asyncio.Future[None]] = set()

    @asynccontextmanager
    async def entered(self) -> AsyncIterator[None]:
        ticket: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        with self._lock:
            self.waiting.append(ticket)
        try:
            with stopwatch.get().paused("quota"):
                while not ticket.done():
                    self.admit()
                    await asyncio.wait([ticket], timeout=RECHECK_SECONDS)
            yield
        finally:
            with self._lock:
                if ticket in self.holding:
                    self.holding.remove(ticket)
                else:
                    with suppress(ValueError):
                        self.waiting.remove(ticket)
            self.admit()

    def admit(self) -> None:
        with self._lock:
            self.holding -= {ticket for ticket in tuple(self.holding) if ticket.get_loop().is_closed()}
            while self.waiting and len(self.holding) < self._cap:
                ticket = self.waiting.popleft()
                with suppress(RuntimeError):  # its loop has closed
                    ticket.get_loop().call_soon_threadsafe(ticket.set_result, None)
                    self.holding.add(ticket)


class _Window(Throttler):
    def is_full(self) -> bool:
        self.flush()  # type: ignore[no-untyped-call]
        return len(self._task_logs) >= self.rate_limit


class Quota:
    """At most `active` slots at once, and for each `seconds: count` of `starts`, that many granted in any such span.

    One quota can be given to several runs, on any loops and threads.
    """

    def __init__(self, active: int | None = None, starts: Mapping[float, int] | None = None) -> None:
        starts = starts or {}
        if (active is not None and active < 1) or any(span <= 0 or count < 1 for span, count in starts.items()):
            raise ConfigError(f"a quota with active={active} and starts={dict(starts)} would admit nothing")
        self.cap = active or math.inf
        self.started = 0
        self.peak = 0
        self.seconds_waited = 0.0
        self._slots = _Gate(self.cap)
        # Throttler is neither fair nor thread-safe, so only the head of this queue touches one.
        self._turnstile = _Gate(1)
        self._windows = [_Window(count, span) for span, count in starts.items()]
        self._draining = False

    @property
    def active(self) -> int:
        return len(self._slots.holding) - len(self._turnstile.holding) - len(self._turnstile.waiting)

    @property
    def waiting(self) -> int:
        return len(self._slots.waiting) + len(self._turnstile.holding) + len(self._turnstile.waiting)

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        self._refuse_if_draining()
        asked = time.monotonic()
        async with self._slots.entered():
            async with self._turnstile.entered():
                with stopwatch.get().paused("quota"):
                    # All windows are stamped together. One by one, the first stamp would be older than the start.
                    while not self._draining and any(window.is_full() for window in self._windows):
                        await asyncio.sleep(0.02)
                self._refuse_if_draining()
                for window in self._windows:
                    await window.acquire()  # type: ignore[no-untyped-call]
                self.started += 1
                self.peak = max(self.peak, self.active + 1)
                self.seconds_waited += time.monotonic() - asked
            yield

    async def drain(self) -> None:
        """Admit no more, and return when every slot is free. Those who wait get a RunError."""
        self._draining = True
        while self._slots.holding:
            await asyncio.sleep(0.02)
            self._slots.admit()

    def _refuse_if_draining(self) -> None:
        if self._draining:
            raise RunError("the quota was drained, and admits no more sandboxes")
