"""Anthropic's Messages."""

import json
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel, Field

from sandgym.agents.gateway.codecs.base import (
    CONTEXT_OVERFLOW,
    MAX_STOP_STRINGS,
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
from sandgym.records import Message, ToolCall

BILLING_HEADER = "x-anthropic-billing-header:"  # a line of Claude Code's system prompt that changes with each request
REASONING_BLOCKS = "thinking", "redacted_thinking"  # which a reply's recorded tokens already hold
SIGNATURE = "unsigned"
ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}


class _Block(Part):
    """A content block: text, a `tool_use` or a `tool_result`."""

    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    content: str | list[Part] | None = None
    is_error: bool | None = None


class _Message(HistoryItem):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Block]

    def to_messages(self) -> Iterator[Message]:
        """Yield a message for each tool's result, and then one for the rest."""
        blocks = [_Block(text=self.content)] if isinstance(self.content, str) else self.content
        results = [block for block in blocks if block.type == "tool_result"]
        for result in results:
            text = join_parts(result.content, is_tool_result=True)
            yield Message("tool", f"[error] {text}" if result.is_error else text, tool_call_id=result.tool_use_id)
        uses = [block for block in blocks if block.type == "tool_use"]
        calls = tuple(ToolCall(use.name, json.dumps(use.input, ensure_ascii=False), use.id) for use in uses)
        parts = [block for block in blocks if block.type not in ("tool_result", "tool_use", *REASONING_BLOCKS)]
        if parts or not results:
            yield Message(self.role, join_parts(parts, is_tool_result=bool(results)), calls)


class _Tool(BaseModel):
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None


class _ToolChoice(BaseModel):
    type: str = "auto"
    disable_parallel_tool_use: bool | None = None


class _OutputConfig(BaseModel):
    format: Json | None = None


class _Body(BaseModel):
    messages: list[Any] = Field(min_length=1)
    system: str | list[Part] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    stop_sequences: list[str] | None = Field(default=None, max_length=MAX_STOP_STRINGS)
    output_config: _OutputConfig | None = None
    output_format: Json | None = None
    stream: bool | None = None


class MessagesCodec(Codec):
    """`POST /v1/messages`. Reasoning goes in a `thinking` block."""

    def __init__(self, body: bytes, history: HistoryReader) -> None:
        parsed = parse_body(_Body, body)
        check_response_format(parsed.output_format or (parsed.output_config or _OutputConfig()).format)
        tools = [tool for tool in parsed.tools or () if tool.input_schema is not None]
        if len(tools) < len(parsed.tools or ()):
            warn_of_hosted_tool()
        system = join_parts(parsed.system)
        if system.startswith(BILLING_HEADER):
            system = system.partition("\n")[2]
        messages = [Message("system", system)] if system else []
        messages += history.read(_Message, parsed.messages)
        if messages[-1].role == "assistant":
            raise refuse("a prefilled reply")
        choice = parsed.tool_choice or _ToolChoice()
        stop = parsed.stop_sequences or ()
        self.request = ChatRequest(
            messages=messages,
            tools=[make_tool_spec(tool.name, tool.description, tool.input_schema) for tool in tools],
            options=make_options(stop, choice.type, allows_parallel_calls=not choice.disable_parallel_tool_use),
            stream=bool(parsed.stream),
        )
        self._header = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": MODEL}

    def format_reply(self, reply: Reply) -> Json:
        return self._header | {"content": _list_blocks(reply), **_format_ending(reply), "usage": _format_usage(reply)}

    def open_stream(self) -> str:
        usage = {"input_tokens": 0, "output_tokens": 0}
        message: Json = self._header | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return format_events({"type": "message_start", "message": message})

    def keep_stream_alive(self) -> str:
        return format_events({"type": "ping"})

    def stream_reply(self, reply: Reply) -> str:
        events: list[Json] = []
        for index, block in enumerate(_list_blocks(reply)):
            empty_block, deltas = _split_block(block)
            events.append({"type": "content_block_start", "index": index, "content_block": empty_block})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        events.append({"type": "message_delta", "delta": _format_ending(reply), "usage": _format_usage(reply)})
        return format_events(*events, {"type": "message_stop"})

    def stream_error(self, error: GatewayError) -> str:
        return format_events(self.format_error(error))

    @staticmethod
    def format_error(error: GatewayError) -> Json:
        message = f"prompt is too long: {error}" if error.code == CONTEXT_OVERFLOW else str(error)
        kind = ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}


def _list_blocks(reply: Reply) -> list[Json]:
    blocks: list[Json] = []
    if reply.reasoning:
        blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": SIGNATURE})
    if reply.content:
        blocks.append({"type": "text", "text": reply.content})
    for call in reply.tool_calls:
        blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": _parse_input(call)})
    return blocks


def _parse_input(call: ToolCall) -> Json:
    """Return a call's arguments as an object, which an endpoint's may not be."""
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(call.arguments, parse_constant=str), dict):
            return arguments
    return {"malformed_arguments": call.arguments}


def _split_block(block: Json) -> tuple[Json, list[Json]]:
    """Return a block as it starts in a stream, and the deltas that complete it."""
    if block["type"] == "text":
        return block | {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    if block["type"] == "tool_use":
        return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    thinking = {"type": "thinking_delta", "thinking": block["thinking"]}
    return block | {"thinking": "", "signature": ""}, [thinking, {"type": "signature_delta", "signature": SIGNATURE}]


def _format_ending(reply: Reply) -> Json:
    if reply.cut:
        reason = "max_tokens"
    elif reply.stop_string:
        reason = "stop_sequence"
    else:
        reason = "tool_use" if reply.tool_calls else "end_turn"
    return {"stop_reason": reason, "stop_sequence": reply.stop_string}


def _format_usage(reply: Reply) -> Json:
    return {"input_tokens": reply.prompt_tokens, "output_tokens": reply.tokens}
