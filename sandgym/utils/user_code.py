"""Calling users' functions: graders, reward functions and tools, which may block, exit or lose their network."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import socket
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

# The clients whose own exceptions mean that a request failed.
NETWORK_PACKAGES = {
    "aiohttp", "anthropic", "botocore", "grpc", "http", "httpcore", "httpx", "litellm", "openai", "requests", "ssl",
    "urllib", "urllib3",
}  # fmt: skip
# The other 4xx statuses are about the request's content, which the agent may have chosen.
UNAVAILABLE_STATUSES = {401, 402, 403, 408, 429}
BAD_REQUEST_ERRORS = {"InvalidURL", "UnsupportedProtocol", "TooManyRedirects", "ValueError"}  # and their subclasses


class UnexpectedExit(Exception):
    """User code raised SystemExit, or a CancelledError that was not meant for its task."""


@contextmanager
def containing_exits() -> Iterator[None]:
    """Turn SystemExit, and a CancelledError that was not meant for this task, into UnexpectedExit.

    Left alone, either would end the run, or a worker, without a word.
    """
    try:
        yield
    except SystemExit as error:
        raise UnexpectedExit(f"it raised SystemExit({error.code!r})") from error
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise UnexpectedExit("it raised CancelledError, though nothing cancelled its episode") from error


def is_async(function: Callable[..., Any]) -> bool:
    """Whether calling a function, a partial of one or a callable object gives a coroutine."""
    function = getattr(function, "func", function)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def call_user_function(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Await an async function, or run a plain one on a thread of its own, so that it cannot block the event loop.

    A thread cannot be stopped. If the call is cancelled, the thread is abandoned, and does not keep the process alive.
    """
    with containing_exits():
        if is_async(function):
            return await function(*args, **kwargs)
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def run() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                future.set_result(function(*args, **kwargs))
            except Exception as error:
                is_stop = isinstance(error, StopIteration)  # which an asyncio future cannot hold
                future.set_exception(UnexpectedExit("it raised StopIteration") if is_stop else error)
            except BaseException as error:
                future.set_exception(UnexpectedExit(f"it raised {error!r}"))

        threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
        result = await asyncio.wrap_future(future)
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError("a plain function returned a coroutine; write it as `async def`")
        return result


def is_network_error(error: BaseException) -> bool:
    """Whether `error`, or one that led to it, says that some service could not be reached or could not answer."""
    seen = set()
    cause: BaseException | None = error
    while cause and id(cause) not in seen:
        seen.add(id(cause))
        if isinstance(cause, BaseExceptionGroup):
            return any(map(is_network_error, cause.exceptions))
        if isinstance(cause, TimeoutError):
            return not was_waiting_for_sandbox(cause)
        if isinstance(cause, ConnectionError | socket.gaierror):
            return True
        bases = type(cause).__mro__
        if any(base.__module__.partition(".")[0] in NETWORK_PACKAGES for base in bases):
            if any(base.__name__ in BAD_REQUEST_ERRORS for base in bases):
                return False
            status = _find_http_status(cause)
            return status is None or status >= 500 or status in UNAVAILABLE_STATUSES
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return False


def was_waiting_for_sandbox(timeout: BaseException) -> bool:
    """Whether the wait that a timeout cancelled was in a sandbox's shell, going by the cancellation's traceback."""
    cause: BaseException | None = timeout
    while cause and not isinstance(cause, asyncio.CancelledError):
        cause = cause.__context__
    frames = traceback.walk_tb(cause.__traceback__ if cause else None)
    return any(_is_shell_method(frame) for frame, _ in frames)


def _is_shell_method(frame: FrameType) -> bool:
    """Whether a frame belongs to any provider's shell. This layer cannot import that class, so it goes by its shape."""
    owner = frame.f_locals.get("self")
    return all(hasattr(type(owner), method) for method in ("exec", "upload", "download"))


def _find_http_status(error: BaseException) -> int | None:
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            status = getattr(holder, name, None)
            if isinstance(status, int):
                return status
    return None
