"""One episode's conversation with the policy, recorded as the exact tokens that it saw and sampled.

An agent sends its whole message history on every call. Encoding that text again could change the tokens of earlier
replies, so `Chat` finds the last reply that it sampled in the history, keeps all tokens up to there, and encodes only
the messages after it. With a toy template:

    complete([user "hi"])
        segment 0               <user> hi <assistant>             encoded
        segment 1, parent 0     hel lo <end>                      sampled
    complete([user "hi", assistant "hello", user "bye"])
        segment 2, parent 1     <user> bye <assistant>            encoded
        segment 3, parent 2     bye <end>                         sampled

The second prompt is segments 0, 1 and 2. It keeps `hel lo`, although the tokenizer would encode "hello" as one token,
and all four segments train as one row. Had the agent rewritten "hello", no reply would match: the whole history would
be encoded as a segment with no parent, which starts a new row.
"""

import copy
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from sandgym.envs.clock import Clock
from sandgym.envs.limits import Limits
from sandgym.errors import ChatTemplateError, ConfigError, EngineError, PolicyLimit
from sandgym.policy.engine import Completion, Engine, Request
from sandgym.policy.history import NO_PREFIX, EarlierAttempts, LastTurn, MessageHistory, Prefix
from sandgym.policy.parsing import ReplyParser
from sandgym.policy.reply import NO_OPTIONS, Reply, ReplyOptions
from sandgym.records import Message, Segment, ToolSpec, Trajectory, Usage
from sandgym.utils.seeds import derive_seed

if TYPE_CHECKING:
    from sandgym.policy.rendering.template import Encoded, Template

BYTES_PER_TOKEN = 4  # an estimate, for a model whose tokenizer is not at hand


class Chat:
    """Records one episode's conversation and enforces its token budgets.

    Subclasses generate the replies, in `_complete`. This class itself is what an agent with no model gets.
    """

    context: int | None = None
    """The most tokens in a prompt and its reply together, or None where only a server knows."""

    def __init__(self, limits: Limits, clock: Clock, seed: int) -> None:
        self._limits = limits
        self._clock = clock
        self._seed = seed
        self._segments: list[Segment] = []
        self._history = MessageHistory()
        self._earlier_attempts: EarlierAttempts | None = None
        self._latest_tools: tuple[ToolSpec, ...] = ()
        self._tokens_spent = 0  # includes what is reserved for calls in flight

    @property
    def trajectory(self) -> Trajectory:
        """Everything recorded so far."""
        return Trajectory(tuple(self._segments))

    def latest_reply(self) -> int | None:
        """Return the index of the latest reply's segment, or None before the first reply."""
        return len(self._segments) - 1 if self._segments else None

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec] = (), options: ReplyOptions = NO_OPTIONS
    ) -> Reply:
        """Sample a reply to the whole history, reusing the tokens of its longest recorded prefix.

        Raises PolicyLimit when the context or the episode's tokens are used up. A call that is cancelled records
        nothing.
        """
        messages = tuple(messages)
        if self._earlier_attempts:
            messages = self._earlier_attempts.replace_opening(messages)
        if tuple(tools) != self._latest_tools:
            self._latest_tools = copy.deepcopy(tuple(tools))  # the agent may mutate its tools later
        return await self._complete(messages, self._latest_tools, options)

    def count_tokens(self, messages: Sequence[Message], tools: Sequence[ToolSpec] = ()) -> int:
        """Return the length of the prompt that `complete` would sample after. For an endpoint it is an estimate."""
        if self._earlier_attempts:
            messages = self._earlier_attempts.preview(tuple(messages))
        return self._count_tokens(tuple(messages), tuple(tools))

    def start_next_attempt(self, result: str) -> None:
        """Begin a new attempt. The agent's next conversation continues the last one, after the text `result`."""
        if self._history.latest_messages:
            self._earlier_attempts = EarlierAttempts(self._history.latest_messages, result)

    async def _complete(self, messages: tuple[Message, ...], tools: Sequence[ToolSpec], options: ReplyOptions) -> Reply:
        raise EngineError("the agent asked for a reply, but declares uses_model = False")

    def _count_tokens(self, messages: tuple[Message, ...], tools: Sequence[ToolSpec]) -> int:
        texts = [message.content for message in messages] + [json.dumps(tool) for tool in tools]
        texts += [call.arguments for message in messages for call in message.tool_calls]
        return math.ceil(len("".join(texts).encode(errors="replace")) / BYTES_PER_TOKEN)

    @contextmanager
    def _reserve_tokens(self, context_left: int) -> Iterator[int]:
        """Yield the most tokens that a reply may have, and pause the agent's clock while it is sampled.

        Meanwhile those tokens count as spent, so that concurrent calls cannot exceed the episode's budget together.
        """
        if context_left <= 0:
            raise PolicyLimit("context")
        max_tokens = min(self._limits.tokens_per_turn, context_left)
        if self._limits.tokens is not None:
            max_tokens = min(max_tokens, self._limits.tokens - self._tokens_spent)
        if max_tokens <= 0:
            raise PolicyLimit("tokens")
        self._tokens_spent += max_tokens
        try:
            with self._clock.paused("sampling"):
                yield max_tokens
        finally:
            self._tokens_spent -= max_tokens

    def _record(
        self,
        messages: tuple[Message, ...],
        tools: Sequence[ToolSpec],
        reply: Reply,
        prefix: Prefix,
        suffix_text: str,
        suffix_ids: tuple[int, ...] = (),
        completion: Completion | None = None,
        usage: Usage | None = None,
    ) -> None:
        """Append two segments: the suffix, which is the part of the prompt after `prefix`, and then the reply.

        An engine that gives only text passes its `usage`, and no `suffix_ids` or `completion`.
        """
        suffix_index = len(self._segments)
        suffix_segment = Segment(
            parent=prefix.segment,
            ids=suffix_ids,
            text=suffix_text,
            messages=messages[prefix.message_count :],
            tools=tuple(tools) if prefix.segment is None else (),
        )
        verbatim = Message("assistant", reply.text)
        is_plain_text = reply.message == verbatim or not (tools or reply.tool_calls or reply.extra)
        reply_segment = Segment(
            parent=suffix_index,
            ids=completion.ids if completion else (),
            text=reply.text,
            logprobs=completion.logprobs if completion else (),
            versions=completion.versions if completion else (),
            messages=() if is_plain_text else (reply.message,),
            usage=usage,
            cut=reply.cut,
        )
        self._segments += [suffix_segment, reply_segment]
        self._history.add(messages, tools, reply.message, segment=suffix_index + 1, alias=verbatim)


class ChatModel(Protocol):
    """A model that an agent can talk to."""

    def chat(self, limits: Limits, clock: Clock, seed: int) -> Chat:
        """Start one episode's conversation."""


@dataclass(frozen=True)
class Policy:
    """A chat model whose engine gives exact tokens, so that its episodes can be trained on."""

    engine: Engine
    template: "Template"
    context: int
    """The most tokens in a prompt and its reply together."""
    temperature: float

    def chat(self, limits: Limits, clock: Clock, seed: int) -> Chat:
        """Start one episode's conversation."""
        return _TokenChat(self, limits, clock, seed)


@contextmanager
def as_chat_template_error() -> Iterator[None]:
    """Turn any failure to render messages in the block into a ChatTemplateError."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # a chat template is arbitrary code, and can raise anything
        raise ChatTemplateError(f"the model cannot take this conversation: {error!r:.400}") from error


class _TokenChat(Chat):
    """A chat with a `Policy`, which records token ids and log-probs."""

    def __init__(self, policy: Policy, limits: Limits, clock: Clock, seed: int) -> None:
        super().__init__(limits, clock, seed)
        self.context = policy.context
        self._policy = policy
        self._request_count = 0
        self._latest_ids: tuple[int, ...] = ()  # the latest prompt and reply, which the next turn usually continues

    async def _complete(self, messages: tuple[Message, ...], tools: Sequence[ToolSpec], options: ReplyOptions) -> Reply:
        policy = self._policy
        prefix, suffix = self._encode_prompt(messages, tools)
        prompt = self._ids_through(prefix.segment) + suffix.ids
        if len(prompt) >= policy.context and not self._segments:  # not a PolicyLimit, as the policy has not acted yet
            raise EngineError(f"the first prompt has {len(prompt)} tokens, and limits.context is {policy.context}")

        with self._reserve_tokens(context_left=policy.context - len(prompt)) as max_tokens:
            self._request_count += 1
            request = Request(
                prompt=prompt,
                max_tokens=max_tokens,
                stop=policy.template.stop_with_tools if tools else policy.template.stop,
                temperature=policy.temperature,
                seed=derive_seed(self._seed, self._request_count),
                episode=self._seed,
                turn=self._request_count - 1,
            )
            completion = await policy.engine.generate(request)
        _check_completion(completion)
        reply, completion = ReplyParser(policy.template, request, tools, options).parse(completion)
        self._tokens_spent += len(completion.ids)
        self._record(messages, tools, reply, prefix, suffix.text, suffix.ids, completion)
        self._latest_ids = prompt + completion.ids
        return reply

    def _count_tokens(self, messages: tuple[Message, ...], tools: Sequence[ToolSpec]) -> int:
        prefix, suffix = self._encode_prompt(messages, tools)
        return len(self._ids_through(prefix.segment)) + len(suffix.ids)

    @as_chat_template_error()
    def _encode_prompt(self, messages: tuple[Message, ...], tools: Sequence[ToolSpec]) -> tuple[Prefix, "Encoded"]:
        """Split the prompt into a recorded prefix, which may be empty, and a newly encoded suffix."""
        template = self._policy.template
        prefix = self._history.find_prefix(messages, tools)
        uses_tools = bool(tools) or any(message.tool_calls or message.role == "tool" for message in messages)
        new_messages = messages[prefix.message_count :]
        if prefix.segment is not None and new_messages:
            last_reply = self._segments[prefix.segment].ids
            if uses_tools:
                prefix_ids = self._ids_through(prefix.segment)
                last_prompt = prefix_ids[: len(prefix_ids) - len(last_reply)]
                turn = LastTurn(last_prompt, last_reply, messages[prefix.message_count - 1].tool_calls)
                suffix = template.tool_format.bridge(turn, new_messages, tools)
            else:
                suffix = template.bridge(last_reply, new_messages)
            if suffix is not None:
                return prefix, suffix
        if uses_tools:
            return NO_PREFIX, template.tool_format.encode_conversation(messages, tools)
        return NO_PREFIX, template.encode_conversation(messages)

    def _ids_through(self, segment: int | None) -> tuple[int, ...]:
        """Return all tokens from the start of a conversation to the end of `segment`."""
        return self._latest_ids if segment == self.latest_reply() else tuple(self.trajectory.ids(segment))


def _check_completion(completion: Completion) -> None:
    """Raise EngineError unless every token has a finite log-prob and a policy version."""
    if not len(completion.ids) == len(completion.logprobs or ()) == len(completion.versions):
        raise EngineError("the engine's reply lacks a log-prob or a version for some of its tokens")
    if not all(map(math.isfinite, completion.logprobs or ())):
        raise EngineError("the engine's log-probs are not finite")
