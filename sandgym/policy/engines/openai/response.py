"""Reading a chat completion, in the shapes that servers really send, and telling a failure from a reply."""

import json
import re
import secrets
from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError

from sandgym.policy.engines.http import ServerError
from sandgym.policy.rendering.reasoning import split_reasoning
from sandgym.policy.reply import Reply
from sandgym.records import ToolCall, Usage
from sandgym.utils.redaction import redact

# DeepSeek's and llama.cpp's, vLLM's and OpenRouter's, OpenRouter's signed blocks, and Gemini's signatures.
ECHOED_FIELDS = "reasoning_content", "reasoning", "reasoning_details", "extra_content"
CUT_OFF = "length", "model_length", "max_tokens"
# The server, or its filter, ended the reply. That says nothing of the model.
FAILED = re.compile(r"error|abort|cancel|insufficient_system_resource|content_filter|safety|recitation|sensitive")
MALFORMED = re.compile(r"malformed_function_call|unexpected_tool_call")
UNREADABLE_CALL = "the server could not parse it"


class _Function(BaseModel):
    name: str | None = None
    arguments: Any = None


class _Call(BaseModel):
    id: str | None = None
    function: _Function
    extra_content: Any = None


class _Part(BaseModel):
    """A part of a message's content. Mistral's `thinking` has parts of its own."""

    type: str = "text"
    text: str | None = None
    thinking: "str | list[_Part] | None" = None


class _Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    content: str | list[_Part] | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(BaseModel):
    message: _Message | None = None
    finish_reason: str | None = None
    native_finish_reason: str | None = None  # OpenRouter's record of what its upstream said
    error: Any = None


class _Details(BaseModel):
    cached_tokens: NonNegativeInt | None = None
    reasoning_tokens: NonNegativeInt | None = None


class _Usage(BaseModel):
    prompt_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None
    total_tokens: NonNegativeInt | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


def read_response(url: str, response: Any) -> tuple[Reply, Usage | None]:
    """Return the reply in a chat completion, and its token counts if it has them.

    Raises ServerError for a failure that came with status 200.
    """
    response = _repair_text(response)
    choice = _read_choice(url, response)
    usage = _read_usage(response.get("usage"))
    finish = f"{choice.finish_reason or ''} {choice.native_finish_reason or ''}".lower()
    reply = _read_message(choice, usage)
    if MALFORMED.search(finish) or (choice.finish_reason == "tool_calls" and not reply.tool_calls):
        return make_unreadable_reply(reply.content), usage
    if FAILED.search(finish):
        raise ServerError(f"{url} ended its reply with '{finish.strip():.100}'", 200, retryable=True)
    has_sampled = choice.message and choice.finish_reason and (usage is None or usage.completion_tokens)
    if not (reply.text or has_sampled or reply.cut):
        raise ServerError(f"{url} gave an empty reply: {redact(repr(response)):.200}", 200, retryable=True)
    return reply, usage


def make_unreadable_reply(content: str = "") -> Reply:
    """Make the reply that stands for a tool call which the server withheld, as it could not parse it."""
    return Reply(content, cut=False, content=content, problem=UNREADABLE_CALL)


def _repair_text(value: Any) -> Any:
    """Drop lone surrogates, which a server leaves where it cuts an emoji in two."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="ignore"))


def _read_choice(url: str, response: Any) -> _Choice:
    body = response[0] if isinstance(response, list) and response else response  # Gemini puts an error in a list
    if isinstance(body, dict) and (body.get("error") or body.get("object") == "error"):
        raise _make_error(url, body.get("error") or body)
    try:
        choice = _Choice.model_validate(response["choices"][0])
    except (LookupError, TypeError, ValueError):
        problem = f"{url} gave no chat completion: {redact(repr(response)):.200}"
        raise ServerError(problem, 200, retryable=True) from None
    if choice.error:
        raise _make_error(url, choice.error)
    return choice


def _make_error(url: str, error: Any) -> ServerError:
    """Treat an error in a response's body as if its code had been the response's status."""
    code = str(error.get("code")) if isinstance(error, dict) else ""
    status = int(code) if re.fullmatch(r"[45][0-9][0-9]", code) else 500
    return ServerError.from_status(f"{url} reported an error: {redact(repr(error)):.600}", status)


def _read_usage(data: Any) -> Usage | None:
    try:
        usage = _Usage.model_validate(data)
    except ValidationError:
        return None
    if usage.completion_tokens is None:
        return None
    prompt_tokens = usage.prompt_tokens or 0
    # Gemini counts its reasoning only in the total.
    uncounted = max(0, (usage.total_tokens or 0) - prompt_tokens - usage.completion_tokens) if prompt_tokens else 0
    return Usage(
        prompt_tokens=prompt_tokens,
        completion_tokens=usage.completion_tokens + uncounted,
        cached_tokens=(usage.prompt_tokens_details or _Details()).cached_tokens or 0,
        reasoning_tokens=(usage.completion_tokens_details or _Details()).reasoning_tokens or uncounted,
    )


def _read_message(choice: _Choice, usage: Usage | None) -> Reply:
    """Make a reply whose `text` is any reasoning between <think> tags, the content, and a line for each tool call."""
    message = choice.message or _Message()
    extra = {name: value for name in ECHOED_FIELDS if (value := getattr(message, name, None)) is not None}
    parts = message.content if isinstance(message.content, list) else []
    thoughts = "".join(_join_text(part.thinking) for part in parts)
    if thoughts:
        extra["content"] = [part.model_dump(exclude_unset=True) for part in parts]
    candidates = thoughts, extra.get("reasoning_content"), extra.get("reasoning")
    separate_reasoning = next((text.strip() for text in candidates if text and isinstance(text, str)), "")
    content = _join_text(message.content) or message.refusal or ""
    inline_reasoning, answer = split_reasoning(content)
    calls = _read_calls(message.tool_calls or [])

    thought = f"<think>\n{separate_reasoning.replace('</think>', '')}\n</think>" if separate_reasoning else ""
    lines = [thought, content, *(f"{call.name} {call.arguments}" for call in calls)]
    return Reply(
        text="\n".join(filter(None, lines)),
        cut=choice.finish_reason in CUT_OFF,
        content=answer,
        reasoning=separate_reasoning or inline_reasoning,
        tool_calls=calls,
        prompt_tokens=usage.prompt_tokens if usage else 0,
        tokens=usage.completion_tokens if usage else 0,
        extra=extra,
    )


def _join_text(content: str | list[_Part] | None) -> str:
    if isinstance(content, list):
        return "".join(part.text or "" for part in content if part.type in ("text", "output_text"))
    return content or ""


def _read_calls(calls: list[_Call]) -> tuple[ToolCall, ...]:
    """Convert tool calls, and give an id of its own to each that lacks one."""
    by_id: dict[str, ToolCall] = {}
    for call in calls:
        arguments = call.function.arguments
        if arguments in (None, ""):
            arguments = "{}"
        elif not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        call_id = call.id if call.id and call.id not in by_id else secrets.token_hex(5)[:9]  # Mistral wants nine
        extra = {"extra_content": call.extra_content} if call.extra_content else {}
        by_id[call_id] = ToolCall(call.function.name or "", arguments, call_id, extra)
    return tuple(by_id.values())
