"""Slow work that many episodes need, done once."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Once(Generic[T]):
    """All who ask for a key share one attempt. A failed attempt is forgotten, so the next to ask tries again."""

    def __init__(self) -> None:
        self._attempts: dict[Hashable, asyncio.Future[T]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._attempts

    async def get(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        attempt = self._attempts.get(key)
        if attempt is None or (attempt.done() and (attempt.cancelled() or attempt.exception())):
            attempt = self._attempts[key] = asyncio.ensure_future(work())
        return await asyncio.shield(attempt)

    async def close(self) -> None:
        for attempt in self._attempts.values():
            attempt.cancel()
        await asyncio.gather(*self._attempts.values(), return_exceptions=True)
