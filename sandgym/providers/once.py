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
        attempt = self._attempts.get(key)
        return attempt is not None and not (attempt.done() and (attempt.cancelled() or attempt.exception()))

    async def get(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        if key not in self:
            self._attempts[key] = asyncio.ensure_future(work())
        return await asyncio.shield(self._attempts[key])

    async def close(self) -> None:
        for attempt in self._attempts.values():
            attempt.cancel()
        await asyncio.gather(*self._attempts.values(), return_exceptions=True)
