"""Noticing a vLLM server that hangs. Its health check would not: that only reads a flag."""

import asyncio
import logging
import time
from contextlib import suppress

from sandgym.errors import EngineError
from sandgym.policy.engines.vllm.replica import Replica

log = logging.getLogger(__name__)

CHECKS_PER_STALL = 10


async def wait_for_stall(replica: Replica, stall_seconds: float) -> None:
    """Return once the server has not answered for `stall_seconds`, or has had requests and computed no token."""
    interval = stall_seconds / CHECKS_PER_STALL
    last_count: float | None = -1
    failed_checks = 0  # counted and not timed, so that a pause of this process does not count against the server
    while failed_checks < CHECKS_PER_STALL:
        next_check = time.monotonic() + interval
        failed_checks += 1
        with suppress(EngineError, TimeoutError):
            async with asyncio.timeout(interval):
                count = await replica.count_computed_tokens()
            if count is None or count != last_count or not replica.request_count:
                failed_checks = 0
            if count is None and last_count is not None:
                log.warning("%s counts no tokens at /metrics, so a hang shows only after engine.timeout", replica.url)
            last_count = count
        await asyncio.sleep(next_check - time.monotonic())
