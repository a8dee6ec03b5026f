"""OpenAI's chat completions."""

import json
import secrets
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from sandgym.agents.gateway.codecs.base import (
    MAX_CALLS,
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
)
from sandgym.policy.rendering.openai_format import make_tool_spec, to_openai_message
from sandgym.policy.reply import Reply
from sandgym.records import Message, ToolCall


class _Function(BaseModel):
    name: str
    arguments: str | Json = "{}"  # some clients send an object, and not JSON text


class _Call(BaseModel):
    id: str = ""
    function: _Function

    def to_tool_call(self) -> ToolCall:
        arguments = self.function.arguments
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return ToolCall(self.function.name, arguments, self.id)


class _Message(HistoryItem):
    role: Literal["system", "developer", "user", "assistant", "tool"] = "assistant"
    content: str | list[Part] | None = None
    tool_calls: list[_Call] | None = Field(default=None, max_length=MAX_CALLS)
    tool_call_id: str | None = None

    def to_messages(self) -> list[Message]:
        text = join_parts(self.content, is_tool_result=self.role == "tool")
        calls = tuple(call.to_tool_call() for call in self.tool_calls or ())
        return [Message("system" if self.role == "developer" else self.role, text, calls, self.tool_call_id or "")]


class _Definition(BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Tool(BaseModel):
    type: Literal["function"] = "function"
    function: _Definition


class _Body(BaseModel):
    messages: list[Any] = Field(min_length=1)
    tools: list[_Tool] | None = None
    functions: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    stop: str | Annotated[list[str], Field(max_length=MAX_STOP_STRINGS)] | None = None
    response_format: Json | None = None
    n: int | None = None
    stream: bool | None = None


class ChatCompletionsCodec(Codec):
    """`POST /v1/chat/completions`. Reasoning goes in `reasoning_content`."""

    def __init__(self, body: bytes, history: HistoryReader) -> None:
        parsed = parse_body(_Body, body)
        if parsed.n not in (None, 1):
            raise refuse("more than one choice")
        if parsed.functions:
            raise refuse("functions in place of tools")
        check_response_format(parsed.response_format)
        stop = [parsed.stop] if isinstance(parsed.stop, str) else parsed.stop or []
        self.request = ChatRequest(
            messages=history.read(_Message, parsed.messages),
            tools=[make_tool_spec(**dict(tool.function)) for tool in parsed.tools or ()],
            options=make_options(
                stop, parsed.tool_choice, allows_parallel_calls=parsed.parallel_tool_calls is not False
            ),
            stream=bool(parsed.stream),
        )
        self._header = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": 0, "model": MODEL}

    def format_reply(self, reply: Reply) -> Json:
        choice = {"index": 0, "message": _format_message(reply), "finish_reason": _get_finish_reason(reply)}
        return self._header | {"object": "chat.completion", "choices": [choice], "usage": _format_usage(reply)}

    def open_stream(self) -> str:
        return format_events(self._make_chunk({"role": "assistant", "content": ""}))

    def keep_stream_alive(self) -> str:
        return format_events(self._make_chunk({}))

    def stream_reply(self, reply: Reply) -> str:
        delta = _format_message(reply)
        del delta["role"]  # a client would join it to the first chunk's
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        last_chunk = self._make_chunk({}, _get_finish_reason(reply)) | {"usage": _format_usage(reply)}
        return format_events(self._make_chunk(delta), last_chunk) + "data: [DONE]\n\n"

    def stream_error(self, error: GatewayError) -> str:
        return format_events(self.format_error(error))

    def _make_chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return self._header | {"object": "chat.completion.chunk", "choices": [choice]}


def _format_message(reply: Reply) -> Json:
    return to_openai_message(reply.message) | ({"reasoning_content": reply.reasoning} if reply.reasoning else {})


def _get_finish_reason(reply: Reply) -> str:
    if reply.cut:
        return "length"
    return "tool_calls" if reply.tool_calls else "stop"


def _format_usage(reply: Reply) -> Json:
    total = reply.prompt_tokens + reply.tokens
    return {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.tokens, "total_tokens": total}
