"""Undoes what a program does to a history on its way back, so that its earlier replies are recognised."""

from collections.abc import Sequence
from dataclasses import replace

from sandgym.policy.reply import Reply
from sandgym.records import Message


class SentReplies:
    """Remembers replies by their calls' ids. Programs re-serialise arguments, fill in defaults and drop text."""

    def __init__(self) -> None:
        self._messages: dict[tuple[str, ...], Message] = {}  # by the ids that the program was given
        self._original_ids: dict[str, str] = {}

    def label(self, reply: Reply, turn_number: int) -> Reply:
        """Return `reply` with ids that no other call of the episode has. An endpoint's may repeat."""
        if not reply.tool_calls:
            return reply
        calls = tuple(replace(call, id=f"call_{turn_number}_{index}") for index, call in enumerate(reply.tool_calls))
        self._messages[tuple(call.id for call in calls)] = reply.message
        self._original_ids |= {call.id: original.id for call, original in zip(calls, reply.tool_calls, strict=True)}
        return replace(reply, tool_calls=calls)

    def restore(self, message: Message) -> Message:
        """Return a reply as it was sampled, and a tool's result with its call's original id."""
        if message.role == "assistant":
            return self._messages.get(tuple(call.id for call in message.tool_calls), message)
        call_id = self._original_ids.get(message.tool_call_id, message.tool_call_id)
        return message if call_id == message.tool_call_id else replace(message, tool_call_id=call_id)


def fold_messages(messages: Sequence[Message]) -> list[Message]:
    """Join messages so that any chat template takes them: one system message, and no two user messages in a row.

    A later system message joins the message before it. Moved to the top, it would change every earlier turn's prompt.
    """
    groups: list[list[Message]] = []
    for message in messages:
        previous_role = groups[-1][0].role if groups else None
        if message.role == "system" and previous_role == "assistant":
            groups.append([replace(message, role="user")])
        elif (message.role == "system" and groups) or message.role == previous_role == "user":
            groups[-1].append(message)
        else:
            groups.append([message])
    return [
        replace(first, content="\n\n".join(message.content for message in (first, *rest))) if rest else first
        for first, *rest in groups
    ]
