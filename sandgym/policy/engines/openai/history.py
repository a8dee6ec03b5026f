"""Writing a conversation so that a strict server takes it, whatever the model put into it.

Otherwise a model's mistake would abort its episode, and so be missing from its score.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sandgym.policy.rendering.openai_format import ILLEGAL_NAME_CHARACTER, MAX_NAME_LENGTH, NOT_RUN, to_openai_message
from sandgym.records import Message, ToolCall
from sandgym.utils.text import replace_surrogates

EMPTY = "[empty]"


def write_history(
    messages: Sequence[Message], omitted_fields: Collection[str], *, folds_after_results: bool
) -> list[dict[str, Any]]:
    """Convert messages to OpenAI's JSON, with their `extra` fields, but for the `omitted_fields`.

    With `folds_after_results`, a user's message that follows a tool's result becomes part of that, as Mistral wants.
    """
    merged: list[Message] = []
    for message in _pair_calls_with_results(messages):
        previous_role = merged[-1].role if merged else None
        if message.role == "user" and (previous_role == "user" or (previous_role == "tool" and folds_after_results)):
            merged[-1] = replace(merged[-1], content=f"{merged[-1].content}\n\n{message.content}")
        else:
            merged.append(message)
    return [_write_message(message, omitted_fields) for message in merged]


def _pair_calls_with_results(messages: Sequence[Message]) -> Iterator[Message]:
    """Yield the messages with a result for each call that has none. A result of no call becomes a user's message."""
    open_calls: list[str] = []
    for message in messages:
        if message.role == "tool" and message.tool_call_id in open_calls:
            open_calls.remove(message.tool_call_id)
            yield message
            continue
        yield from (Message("tool", NOT_RUN, tool_call_id=call_id) for call_id in open_calls)
        open_calls = [call.id for call in message.tool_calls]
        yield Message("user", message.content) if message.role == "tool" else message
    yield from (Message("tool", NOT_RUN, tool_call_id=call_id) for call_id in open_calls)


def _write_message(message: Message, omitted_fields: Collection[str]) -> dict[str, Any]:
    written = to_openai_message(replace(message, tool_calls=tuple(map(_repair_call, message.tool_calls))))
    if message.content.strip():
        written["content"] = replace_surrogates(message.content)
    else:
        written["content"] = None if message.tool_calls else EMPTY
    owners: list[Message | ToolCall] = [message, *message.tool_calls]
    for owner, fields in zip(owners, [written, *written.get("tool_calls", ())], strict=True):
        fields.update({name: value for name, value in owner.extra.items() if name not in omitted_fields})
    return written


def _repair_call(call: ToolCall) -> ToolCall:
    """Give a call a legal name, and arguments that are a JSON object: vLLM and llama.cpp parse the history's."""
    name = ILLEGAL_NAME_CHARACTER.sub("_", call.name)[:MAX_NAME_LENGTH] or "unnamed"
    with suppress(ValueError, RecursionError):
        arguments = json.loads(call.arguments)
        # Python's parser also takes NaN and lone surrogates.
        json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
        if isinstance(arguments, dict):
            return replace(call, name=name)
    return replace(call, name=name, arguments=json.dumps({"malformed_arguments": replace_surrogates(call.arguments)}))
