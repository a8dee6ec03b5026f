"""A model's reply, and what a caller may ask of one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sandgym.records import Message, ToolCall


@dataclass(frozen=True)
class ReplyOptions:
    """Where a reply must end, besides where the model ends it."""

    stop: tuple[str, ...] = ()
    """The answer ends before the first of these strings. Reasoning may hold them."""
    max_calls: int | None = None
    """With 1, the reply ends after its first tool call. With 0, a call is not read, and stays text."""


NO_OPTIONS = ReplyOptions()


@dataclass(frozen=True)
class Reply:
    """The model's reply to one call of `Chat.complete`."""

    text: str
    """Everything that was sampled, with any reasoning. Act on `content`."""
    cut: bool
    """Whether a token budget ended the reply before the model did."""
    content: str
    """The answer: the text without `reasoning` and `tool_calls`."""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    problem: str = ""
    """Why a tool call is malformed, if one is. `tool_calls` is then empty."""
    prompt_tokens: int = 0
    tokens: int = 0
    """How many tokens were sampled."""
    stop_string: str | None = None
    """The one of `ReplyOptions.stop` that ended it."""
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """As in `Message`."""

    @cached_property
    def message(self) -> Message:
        """The reply as a message, to append to the history unchanged."""
        return Message("assistant", self.content, self.tool_calls, extra=self.extra)


def find_stop_string(text: str, stop: tuple[str, ...], start: int = 0) -> tuple[int, str] | None:
    """Return the position of the first string of `stop` to be complete in `text[start:]`, and that string."""
    hits = [(text.find(string, start), string) for string in stop if string and string in text[start:]]
    return min(hits, key=lambda hit: hit[0] + len(hit[1]), default=None)
