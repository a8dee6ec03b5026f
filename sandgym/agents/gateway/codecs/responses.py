"""OpenAI's Responses, without its stored state: each request has the whole history."""

import itertools
import json
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel

from sandgym.agents.gateway.codecs.base import (
    CONTEXT_OVERFLOW,
    MODEL,
    ChatRequest,
    Codec,
    GatewayError,
    HistoryItem,
    HistoryReader,
    Json,
    Part,
    check_response_format,
    format_events,
    join_parts,
    make_options,
    parse_body,
    refuse,
    warn_of_hosted_tool,
)
from sandgym.policy.rendering.openai_format import make_tool_spec
from sandgym.policy.reply import Reply
from sandgym.records import Message, ToolCall, ToolSpec

# A custom tool takes free text. The model sees it as a function with this one parameter.
FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
# For each type of output item, the field that is streamed, and the prefix of its events' types.
STREAMED_FIELDS = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
    "message": ("content", "response.output_text"),
    "reasoning": ("content", "response.reasoning_text"),
}


class _Item(HistoryItem):
    """An item of the history: a message, reasoning, a call, or a call's output."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[Part] | None = None
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str = "{}"
    input: str = ""
    output: str | list[Part] | None = None

    def to_messages(self) -> list[Message]:
        return [self._to_message()]

    def _to_message(self) -> Message:
        if self.type == "message":
            return Message("system" if self.role == "developer" else self.role, join_parts(self.content))
        if self.type == "reasoning":  # a reply's recorded tokens already hold it
            return Message("assistant", "")
        if self.type in ("function_call_output", "custom_tool_call_output"):
            return Message("tool", join_parts(self.output, is_tool_result=True), tool_call_id=self.call_id)
        if self.type not in ("function_call", "custom_tool_call"):
            raise refuse("input other than messages, reasoning, calls and their outputs")
        is_custom = self.type == "custom_tool_call"
        arguments = json.dumps({"input": self.input}, ensure_ascii=False) if is_custom else self.arguments
        return Message("assistant", "", (ToolCall(_join_name(self.namespace, self.name), arguments, self.call_id),))


class _Tool(BaseModel):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    format: Json | None = None
    tools: "list[_Tool] | None" = None  # of a namespace
    namespace: str | None = None

    def to_spec(self) -> ToolSpec:
        name = _join_name(self.namespace, self.name)
        if self.type == "function":
            return make_tool_spec(name, self.description, self.parameters)
        grammar = (self.format or {}).get("definition")
        hint = f"\n\nThe input has this grammar:\n{grammar}" if grammar else ""
        return make_tool_spec(name, (self.description or "") + hint, FREE_TEXT)


class _TextOptions(BaseModel):
    format: Json | None = None


class _Body(BaseModel):
    input: str | list[Any]
    instructions: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: _TextOptions | None = None
    previous_response_id: str | None = None
    conversation: str | Json | None = None
    background: bool | None = None
    stream: bool | None = None


class ResponsesCodec(Codec):
    """`POST /v1/responses`. Reasoning goes in a `reasoning` item."""

    def __init__(self, body: bytes, history: HistoryReader) -> None:
        parsed = parse_body(_Body, body)
        if parsed.previous_response_id or parsed.conversation or parsed.background:
            raise refuse("a response or a conversation that the server stores")
        if not parsed.input:
            raise GatewayError("input is empty")
        check_response_format((parsed.text or _TextOptions()).format)
        items = [{"content": parsed.input}] if isinstance(parsed.input, str) else parsed.input
        messages = [Message("system", parsed.instructions)] if parsed.instructions else []
        self._tools = {_join_name(tool.namespace, tool.name): tool for tool in _flatten_tools(parsed.tools or ())}
        self.request = ChatRequest(
            messages=[*messages, *_join_assistant_turns(history.read(_Item, items))],
            tools=[tool.to_spec() for tool in self._tools.values()],
            options=make_options((), parsed.tool_choice, allows_parallel_calls=parsed.parallel_tool_calls is not False),
            stream=bool(parsed.stream),
        )
        self._id = secrets.token_hex(12)
        self._sequence_numbers = itertools.count()

    def format_reply(self, reply: Reply) -> Json:
        usage = {
            "input_tokens": reply.prompt_tokens,
            "output_tokens": reply.tokens,
            "total_tokens": reply.prompt_tokens + reply.tokens,
        }
        response = self._make_response("completed") | {"output": self._list_items(reply), "usage": usage}
        if reply.cut:
            return response | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response

    def open_stream(self) -> str:
        return self._format_events({"type": "response.created", "response": self._make_response("in_progress")})

    def keep_stream_alive(self) -> str:
        return self._format_events({"type": "response.in_progress", "response": self._make_response("in_progress")})

    def stream_reply(self, reply: Reply) -> str:
        response = self.format_reply(reply)
        events = [event for index, item in enumerate(response["output"]) for event in _stream_item(index, item)]
        return self._format_events(*events, {"type": f"response.{response['status']}", "response": response})

    def stream_error(self, error: GatewayError) -> str:
        details = {"code": error.code or "invalid_prompt", "message": str(error)}
        response = self._make_response("failed") | {"error": details}
        return self._format_events({"type": "response.failed", "response": response})

    def wants_error_streamed(self, error: GatewayError) -> bool:
        return error.code == CONTEXT_OVERFLOW  # Codex knows a full context only by this event

    def _make_response(self, status: str) -> Json:
        header = {"id": f"resp_{self._id}", "object": "response", "created_at": 0, "model": MODEL, "status": status}
        return header | {"output": [], "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}

    def _list_items(self, reply: Reply) -> list[Json]:
        items: list[Json] = []
        if reply.reasoning:
            part = {"type": "reasoning_text", "text": reply.reasoning}
            items.append({"type": "reasoning", "summary": [], "content": [part]})
        if reply.content or not reply.tool_calls:
            text: Json = {"type": "output_text", "text": reply.content, "annotations": []}
            items.append({"type": "message", "role": "assistant", "content": [text]})
        items += map(self._format_call, reply.tool_calls)
        return [item | {"id": f"item_{self._id}_{index}", "status": "completed"} for index, item in enumerate(items)]

    def _format_call(self, call: ToolCall) -> Json:
        tool = self._tools.get(call.name) or _Tool(type="function", name=call.name)
        item = {"call_id": call.id, "name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if tool.type == "function":
            return item | {"type": "function_call", "arguments": call.arguments}
        text = call.arguments
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            text = str(json.loads(call.arguments)["input"])
        return item | {"type": "custom_tool_call", "input": text}

    def _format_events(self, *events: Json) -> str:
        return format_events(*(event | {"sequence_number": next(self._sequence_numbers)} for event in events))


def _join_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _flatten_tools(tools: Sequence[_Tool], namespace: str | None = None) -> Iterator[_Tool]:
    for tool in tools:
        if tool.type == "namespace":
            yield from _flatten_tools(tool.tools or (), tool.name)
        elif tool.type in ("function", "custom"):
            yield tool.model_copy(update={"namespace": namespace})
        else:
            warn_of_hosted_tool()


def _join_assistant_turns(items: Sequence[Message]) -> Iterator[Message]:
    """Join the items of each reply, which are several in a row: reasoning, text and calls."""
    for role, group in itertools.groupby(items, lambda message: message.role):
        messages = list(group)
        if role == "assistant" and len(messages) > 1:
            text = "\n".join(message.content for message in messages if message.content)
            calls = tuple(call for message in messages for call in message.tool_calls)
            messages = [Message(role, text, calls)]
        yield from messages


def _stream_item(index: int, item: Json) -> Iterator[Json]:
    """Yield the events of one output item."""
    field, prefix = STREAMED_FIELDS[item["type"]]
    place = {"output_index": index, "item_id": item["id"]}
    empty_item = item | {field: [] if field == "content" else "", "status": "in_progress"}
    yield {"type": "response.output_item.added", "output_index": index, "item": empty_item}
    if field == "content":
        [part] = item["content"]
        place["content_index"] = 0
        yield {"type": "response.content_part.added", "part": part | {"text": ""}, **place}
        yield {"type": f"{prefix}.delta", "delta": part["text"], "logprobs": [], **place}
        yield {"type": f"{prefix}.done", "text": part["text"], "logprobs": [], **place}
        yield {"type": "response.content_part.done", "part": part, **place}
    else:
        yield {"type": f"{prefix}.delta", "delta": item[field], **place}
        yield {"type": f"{prefix}.done", field: item[field], "name": item["name"], **place}
    yield {"type": "response.output_item.done", "output_index": index, "item": item}
