"""The gateway's HTTP server, which runs on the host."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Self

from aiohttp import web

from sandgym.agents.gateway.codecs.base import MODEL, Codec, GatewayError, HistoryReader, Json
from sandgym.agents.gateway.codecs.chat_completions import ChatCompletionsCodec
from sandgym.agents.gateway.codecs.messages import MessagesCodec
from sandgym.agents.gateway.codecs.responses import ResponsesCodec
from sandgym.agents.gateway.session import Session
from sandgym.utils.aio import run_shielded

MAX_BODY_BYTES = 4 * 2**20
KEEP_ALIVE_SECONDS = 5.0
REPLY_ROUTES: dict[str, type[Codec]] = {
    "chat/completions": ChatCompletionsCodec,
    "messages": MessagesCodec,
    "responses": ResponsesCodec,
}
COUNT_ROUTES: dict[str, type[Codec]] = {
    "messages/count_tokens": MessagesCodec,
    "responses/input_tokens": ResponsesCodec,
}

# What a sandbox sends may not be HTTP at all, and must not fill the run's log.
QUIET_LOG = logging.Logger("gateway", logging.CRITICAL)


class Gateway:
    """Serves a session for an `async with` block. Leaving it cancels the requests in flight."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._history = HistoryReader()
        # A client that hangs up cancels its handler, so a reply that nobody receives is never recorded.
        self._server = web.Server(self._handle, handler_cancellation=True, access_log=None, logger=QUIET_LOG)
        self._tasks: set[asyncio.Task[Any]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for connection in self._server.connections:
            connection.force_close()
        for task in self._tasks:
            task.cancel()
        await run_shielded(asyncio.gather(*self._tasks, return_exceptions=True))

    def accept(self, connection: socket.socket) -> None:
        """Start to serve a connection."""
        self._track(asyncio.create_task(asyncio.get_running_loop().connect_accepted_socket(self._server, connection)))

    @asynccontextmanager
    async def listen(self) -> AsyncIterator[str]:
        """Listen on the host's loopback, and yield the URL."""
        listener = await asyncio.get_running_loop().create_server(self._server, "127.0.0.1", 0)
        try:
            yield f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        finally:
            listener.close()

    def _track(self, task: asyncio.Task[Any]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        task = asyncio.current_task()
        assert task
        self._track(task)
        route = request.path.strip("/").removeprefix("v1/")
        codec_class = (REPLY_ROUTES | COUNT_ROUTES).get(route)
        try:
            bearer_token = request.headers.get("Authorization", "").rpartition(" ")[2]
            self._session.check_key(request.headers.get("x-api-key") or bearer_token)
            if request.method == "GET" and route.partition("/")[0] == "models":
                return web.json_response(self._describe_models(is_list=route == "models"))
            if request.method != "POST" or not codec_class:
                raise GatewayError(f"the routes under /v1 are {', '.join([*REPLY_ROUTES, *COUNT_ROUTES])}, models", 404)
            codec = codec_class(await _read_body(request), self._history)
            if route in COUNT_ROUTES:
                return web.json_response({"input_tokens": self._session.count_tokens(codec.request)})
            if codec.request.stream:
                return await self._stream_reply(request, codec)
            return web.json_response(codec.format_reply(await self._session.complete(codec.request)))
        except GatewayError as error:
            return web.json_response((codec_class or ChatCompletionsCodec).format_error(error), status=error.status)

    async def _stream_reply(self, request: web.BaseRequest, codec: Codec) -> web.StreamResponse:
        """Send a reply as events. The stream begins only if sampling is slow, so an early error has its own status."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

        async def send(write_events: Callable[[], str]) -> None:
            opening = "" if response.prepared else codec.open_stream()
            await response.prepare(request)
            await response.write((opening + write_events()).encode())

        sampling = asyncio.create_task(self._session.complete(codec.request))
        self._track(sampling)
        try:
            with suppress(ConnectionError):
                while not (await asyncio.wait([sampling], timeout=KEEP_ALIVE_SECONDS))[0]:
                    await send(codec.keep_stream_alive)
                error = sampling.exception()
                if isinstance(error, GatewayError) and (response.prepared or codec.wants_error_streamed(error)):
                    await send(partial(codec.stream_error, error))
                else:
                    await send(partial(codec.stream_reply, sampling.result()))
        finally:
            sampling.cancel()
        return response

    def _describe_models(self, *, is_list: bool) -> Json:
        """Describe the one model, with the fields of both OpenAI's and Anthropic's lists."""
        model: Json = {"id": MODEL, "object": "model", "created": 0, "owned_by": "sandgym"}
        model |= {"type": "model", "display_name": MODEL, "created_at": "1970-01-01T00:00:00Z"}
        model |= dict.fromkeys(["max_model_len", "max_input_tokens"], self._session.context)
        if not is_list:
            return model
        return {"object": "list", "data": [model], "has_more": False, "first_id": MODEL, "last_id": MODEL}


async def _read_body(request: web.BaseRequest) -> bytes:
    if (request.content_length or 0) <= MAX_BODY_BYTES:
        with suppress(web.HTTPRequestEntityTooLarge):
            return await request.clone(client_max_size=MAX_BODY_BYTES).read()
    raise GatewayError(f"a request may have {MAX_BODY_BYTES} bytes at most", 413)
