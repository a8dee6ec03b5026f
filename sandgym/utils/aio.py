"""Helpers for asyncio."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

T = TypeVar("T")


async def run_shielded(work: Awaitable[T]) -> T:
    """Let `work` finish before a cancellation goes on: cut off half-way, it would leak or leave a mess."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        task.exception()  # retrieved, so that asyncio does not report it
        raise


async def run_until_first(*works: Awaitable[T]) -> T:
    """Run `works` at once, and return or raise what the first to finish does. The rest are cancelled."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await run_shielded(asyncio.gather(*tasks, return_exceptions=True))


async def run_in_thread(work: Callable[..., T], *arguments: Any) -> T:
    """Run blocking torch work on a thread that ends with it, unlike those of `asyncio.to_thread`.

    Each thread that has used torch keeps a team of OpenMP threads, and with more of those than cores they sleep
    between operations, which slows every decoding step.
    """
    thread = ThreadPoolExecutor(1, "sandgym-torch")
    try:
        return await asyncio.wrap_future(thread.submit(work, *arguments))
    finally:
        thread.shutdown(wait=False)


class Once(Generic[T]):
    """Does slow work once for each key, however many callers ask. A failure is forgotten, so the next one retries."""

    def __init__(self) -> None:
        self._attempts: dict[Hashable, asyncio.Future[T]] = {}

    def __contains__(self, key: Hashable) -> bool:
        attempt = self._attempts.get(key)
        if attempt is None:
            return False
        has_failed = attempt.done() and (attempt.cancelled() or attempt.exception() is not None)
        return not has_failed

    async def get(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        """Wait for the result under `key`, and start `work` if nobody has."""
        if key not in self:
            self._attempts[key] = asyncio.ensure_future(work())
        return await asyncio.shield(self._attempts[key])

    def forget(self, key: Hashable) -> None:
        """Drop a finished result, so that the next caller does the work again."""
        if key in self._attempts and self._attempts[key].done():
            del self._attempts[key]

    async def close(self) -> None:
        """Cancel the work that is still running."""
        for attempt in self._attempts.values():
            attempt.cancel()
        await asyncio.gather(*self._attempts.values(), return_exceptions=True)
