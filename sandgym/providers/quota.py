"""The admission gate: a cap on live sandboxes that holds across event loops and threads."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from sandgym.errors import ConfigError

# A loop that is closed while it holds slots tells nobody, so those who wait look again this often.
RECHECK_SECONDS = 1.0


class Quota:
    """At most `active` slots at once, first come first served.

    A ticket is a future of the loop that asked for it, so each loop waits on primitives of its own and only
    the queue is shared.
    """

    def __init__(self, active: int) -> None:
        if active < 1:
            raise ConfigError(f"a quota of {active} sandboxes would admit nothing")
        self._cap = active
        self._lock = threading.RLock()  # collecting a dead loop's coroutine can release a slot under the lock
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._holding: set[asyncio.Future[None]] = set()

    @property
    def active(self) -> int:
        return len(self._holding)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        ticket: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        with self._lock:
            self._waiting.append(ticket)
        try:
            while not ticket.done():
                self._admit()
                await asyncio.wait([ticket], timeout=RECHECK_SECONDS)
            yield
        finally:
            with self._lock:
                if ticket in self._holding:
                    self._holding.remove(ticket)
                else:
                    with suppress(ValueError):
                        self._waiting.remove(ticket)
            self._admit()

    def _admit(self) -> None:
        with self._lock:
            self._holding -= {ticket for ticket in tuple(self._holding) if ticket.get_loop().is_closed()}
            while self._waiting and len(self._holding) < self._cap:
                ticket = self._waiting.popleft()
                with suppress(RuntimeError):  # its loop has closed
                    ticket.get_loop().call_soon_threadsafe(ticket.set_result, None)
                    self._holding.add(ticket)
