"""Tool formats: the three ways in which a model can be shown its tools, its calls and their results."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from sandgym.policy.history import LastTurn
from sandgym.policy.rendering.template import SENTINEL, Encoded, Template
from sandgym.policy.rendering.tool_calls import CALL_CLOSE, CALL_OPEN, HermesParser, RendererParser, ToolCallParser
from sandgym.records import Message, ToolSpec

HOW_TO_CALL = f"""\
You can call these tools:
%s

To call one, write:
{CALL_OPEN}
{{"name": "TOOL", "arguments": {{"NAME": "VALUE"}}}}
{CALL_CLOSE}"""


class ToolFormat(Protocol):
    """Encodes conversations that have tools."""

    @property
    def parser(self) -> ToolCallParser:
        """What reads the calls that a model writes in this format."""

    def encode_conversation(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Encoded:
        """Encode a whole conversation, as `Template.encode_conversation` does."""

    def bridge(self, turn: LastTurn, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Encoded | None:
        """Encode the `messages` that follow `turn`, as `Template.bridge` does."""

    def render_reply(self, reply: Message, reasoning: str, tools: Sequence[ToolSpec]) -> tuple[str, str]:
        """Render a prompt, and the conversation that `reply` makes of it, as `Template.render_reply` does."""


@dataclass(frozen=True)
class TemplateFormat:
    """The model's own format, as its chat template writes it."""

    template: Template
    parser: ToolCallParser

    def encode_conversation(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Encoded:
        return self.template.encode_conversation(messages, tools)

    def bridge(self, turn: LastTurn, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Encoded | None:
        return self.template.bridge(turn.reply, messages, tools, turn.calls)

    def render_reply(self, reply: Message, reasoning: str, tools: Sequence[ToolSpec]) -> tuple[str, str]:
        return self.template.render_reply(reply, reasoning, tools)


@dataclass(frozen=True)
class InlineFormat:
    """The Hermes format for any chat model: tools in the system prompt, and calls and results as ordinary messages."""

    template: Template
    parser = HermesParser()

    def encode_conversation(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Encoded:
        messages = _inline_tool_messages(messages)
        if tools:
            system_parts = []
            if messages[0].role == "system":
                system_parts.append(messages.pop(0).content)
            listing = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
            system_parts.append(HOW_TO_CALL % listing)
            messages.insert(0, Message("system", "\n\n".join(system_parts)))
        return self.template.encode_conversation(messages)

    def bridge(self, turn: LastTurn, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Encoded | None:
        return self.template.bridge(turn.reply, _inline_tool_messages(messages))

    def render_reply(self, reply: Message, reasoning: str, tools: Sequence[ToolSpec]) -> tuple[str, str]:
        [inlined] = _inline_tool_messages([reply])
        return self.template.render_reply(Message("assistant", inlined.content.lstrip("\n")), reasoning)


def _inline_tool_messages(messages: Sequence[Message]) -> list[Message]:
    """Rewrite tool calls as text in the assistant's message, and tool results as user messages."""
    inlined: list[Message] = []
    previous_role = None
    for message in messages:
        text = f"<tool_response>\n{message.content}\n</tool_response>" if message.role == "tool" else message.content
        for call in message.tool_calls:
            text += f'\n{CALL_OPEN}\n{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}\n{CALL_CLOSE}'
        role = "user" if message.role == "tool" else message.role
        if previous_role == "tool" and role == "user":
            text = f"{inlined.pop().content}\n{text}"  # merged, since many templates need the roles to alternate
        inlined.append(Message(role, text))
        previous_role = message.role
    return inlined


@dataclass(frozen=True)
class RendererFormat:
    """A format as the `renderers` library writes it, whatever the chat template says."""

    template: Template
    parser: RendererParser

    def encode_conversation(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Encoded:
        escaped = self.template.escape_messages(messages)
        ids = self.parser.renderer.render_ids(escaped, tools=list(tools), add_generation_prompt=True)
        return self._unescape_ids(ids)

    def bridge(self, turn: LastTurn, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Encoded | None:
        escaped = self.template.escape_messages(messages)
        prefix = [*turn.prompt, *turn.reply]
        renderer = self.parser.renderer
        next_prompt = renderer.bridge_to_next_turn(list(turn.prompt), list(turn.reply), escaped, tools=list(tools))
        if next_prompt is None or next_prompt.token_ids[: len(prefix)] != prefix:
            return None
        return self._unescape_ids(next_prompt.token_ids[len(prefix) :])

    def render_reply(self, reply: Message, reasoning: str, tools: Sequence[ToolSpec]) -> tuple[str, str]:
        messages = self.template.make_exchange(reply, reasoning)
        render = partial(self.parser.renderer.render_ids, tools=list(tools))
        prompt = render(messages[:1], add_generation_prompt=True)
        return self.template.decode(prompt), self.template.decode(render(messages, add_generation_prompt=False))

    def _unescape_ids(self, ids: Sequence[int]) -> Encoded:
        """Encode the renderer's output again if it holds escapes.

        The renderer is given escaped messages, since it would treat control tokens in a command's output as real.
        """
        text = self.template.decode(ids)
        return self.template.encode_escaped(text) if SENTINEL in text else Encoded(tuple(ids), text)
