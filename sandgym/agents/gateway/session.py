"""Answers one episode's requests through its `Chat`, whatever their protocol, and keeps them within its limits."""

import asyncio
import secrets
import time
from typing import NoReturn

from sandgym.agents.gateway.codecs.base import CONTEXT_OVERFLOW, ChatRequest, GatewayError
from sandgym.agents.gateway.history import SentReplies, fold_messages
from sandgym.envs.env import Env
from sandgym.errors import ChatTemplateError, EngineError, PolicyLimit, ProviderError
from sandgym.policy.chat import Chat
from sandgym.policy.reply import Reply
from sandgym.records import Message, Turn

CLIENT_TIMEOUT_SECONDS = 25  # a program that gives up after waiting longer for a reply is taken to have timed out
MAX_ABANDONED_REQUESTS = 16  # in a row. Each costs no turn and no time, so there must be an end to them


class Session:
    """An agent program's requests in one episode. Each that gets a reply is a turn."""

    secret: str
    """The episode's API key."""
    overflowed: bool
    """Whether a request was longer than the context, and none has succeeded since."""

    def __init__(self, env: Env, chat: Chat) -> None:
        self.secret = f"sk-{secrets.token_hex(24)}"
        self.overflowed = False
        self.context = chat.context
        self._env = env
        self._chat = chat
        self._sent_replies = SentReplies()
        self._final_error: Exception | None = None
        self._has_ended = asyncio.Event()
        self._in_flight = 0
        self._idle_since = time.monotonic()
        self._abandoned_count = 0
        self._longest_abandoned_wait = 0.0  # in seconds, of the requests abandoned since the last reply

    def check_key(self, key: str) -> None:
        """Raise GatewayError unless `key` is this episode's, and the episode goes on."""
        if self._final_error or not secrets.compare_digest(key.encode(errors="replace"), self.secret.encode()):
            raise GatewayError("this key is not that of a running episode", 401, "invalid_api_key")

    async def raise_when_ended(self) -> NoReturn:
        """Wait for the error that ends the episode, however the program handles the response that reports it."""
        await self._has_ended.wait()
        assert self._final_error
        raise self._final_error

    async def raise_when_idle(self, seconds: float) -> NoReturn:
        """End the episode once the program has gone for `seconds` with no request in flight."""
        while (idle_seconds := 0 if self._in_flight else time.monotonic() - self._idle_since) < seconds:
            await asyncio.sleep(seconds - idle_seconds)
        self.check_client_timeout()
        if not self._env.has_acted:
            raise ProviderError(f"the agent's program got no reply, and then made no request for {seconds:g} s")
        raise PolicyLimit("time")

    def check_client_timeout(self) -> None:
        """Raise EngineError if the program seems to have timed out waiting for the engine.

        A slow engine is not the policy's fault, so that episode must not get a reward.
        """
        waited = self._longest_abandoned_wait
        if waited > CLIENT_TIMEOUT_SECONDS:
            raise EngineError(
                f"the agent's program gave up after waiting {waited:.0f} s for a reply; raise its timeout"
            )

    def count_tokens(self, request: ChatRequest) -> int:
        """Return the length of a request's prompt. That is no turn."""
        try:
            return self._chat.count_tokens(self._restore_history(request), request.tools)
        except ChatTemplateError as error:
            raise GatewayError(str(error)) from None

    async def complete(self, request: ChatRequest) -> Reply:
        """Sample a reply, or raise GatewayError. If the program hangs up, this is cancelled and records nothing."""
        try:
            return await self._take_turn(request)
        except ChatTemplateError as error:
            raise GatewayError(str(error)) from None
        except Exception as error:
            if isinstance(error, PolicyLimit) and str(error) == "context":  # the program may summarise and continue
                raise self._note_overflow(request) from None
            self._end(error)
            raise GatewayError(f"the episode has ended: {error}") from None

    async def _take_turn(self, request: ChatRequest) -> Reply:
        if self._abandoned_count >= MAX_ABANDONED_REQUESTS:
            raise EngineError(f"the agent's program hung up on {MAX_ABANDONED_REQUESTS} requests; raise its timeout")
        if self._env.turns_left <= self._in_flight:  # each request in flight will use a turn
            raise PolicyLimit("turns")
        start_time = time.monotonic()
        self._in_flight += 1
        try:
            reply = await self._chat.complete(self._restore_history(request), request.tools, request.options)
        except asyncio.CancelledError:
            self._abandoned_count += 1
            self._longest_abandoned_wait = max(self._longest_abandoned_wait, time.monotonic() - start_time)
            raise
        finally:
            self._in_flight -= 1
            self._idle_since = time.monotonic()
        self.overflowed = False
        self._abandoned_count = 0
        self._longest_abandoned_wait = 0
        turn_number = len(self._env.turns)
        self._env.record(Turn(reply.text, "", None))
        return self._sent_replies.label(reply, turn_number)

    def _restore_history(self, request: ChatRequest) -> list[Message]:
        return fold_messages([self._sent_replies.restore(message) for message in request.messages])

    def _note_overflow(self, request: ChatRequest) -> GatewayError:
        """Spend a turn on a request that is too long, and return its error in the words that programs look for."""
        self.overflowed = True
        self._env.record(Turn(None, "[the request is longer than the context]", None))
        message = "This model's maximum context length is exceeded"
        if self.context:
            message = f"{self.count_tokens(request)} tokens > {self.context - 1} maximum. {message}"
        return GatewayError(message, code=CONTEXT_OVERFLOW)

    def _end(self, error: Exception) -> None:
        self._final_error = self._final_error or error
        self._has_ended.set()
