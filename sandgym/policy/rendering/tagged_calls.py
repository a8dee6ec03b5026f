"""Tool calls in which each argument is plain text between tags, as Qwen3-Coder, Qwen3.5 and GLM write them.

The `renderers` library reads these too, but strips each value, which would change the indentation of an edit.
"""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sandgym.policy.rendering.tool_calls import CALL_OPEN, ParsedAnswer, make_tool_call
from sandgym.records import ToolSpec


@dataclass(frozen=True)
class TaggedParser:
    """Reads tagged calls by three patterns.

    After <tool_call> come a `head` with the tool's name, any `argument`s with a key and a value, and a `tail`.
    """

    name: str
    stop_tokens: Sequence[str]
    head: re.Pattern[str]
    argument: re.Pattern[str]
    tail: re.Pattern[str]

    def parse(self, text: str, ids: Sequence[int], tools: Sequence[ToolSpec]) -> ParsedAnswer:
        content = ""
        calls = []
        position = 0
        while (start := text.find(CALL_OPEN, position)) >= 0:
            content += text[position:start]
            head = self.head.match(text, start + len(CALL_OPEN))
            if not head:
                return ParsedAnswer(text.strip(), problem="it must begin with the tool's name")
            arguments = {}
            position = head.end()
            while argument := self.argument.match(text, position):
                key, value = argument.groups()
                arguments[key] = _parse_value(value, _find_schema(tools, head[1], key))
                position = argument.end()
            tail = self.tail.match(text, position)
            if not tail:
                return ParsedAnswer(text.strip(), problem="one of its tags is missing or not closed")
            calls.append(make_tool_call(head[1], arguments))
            position = tail.end()
        return ParsedAnswer((content + text[position:]).strip(), tuple(calls))


# A value ends only at a closing tag that the call's next tag follows, so it may itself contain one.
QWEN_XML = TaggedParser(
    name="qwen-xml",
    stop_tokens=(),
    head=re.compile(r"\s*<function=([^>\n]+)>"),
    argument=re.compile(
        r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.DOTALL
    ),
    tail=re.compile(r"\s*</function>\s*</tool_call>"),
)
GLM = TaggedParser(
    name="glm",
    stop_tokens=("<|observation|>",),
    head=re.compile(r"\s*([^<\s]+)"),
    argument=re.compile(
        r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>))", re.DOTALL
    ),
    tail=re.compile(r"\s*</tool_call>"),
)


def _find_schema(tools: Sequence[ToolSpec], name: str, key: str) -> Any:
    """Return the JSON schema of a tool's parameter, or None."""
    with suppress(LookupError, StopIteration, TypeError):
        function = next(tool["function"] for tool in tools if tool["function"]["name"] == name)
        return function["parameters"]["properties"][key]
    return None


def _parse_value(text: str, schema: Any) -> Any:
    """Read a value as its parameter's type. Templates write other types than strings as JSON, or as Python prints."""
    if not isinstance(schema, dict):
        return text
    types = str([option.get("type") for option in (schema, *schema.get("anyOf", ()), *schema.get("oneOf", ()))])
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(text.strip())))
    return text
