"""Evaluating a model behind an OpenAI-compatible endpoint, which gives text but no tokens, and so cannot train."""

import re
from collections.abc import Sequence
from typing import Any

from sandgym.envs.clock import Clock
from sandgym.envs.limits import Limits
from sandgym.errors import PolicyLimit, RunError
from sandgym.policy.chat import Chat, Reply
from sandgym.policy.config import OpenAIConfig
from sandgym.policy.engines.http import ServerClient, ServerError
from sandgym.policy.history import NO_PREFIX
from sandgym.policy.rendering.openai_format import OpenAIMessage, to_openai_message
from sandgym.policy.rendering.reasoning import split_reasoning
from sandgym.records import Message, ToolSpec
from sandgym.utils.redaction import redact

FAILED_FINISH_REASONS = "error", "abort"
CONTEXT_OVERFLOW = re.compile(r"context.(length|window|size)|max_model_len|(prompt|input) is too long", re.IGNORECASE)


def read_choice(url: str, response: Any) -> tuple[Any, Message]:
    """Return a chat completion's first choice and its message.

    Raises a retryable ServerError if there is none, or if the server says that it failed part-way. Some report such
    faults with status 200.
    """
    try:
        choice = response["choices"][0]
        message = OpenAIMessage.model_validate(choice["message"]).to_message()
    except (LookupError, TypeError, ValueError):
        raise ServerError(
            f"{url} gave no chat completion: {redact(repr(response)):.200}", 200, retryable=True
        ) from None
    if choice.get("finish_reason") in FAILED_FINISH_REASONS:
        detail = redact(repr(response.get("error") or choice.get("error") or ""))
        raise ServerError(f"{url} ended its reply with '{choice['finish_reason']}' {detail:.200}", 200, retryable=True)
    return choice, message


class Endpoint:
    """A `ChatModel` that calls the chat completions API."""

    def __init__(self, config: OpenAIConfig, model: str, temperature: float) -> None:
        self.server = ServerClient(config.url, config, use_proxy=True)
        self._api_key_env = config.api_key_env
        self._model = model
        self._temperature = temperature
        self._max_tokens_field = "max_tokens"  # which most servers want, and OpenAI's newer models refuse

    def chat(self, limits: Limits, clock: Clock, seed: int) -> Chat:
        """Start one episode's conversation."""
        return _TextChat(self, limits, clock, seed)

    async def request_completion(self, messages: Sequence[Message], tools: Sequence[ToolSpec], max_tokens: int) -> Any:
        """Return the server's JSON response. A wrong key, model or URL raises RunError, which stops the run."""
        body: dict[str, Any] = {
            "model": self._model,
            "temperature": self._temperature,
            "messages": [to_openai_message(message) for message in messages],
        }
        if tools:
            body["tools"] = tools
        body[self._max_tokens_field] = max_tokens
        try:
            return await self.server.call("/chat/completions", body, self._check_response)
        except ServerError as error:
            if error.status in (401, 403):
                raise RunError(f"{error}; put the key in ${self._api_key_env}") from None
            if error.status == 404:
                raise RunError(f"{error}; check `model`, and that engine.url ends as in /v1") from None
            if error.status == 400 and "max_tokens" in body and "max_completion_tokens" in str(error):
                self._max_tokens_field = "max_completion_tokens"
                return await self.request_completion(messages, tools, max_tokens)
            raise

    def _check_response(self, response: Any) -> Any:
        read_choice(self.server.url, response)
        return response


class _TextChat(Chat):
    """A chat with an `Endpoint`, which records text only."""

    def __init__(self, endpoint: Endpoint, limits: Limits, clock: Clock, seed: int) -> None:
        super().__init__(limits, clock, seed)
        self._endpoint = endpoint

    async def _complete(self, messages: tuple[Message, ...], tools: Sequence[ToolSpec]) -> Reply:
        # Only the server knows how much context is left, so assume that a whole turn fits.
        with self._reserve_tokens(context_left=self._limits.tokens_per_turn) as max_tokens:
            try:
                response = await self._endpoint.request_completion(messages, tools, max_tokens)
            except ServerError as error:
                # A first prompt that is too long is not the policy's doing.
                if error.status == 400 and self._segments and CONTEXT_OVERFLOW.search(str(error)):
                    raise PolicyLimit("context") from None
                raise
        reply = self._parse_reply(response)
        usage = response.get("usage") or {}
        self._tokens_spent += usage.get("completion_tokens") or max_tokens

        prefix = self._history.find_prefix(messages, tools)
        if prefix.message_count == len(messages):  # there is no new message to continue with
            prefix = NO_PREFIX
        suffix_text = "\n\n".join(message.content for message in messages[prefix.message_count :])
        self._record(messages, tools, reply, prefix, suffix_text)
        return reply

    def _parse_reply(self, response: Any) -> Reply:
        """Read the first choice. The reply's `text` is its content, and then a line for each tool call."""
        choice, message = read_choice(self._endpoint.server.url, response)
        lines = [message.content] if message.content else []
        lines += [f"{call.name} {call.arguments}" for call in message.tool_calls]
        reasoning, answer = split_reasoning(message.content)
        return Reply(
            text="\n".join(lines),
            cut=choice.get("finish_reason") == "length",
            content=answer,
            reasoning=reasoning,
            tool_calls=message.tool_calls,
        )
