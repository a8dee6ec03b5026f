"""What the codecs share: the request that they all read into, and the interface that the server calls."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from sandgym.policy.reply import Reply, ReplyOptions
from sandgym.records import Message, ToolSpec
from sandgym.utils.logs import warn_once
from sandgym.utils.settings import describe_validation_error
from sandgym.utils.text import replace_surrogates

MODEL = "policy"
CONTEXT_OVERFLOW = "context_length_exceeded"
MAX_CALLS = 256
MAX_STOP_STRINGS = 64
SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")

Json = dict[str, Any]
Body = TypeVar("Body", bound=BaseModel)


class GatewayError(Exception):
    """A request that gets an error in place of a reply. `code` is OpenAI's name for it."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


@dataclass(frozen=True)
class ChatRequest:
    """A request in any protocol. Its temperature and its token limit are not read: the run's own win."""

    messages: Sequence[Message]
    tools: Sequence[ToolSpec]
    options: ReplyOptions
    stream: bool


class HistoryItem(BaseModel, ABC):
    """An entry of a request's history, in a protocol's own form."""

    @abstractmethod
    def to_messages(self) -> Iterable[Message]:
        """Convert the entry to the messages that it stands for."""


class HistoryReader:
    """Reads a session's histories. An entry that the last request had in the same place is not read again."""

    def __init__(self) -> None:
        self._model: type[HistoryItem] | None = None
        self._entries: list[tuple[Any, tuple[Message, ...]]] = []  # each as JSON and as messages

    def read(self, model: type[HistoryItem], history: Sequence[Any]) -> list[Message]:
        """Validate each entry of `history` as a `model`, and return their messages."""
        known = self._entries if model is self._model else []
        entries = []
        for index, entry in enumerate(history):
            if index < len(known) and known[index][0] == entry:
                entries.append(known[index])
                continue
            try:
                entries.append((entry, tuple(model.model_validate(entry).to_messages())))
            except ValidationError as error:
                raise GatewayError(f"entry {index} of the history: {describe_validation_error(error):.1000}") from None
        self._model = model
        self._entries = entries
        return [message for _, messages in entries for message in messages]


class Codec(ABC):
    """One request and its response. The constructor reads the body, or raises GatewayError."""

    request: ChatRequest

    @abstractmethod
    def __init__(self, body: bytes, history: HistoryReader) -> None: ...

    @abstractmethod
    def format_reply(self, reply: Reply) -> Json:
        """Return the body of a response that is not streamed."""

    @abstractmethod
    def open_stream(self) -> str:
        """Return the events that begin a stream."""

    @abstractmethod
    def keep_stream_alive(self) -> str:
        """Return an event that adds nothing. Some clients do not count a comment as a sign of life."""

    @abstractmethod
    def stream_reply(self, reply: Reply) -> str:
        """Return the events that carry a whole reply, and end the stream."""

    @abstractmethod
    def stream_error(self, error: GatewayError) -> str:
        """Return the events that end a stream with an error."""

    def wants_error_streamed(self, error: GatewayError) -> bool:
        """Return whether an error goes in a stream even though none has begun."""
        return False

    @staticmethod
    def format_error(error: GatewayError) -> Json:
        """Return the body of an error response."""
        return {"error": {"message": str(error), "type": "invalid_request_error", "param": None, "code": error.code}}


class Part(BaseModel):
    """A part of a message's content."""

    type: str = "text"
    text: str | None = None
    refusal: str | None = None


def parse_body(model: type[Body], body: bytes) -> Body:
    """Validate a request's JSON."""
    try:
        if SURROGATE_ESCAPE.search(body):  # JavaScript leaves half of an emoji where it cuts a command's output
            body = replace_surrogates(json.dumps(json.loads(body), ensure_ascii=False)).encode()
        return model.model_validate_json(body)
    except ValidationError as error:
        raise GatewayError(describe_validation_error(error)[:1000]) from None
    except (ValueError, RecursionError):
        raise GatewayError("the request is not JSON") from None


def join_parts(content: str | Sequence[Part] | None, *, is_tool_result: bool = False) -> str:
    """Join content's parts into text, and refuse a part that is not text.

    In a tool's result such a part is left out instead: reading a picture is the model's doing, and must not end the
    episode.
    """
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content:
        text = part.refusal if part.text is None else part.text
        if text is None and not is_tool_result:
            raise refuse("content other than text")
        texts.append(f"[{part.type:.40} left out]" if text is None else text)
    return "\n".join(texts)


def make_options(stop: Iterable[str], tool_choice: object, *, allows_parallel_calls: bool) -> ReplyOptions:
    """Turn a request's constraints into options, or refuse those that would need constrained decoding."""
    if tool_choice not in (None, "auto", "none"):
        raise refuse("a tool_choice other than auto and none")
    max_calls = None if allows_parallel_calls else 1
    return ReplyOptions(tuple(stop), 0 if tool_choice == "none" else max_calls)


def check_response_format(response_format: Json | None) -> None:
    """Refuse a format other than plain text, which would need constrained decoding."""
    if response_format and response_format.get("type") != "text":
        raise refuse("a response format other than text")


def refuse(feature: str) -> GatewayError:
    """Make the error for a request that needs `feature`. The user is told too, as the program may hide it."""
    warn_once(f"the agent's program asks for {feature}, which the gateway refuses")
    return GatewayError(f"{feature} is not supported", code="unsupported_parameter")


def warn_of_hosted_tool() -> None:
    warn_once("the agent's program offers a tool that a vendor's server would run; the model is not shown it")


def format_events(*events: Json) -> str:
    """Write server-sent events, each named after its `type` if it has one."""
    names = [f"event: {event['type']}\n" if "type" in event else "" for event in events]
    return "".join(f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(names, events, strict=True))
