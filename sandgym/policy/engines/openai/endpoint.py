"""A chat model behind an OpenAI-compatible endpoint."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sandgym.envs.clock import Clock
from sandgym.envs.limits import Limits
from sandgym.errors import PolicyLimit, RunError
from sandgym.policy.chat import Chat
from sandgym.policy.config import OpenAIConfig, Sampling
from sandgym.policy.engines.http import OUT_OF_CREDIT, ServerClient, ServerError
from sandgym.policy.engines.openai.history import write_history
from sandgym.policy.engines.openai.response import ECHOED_FIELDS, make_unreadable_reply, read_response
from sandgym.policy.history import NO_PREFIX, Prefix
from sandgym.policy.rendering.reasoning import REASONING_MARKERS
from sandgym.policy.reply import Reply, ReplyOptions, find_stop_string
from sandgym.records import Message, ToolSpec, Usage

log = logging.getLogger(__name__)

UNSUPPORTED = re.compile(
    r"unsupported|not support|deprecated|not (allowed|permitted)|only .{0,30}(allowed|supported)|unrecognized|unknown"
    r"|cannot both",
    re.I,
)
STRICT_ROLE_ORDER = re.compile(r"role .{1,2}user.{1,2} after role .{1,2}tool|roles must alternate", re.I)
BAD_KEY = re.compile(r"api.key.(not.valid|invalid)|valid api key|(incorrect|invalid).api.key", re.I)
FLAGGED = re.compile(r"moderation|flagged|guardrail", re.I)


@dataclass(frozen=True)
class _Dialect:
    """What a server's refusals have shown of the requests that it takes."""

    max_tokens_field: str = "max_tokens"  # which most servers want, and OpenAI's newer models refuse
    omitted_fields: frozenset[str] = frozenset()
    folds_after_results: bool = False


class Endpoint:
    """A `ChatModel` that calls the chat completions API."""

    def __init__(self, config: OpenAIConfig, model: str, sampling: Sampling) -> None:
        self.server = ServerClient(config.url, config, use_proxy=True)
        self._config = config
        self._model = model
        self._sampling = {"temperature": sampling.temperature}
        if sampling.top_p != 1:
            self._sampling["top_p"] = sampling.top_p
        self._dialect = _Dialect()
        self._prompts_open_reasoning = False

    def chat(self, limits: Limits, clock: Clock, seed: int) -> Chat:
        """Start one episode's conversation."""
        return _TextChat(self, limits, clock, seed)

    async def request_reply(
        self, messages: Sequence[Message], fields: dict[str, Any], max_tokens: int
    ) -> tuple[Reply, Usage | None]:
        """Ask for a reply, with `fields` in the request. A wrong key, model or URL raises RunError."""
        while True:
            dialect = self._dialect
            body = self._write_body(messages, max_tokens) | fields
            try:
                reply, usage = await self.server.call(
                    "/chat/completions", body, partial(read_response, self.server.url)
                )
                return self._hide_unfinished_reasoning(reply), usage
            except ServerError as error:
                if error.is_malformed_call:
                    return make_unreadable_reply(), None
                self._stop_run_if_hopeless(error)
                if error.status in (400, 422) and not error.is_context_overflow:
                    self._learn_dialect(str(error))
                if self._dialect == dialect:
                    raise

    def _write_body(self, messages: Sequence[Message], max_tokens: int) -> dict[str, Any]:
        dialect = self._dialect
        return {
            "model": self._model,
            "messages": write_history(
                messages, dialect.omitted_fields, folds_after_results=dialect.folds_after_results
            ),
            dialect.max_tokens_field: max_tokens,
            **{name: value for name, value in self._sampling.items() if name not in dialect.omitted_fields},
            **self._config.options,
        }

    def _learn_dialect(self, refusal: str) -> None:
        """Change later requests so as to avoid `refusal`, if it is of a kind that can be avoided."""
        if "max_completion_tokens" in refusal:
            self._dialect = replace(self._dialect, max_tokens_field="max_completion_tokens")
        elif STRICT_ROLE_ORDER.search(refusal):
            self._dialect = replace(self._dialect, folds_after_results=True)
        elif UNSUPPORTED.search(refusal):
            named = [name for name in (*self._sampling, *ECHOED_FIELDS) if re.search(rf"\b{name}\b", refusal)]
            if named and named[0] not in self._dialect.omitted_fields:
                log.warning("the endpoint refuses %s, so requests leave it out: %s", named[0], refusal)
                self._dialect = replace(self._dialect, omitted_fields=self._dialect.omitted_fields | {named[0]})

    def _stop_run_if_hopeless(self, error: ServerError) -> None:
        """Raise RunError if every other request would fail in the same way."""
        is_forbidden = error.status == 403 and not FLAGGED.search(str(error))
        if error.status == 401 or is_forbidden or BAD_KEY.search(str(error)):
            raise RunError(f"{error}; put the key in ${self._config.api_key_env}") from None
        if error.status == 404:
            raise RunError(f"{error}; check `model`, and that engine.url ends as in /v1") from None
        if error.status == 402 or OUT_OF_CREDIT.search(str(error)):
            raise RunError(f"{error}; add credit to the account, and go on with --resume") from None

    def _hide_unfinished_reasoning(self, reply: Reply) -> Reply:
        """Treat all of a cut-off reply as reasoning, if earlier replies have shown that they begin in reasoning.

        Where the server's prompt ends in <think>, a reply that is cut off before </think> has no marker at all.
        """
        if reply.reasoning:
            self._prompts_open_reasoning |= not any(marker in reply.text for marker in REASONING_MARKERS)
        elif reply.cut and self._prompts_open_reasoning and not reply.tool_calls:
            return replace(reply, text=f"<think>{reply.text}", reasoning=reply.content, content="")
        return reply


class _TextChat(Chat):
    """A chat with an `Endpoint`, which records text and usage."""

    def __init__(self, endpoint: Endpoint, limits: Limits, clock: Clock, seed: int) -> None:
        super().__init__(limits, clock, seed)
        self._endpoint = endpoint

    async def _complete(self, messages: tuple[Message, ...], tools: Sequence[ToolSpec], options: ReplyOptions) -> Reply:
        prefix = self._history.find_prefix(messages, tools)
        fields: dict[str, Any] = {"tools": tools} if tools else {}
        if tools and options.max_calls == 0:
            fields["tool_choice"] = "none"
        # Only the server knows how much context is left, so assume that a whole turn fits.
        with self._reserve_tokens(context_left=self._limits.tokens_per_turn) as max_tokens:
            try:
                history = self._restore_extra_fields(messages, prefix)
                reply, usage = await self._endpoint.request_reply(history, fields, max_tokens)
            except ServerError as error:
                # A first prompt that is too long is not the policy's doing.
                if self._segments and error.is_context_overflow:
                    raise PolicyLimit("context") from None
                raise
        self._tokens_spent += reply.tokens or max_tokens
        reply = _apply_options(reply, options)

        if prefix.message_count == len(messages):  # there is no new message to continue with
            prefix = NO_PREFIX
        suffix_text = "\n\n".join(message.content for message in messages[prefix.message_count :])
        self._record(messages, tools, reply, prefix, suffix_text, usage=usage)
        return reply

    def _restore_extra_fields(self, messages: tuple[Message, ...], prefix: Prefix) -> list[Message]:
        """Give earlier replies their `extra` fields again. An agent that rebuilds its history has dropped them."""
        restored = list(messages)
        recorded = [] if prefix.segment is None else self.trajectory.messages(prefix.segment)
        for index, (message, original) in enumerate(zip(messages, recorded, strict=False)):
            if len(message.tool_calls) == len(original.tool_calls):
                pairs = zip(message.tool_calls, original.tool_calls, strict=True)
                calls = tuple(replace(call, extra=original_call.extra) for call, original_call in pairs)
                restored[index] = replace(message, tool_calls=calls, extra=original.extra)
        return restored


def _apply_options(reply: Reply, options: ReplyOptions) -> Reply:
    """End a reply where `options` say. Many servers refuse or ignore those fields, or stop inside reasoning."""
    if hit := find_stop_string(reply.content, options.stop):
        position, string = hit
        extra = {name: value for name, value in reply.extra.items() if name != "content"}
        content = reply.content[:position]
        return replace(reply, content=content, tool_calls=(), cut=False, stop_string=string, extra=extra)
    return replace(reply, tool_calls=reply.tool_calls[: options.max_calls])
