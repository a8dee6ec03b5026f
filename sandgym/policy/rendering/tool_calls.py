"""Reading the tool calls in an answer, in the formats that models write them in."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sandgym.policy.rendering import harmony
from sandgym.records import ToolCall, ToolSpec
from sandgym.utils.text import replace_surrogates

CALL_OPEN = "<tool_call>"
CALL_CLOSE = "</tool_call>"


@dataclass(frozen=True)
class ParsedAnswer:
    """An answer, split into its content and its tool calls.

    If any call is malformed, `problem` says how, `calls` is empty, and the text of every call stays in `content`.
    """

    content: str
    calls: tuple[ToolCall, ...] = ()
    problem: str = ""


class ToolCallParser(Protocol):
    """Reads one model family's calls."""

    @property
    def name(self) -> str:
        """What logs and checkpoints call the format."""

    @property
    def stop_tokens(self) -> Sequence[str]:
        """Tokens with which a model ends a reply that calls tools."""

    def parse(self, text: str, ids: Sequence[int], tools: Sequence[ToolSpec]) -> ParsedAnswer:
        """Parse an answer, given as both text and tokens. It has no reasoning and no stop token."""


class HermesParser:
    """The format that most open models write: JSON between <tool_call> tags."""

    name = "hermes"
    stop_tokens = ()

    def parse(self, text: str, ids: Sequence[int] = (), tools: Sequence[ToolSpec] = ()) -> ParsedAnswer:
        content = ""
        calls = []
        remaining = text
        try:
            while CALL_OPEN in remaining:
                before_call, _, remaining = remaining.partition(CALL_OPEN)
                remaining = remaining.lstrip()
                # The JSON decoder finds the end of the call, since an argument may itself contain the closing tag.
                call, json_end = json.JSONDecoder(strict=False).raw_decode(remaining)
                if not isinstance(call, dict):
                    raise ValueError("it must be an object")
                closing_tag = re.match(rf"\s*{CALL_CLOSE}", remaining[json_end:])
                if not closing_tag:
                    raise ValueError(f"{CALL_CLOSE} must follow it")
                calls.append(make_tool_call(call.get("name"), call.get("arguments", {})))
                content += before_call
                remaining = remaining[json_end + closing_tag.end() :]
        except (ValueError, RecursionError) as error:
            return ParsedAnswer(text.strip(), problem=str(error))
        return ParsedAnswer((content + remaining).strip(), tuple(calls))


class HarmonyParser:
    """gpt-oss's format."""

    name = "harmony"
    stop_tokens = (harmony.CALL,)

    def parse(self, text: str, ids: Sequence[int], tools: Sequence[ToolSpec]) -> ParsedAnswer:
        content, calls = harmony.split_calls(text)
        try:
            return ParsedAnswer(content.strip(), tuple(make_tool_call(name, arguments) for name, arguments in calls))
        except (ValueError, RecursionError) as error:
            return ParsedAnswer(text.strip(), problem=str(error))


@dataclass(frozen=True)
class RendererParser:
    """A format as the `renderers` library reads it."""

    name: str
    stop_tokens: Sequence[str]
    renderer: Any

    def parse(self, text: str, ids: Sequence[int], tools: Sequence[ToolSpec]) -> ParsedAnswer:
        try:
            response = self.renderer.parse_response(list(ids), tools=list(tools))
            for call in response.tool_calls:
                if call.status not in ("ok", "unknown_tool"):
                    raise ValueError(call.status.replace("_", " "))
            calls = tuple(make_tool_call(call.name, call.arguments) for call in response.tool_calls)
        except Exception as error:  # whatever a model writes, it must not abort its episode
            return ParsedAnswer(text.strip(), problem=str(error))
        # Some take text for reasoning until they see its end, and the answer has none.
        return ParsedAnswer(((response.reasoning_content or "") + response.content).strip(), calls)


def make_tool_call(name: Any, arguments: Any) -> ToolCall:
    """Validate a call that the model wrote. Raises ValueError, whose message is shown to the model."""
    if not (isinstance(name, str) and name):
        raise ValueError('it needs a "name"')
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError('its "arguments" must be an object')
    return ToolCall(replace_surrogates(name), replace_surrogates(json.dumps(arguments, ensure_ascii=False)))
