"""Recognising earlier replies in the messages that an agent sends, so that their exact tokens can be reused."""

import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from sandgym.records import Message, ToolCall, ToolSpec


@dataclass(frozen=True)
class Prefix:
    """The first `message_count` messages of a conversation, whose tokens are recorded and end with `segment`."""

    segment: int | None
    message_count: int


NO_PREFIX = Prefix(None, 0)


@dataclass(frozen=True)
class LastTurn:
    """The turn that a conversation goes on from: its prompt, its sampled reply, and the calls in that."""

    prompt: Sequence[int]
    reply: Sequence[int]
    calls: Sequence[ToolCall]


@dataclass
class _Node:
    """A message in the prefix tree. If it is a sampled reply, `segment` is the index of its tokens."""

    segment: int | None = None
    children: dict[Hashable, "_Node"] = field(default_factory=dict)


@dataclass(frozen=True)
class _Cursor:
    """A conversation, and the node at which it ends."""

    tools: Sequence[ToolSpec]
    messages: tuple[Message, ...]
    node: _Node


class MessageHistory:
    """A prefix tree of one episode's conversations, with a root for each list of tools."""

    def __init__(self) -> None:
        self._roots: dict[str, _Node] = {}
        self._latest: _Cursor | None = None
        self._replies: dict[int, Message] = {}  # by id, and kept so that no other object gets that id

    @property
    def latest_messages(self) -> tuple[Message, ...]:
        """The conversation that was added last, with its reply. Empty before the first reply."""
        return self._latest.messages if self._latest else ()

    def add(
        self, messages: tuple[Message, ...], tools: Sequence[ToolSpec], reply: Message, segment: int, alias: Message
    ) -> None:
        """Record that `reply` was sampled after `messages`, and that `segment` holds its tokens.

        `alias` is another form in which an agent may send it back, such as with its reasoning.
        """
        start = self._find_start(messages, tools)
        node = start.node
        for message in messages[len(start.messages) :]:
            node = node.children.get(id(message)) or node.children.setdefault(_message_key(message), _Node())
        earlier = node.children.get(_message_key(reply))
        reply_node = _Node(segment, earlier.children if earlier else {})
        # Two replies can have the same answer and different reasoning. Then only the object itself tells them apart.
        for key in (_message_key(reply), _message_key(alias), id(reply)):
            node.children[key] = reply_node
        self._replies[id(reply)] = reply
        self._latest = _Cursor(tools, (*messages, reply), reply_node)

    def find_prefix(self, messages: tuple[Message, ...], tools: Sequence[ToolSpec]) -> Prefix:
        """Return the longest prefix of `messages` that ends in a sampled reply, or NO_PREFIX."""
        start = self._find_start(messages, tools)
        node = start.node
        prefix = Prefix(node.segment, len(start.messages))
        for index in range(len(start.messages), len(messages)):
            child = node.children.get(id(messages[index])) or node.children.get(_message_key(messages[index]))
            if child is None:
                break
            node = child
            if node.segment is not None:
                prefix = Prefix(node.segment, index + 1)
        return prefix

    def _find_start(self, messages: tuple[Message, ...], tools: Sequence[ToolSpec]) -> _Cursor:
        """Return where to start walking the tree: the latest reply if `messages` extend it, or else the root.

        The shortcut keeps a turn from costing more as the history grows.
        """
        latest = self._latest
        if latest and latest.tools == tools and messages[: len(latest.messages)] == latest.messages:
            last = messages[len(latest.messages) - 1]
            if last is latest.messages[-1] or id(last) not in self._replies:
                return latest
        root = self._roots.setdefault(json.dumps(list(tools), sort_keys=True), _Node())
        return _Cursor(tools, (), root)


def _message_key(message: Message) -> Hashable:
    """Normalise a message for comparison, since clients send a reply back with its whitespace changed."""
    calls = []
    for call in message.tool_calls:
        try:
            calls.append((call.name, json.dumps(json.loads(call.arguments), sort_keys=True)))
        except (ValueError, RecursionError):
            calls.append((call.name, call.arguments))
    content = message.content.strip() if message.role == "assistant" else message.content
    return message.role, content, *calls


class EarlierAttempts:
    """The conversation of an episode's earlier attempts, which the next attempt continues.

    The agent starts each attempt afresh, with opening messages such as [system, task]. The model instead sees the
    earlier conversation, followed by one user message with the last attempt's result and the task again.
    """

    def __init__(self, messages: tuple[Message, ...], result: str) -> None:
        unanswered_calls = (Message("tool", "[the attempt ended]", (), call.id) for call in messages[-1].tool_calls)
        self._messages = (*messages, *unanswered_calls)
        self._result = result
        self._opening: tuple[Message, ...] = ()

    def replace_opening(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        """Put the earlier conversation in place of the opening messages, which are those of the first call."""
        self._opening = self._opening or messages
        return self.preview(messages)

    def preview(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        """Return what `replace_opening` would, without taking `messages` for the first call's."""
        opening = self._opening or messages
        if messages[: len(opening)] != opening:
            return messages
        result_and_task = Message("user", f"{self._result}\n\n{opening[-1].content}")
        return (*self._messages, result_and_task, *messages[len(opening) :])
