"""Telling an episode's conversations apart: the agent's own, its sub-agents', and those that follow a compaction.

Agents do not label them, so this goes by their order and their system prompts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from sandgym.records import Message, Segment

ConversationKind = Literal["first", "sub-agent", "compaction", "new conversation"]


@dataclass
class Conversation:
    """A chain of segments, from the prompt `start` to the latest reply, `end`."""

    start: int
    end: int
    kind: ConversationKind = "first"


def find_conversations(segments: Sequence[Segment], step_starts: Sequence[int]) -> list[Conversation]:
    """Return each segment's conversation.

    A prompt starts one unless it extends the end of another. That is a sub-agent if an earlier conversation goes on
    after it, and otherwise a compaction if it has an earlier one's system prompt.
    """
    by_segment: list[Conversation] = []
    conversations: list[Conversation] = []
    system_prompts: list[list[Message]] = []  # by segment
    for index, segment in enumerate(segments):
        if segment.parent is None:
            system_prompts.append([message for message in segment.messages[:1] if message.role == "system"])
        else:
            system_prompts.append(system_prompts[segment.parent])
        if segment.parent is None or by_segment[segment.parent].end != segment.parent:
            conversations.append(Conversation(index, index))
            by_segment.append(conversations[-1])
        else:
            by_segment.append(by_segment[segment.parent])
            by_segment[index].end = index

    for number, conversation in enumerate(conversations):
        earlier = conversations[:number]
        if conversation.start in (0, *step_starts):
            continue
        if any(other.end > conversation.start for other in earlier):
            conversation.kind = "sub-agent"
        elif any(system_prompts[other.start] == system_prompts[conversation.start] for other in earlier):
            conversation.kind = "compaction"
        else:
            conversation.kind = "new conversation"
    return by_segment
