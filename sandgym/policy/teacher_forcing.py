"""Teacher forcing: having a policy give known replies, so that they are recorded as its own tokens."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from sandgym.envs.clock import Clock
from sandgym.envs.limits import Limits
from sandgym.errors import ChatTemplateError, PolicyLimit
from sandgym.policy.chat import Policy, as_chat_template_error
from sandgym.policy.engine import Completion, Request
from sandgym.policy.rendering.reasoning import split_reasoning
from sandgym.records import Message, ToolSpec, Trajectory

if TYPE_CHECKING:
    from sandgym.policy.rendering.template import Template


@dataclass(frozen=True)
class KnownReply:
    """A reply in no model's format. If it was sampled as `ids`, those are used again after the same prompt."""

    message: Message
    reasoning: str = ""
    cut: bool = False
    ids: tuple[int, ...] = ()
    prompt_hash: int | None = None

    @property
    def ended_in_reasoning(self) -> bool:
        return bool(self.reasoning) and not (self.message.content or self.message.tool_calls)


def read_replies(trajectory: Trajectory, *, with_reasoning: bool = True) -> list[KnownReply]:
    """List the replies of a stored trajectory, from any model or engine."""
    replies = []
    for index in trajectory.replies:
        segment = trajectory.segments[index]
        assert segment.parent is not None
        reasoning, answer = split_reasoning(segment.text, trajectory.segments[segment.parent].text)
        reply = KnownReply(segment.messages[0] if segment.messages else Message("assistant", answer), reasoning)
        reply = replace(reply, cut=segment.cut or reply.ended_in_reasoning)  # older records do not say
        if reasoning and not with_reasoning:
            reply = replace(reply, reasoning="")
        elif segment.ids:
            reply = replace(reply, ids=segment.ids, prompt_hash=hash(tuple(trajectory.ids(segment.parent))))
        replies.append(reply)
    return replies


def force_replies(policy: Policy, replies: Sequence[KnownReply | str], version: int) -> Policy:
    """Make a copy of `policy` that gives `replies` in turn. A string is a reply's text, in the policy's own format."""
    return replace(policy, engine=_TeacherForcingEngine(replies, policy.template, version))


async def render_trajectory(
    policy: Policy, limits: Limits, stored: Trajectory, version: int, *, with_reasoning: bool
) -> Trajectory:
    """Record a stored trajectory's conversations again as `policy`'s, segment for segment, and run nothing.

    Raises PolicyLimit if they do not fit the `limits`, and EngineError if the policy cannot take them.
    """
    known_replies = read_replies(stored, with_reasoning=with_reasoning)
    chat = force_replies(policy, known_replies, version).chat(limits, Clock(), seed=0)
    conversations: dict[int | None, _Conversation] = {}  # by the stored reply that each ends with
    for index, known in zip(stored.replies, known_replies, strict=True):
        prompt = stored.segments[stored.segments[index].parent or 0]
        earlier = conversations.get(prompt.parent) or _Conversation((), prompt.tools, {})
        messages = earlier.extend(prompt.messages)
        reply = await chat.complete(messages, earlier.tools)
        if not known.cut and _list_calls(reply.message) != _list_calls(known.message) and known.message.tool_calls:
            problem = reply.problem or f"they are read back as {_list_calls(reply.message)!r:.200}"
            raise ChatTemplateError(f"a reply's tool calls cannot be written in the model's format: {problem}")
        call_ids = {old.id: new.id for old, new in zip(known.message.tool_calls, reply.tool_calls, strict=False)}
        conversations[index] = _Conversation((*messages, reply.message), earlier.tools, call_ids)
    return chat.trajectory


@dataclass(frozen=True)
class _Conversation:
    """The policy's history up to a reply. `call_ids` maps the stored ids of that reply's calls to the policy's."""

    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...]
    call_ids: dict[str, str]

    def extend(self, stored: Sequence[Message]) -> tuple[Message, ...]:
        renamed = (replace(m, tool_call_id=self.call_ids.get(m.tool_call_id, m.tool_call_id)) for m in stored)
        return (*self.messages, *renamed)


def _list_calls(message: Message) -> list[tuple[str, Any]]:
    calls = []
    for call in message.tool_calls:
        try:
            calls.append((call.name, json.loads(call.arguments)))
        except ValueError:
            calls.append((call.name, call.arguments))
    return calls


@dataclass(frozen=True)
class _TeacherForcingEngine:
    """Gives fixed replies in turn, with a log-prob of 0 for each token."""

    replies: Sequence[KnownReply | str]
    template: "Template"
    version: int

    async def generate(self, request: Request) -> Completion:
        if request.turn >= len(self.replies):
            raise PolicyLimit("the demonstration ended")
        reply = self.replies[request.turn]
        ids = self._encode(reply, request)
        is_cut = isinstance(reply, KnownReply) and reply.cut
        if is_cut:
            ids = ids[: request.max_tokens]
        if len(ids) > request.max_tokens:  # trained cut short, it would teach the policy to break off
            raise PolicyLimit(
                f"a reply of the demonstration has {len(ids)} tokens, and the limits on tokens_per_turn, tokens and "
                f"context leave {request.max_tokens}"
            )
        versions = (self.version,) * len(ids)
        return Completion(ids=ids, logprobs=(0.0,) * len(ids), versions=versions, finish="length" if is_cut else "stop")

    @as_chat_template_error()
    def _encode(self, reply: KnownReply | str, request: Request) -> tuple[int, ...]:
        from sandgym.policy.rendering.reply_writer import encode_reply  # late, as it loads the tokenizers library

        template = self.template
        if isinstance(reply, str):
            has_markup = split_reasoning(reply)[1] != reply
            prefix = "" if has_markup else template.answer_prefix
            return (*template.encode(prefix + reply), template.end_of_turn_id)
        if reply.prompt_hash == hash(request.prompt):  # so the tokenizer and the chat template are the same too
            return reply.ids
        return encode_reply(template, reply.message, reply.reasoning, is_finished=not reply.cut)
