"""The coordinator's side of one worker's sampling."""

import asyncio
from typing import Any

from sandgym.errors import EngineError, RunError, error_message, unwrap_exception_group
from sandgym.integrations.ray.worker_actor import Delivery
from sandgym.policy.engine import Engine, Request


async def relay_requests(actor: Any, engine: Engine | None) -> None:
    """Serve a worker's requests from `engine`. It ends only by an error, which is how a lost worker shows."""
    finished: list[Delivery] = []
    has_finished = asyncio.Event()

    async def generate(number: int, request: Request) -> None:
        assert engine
        try:
            finished.append((number, await engine.generate(request)))
        except Exception as error:
            error_class = RunError if isinstance(error, RunError) else EngineError
            finished.append((number, error_class(error_message(error))))
        has_finished.set()

    async def deliver() -> None:
        while await has_finished.wait():
            has_finished.clear()
            deliveries = finished.copy()
            finished.clear()
            await actor.deliver.remote(deliveries)

    with unwrap_exception_group():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(deliver())
            while True:
                for number, request in await actor.take_requests.remote():
                    tasks.create_task(generate(number, request))
