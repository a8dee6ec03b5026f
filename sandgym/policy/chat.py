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
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from sandgym.envs.clock import Clock
from sandgym.envs.limits import Limits
from sandgym.errors import ChatTemplateError, ConfigError, EngineError, PolicyLimit
from sandgym.policy.engine import Completion, Engine, Request
from sandgym.policy.history import NO_PREFIX, EarlierAttempts, LastTurn, MessageHistory, Prefix
from sandgym.policy.rendering.reasoning import split_reasoning
from sandgym.records import Message, Segment, ToolCall, ToolSpec, Trajectory
from sandgym.utils.seeds import derive_seed

if TYPE_CHECKING:
    from sandgym.policy.rendering.template import Encoded, Template

PROMPT_END_TOKENS = 24  # enough for a marker that opens reasoning, even byte by byte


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

    @cached_property
    def message(self) -> Message:
        """The reply as a message, to append to the history unchanged."""
        return Message("assistant", self.content, self.tool_calls)


class Chat:
    """Records one episode's conversation and enforces its token budgets.

    Subclasses generate the replies, in `_complete`. This class itself is what an agent with no model gets.
    """

    def __init__(self, limits: Limits, clock: Clock, seed: int) -> None:
        self._limits = limits
        self._clock = clock
        self._seed = seed
        self._segments: list[Segment] = []
        self._history = MessageHistory()
        self._earlier_attempts: EarlierAttempts | None = None
        self._tokens_spent = 0  # includes what is reserved for calls in flight

    @property
    def trajectory(self) -> Trajectory:
        """Everything recorded so far."""
        return Trajectory(tuple(self._segments))

    def latest_reply(self) -> int | None:
        """Return the index of the latest reply's segment, or None before the first reply."""
        return len(self._segments) - 1 if self._segments else None

    async def complete(self, messages: Sequence[Message], tools: Sequence[ToolSpec] = ()) -> Reply:
        """Sample a reply to the whole history, reusing the tokens of its longest recorded prefix.

        Raises PolicyLimit when the context or the episode's tokens are used up.
        """
        messages = tuple(messages)
        if self._earlier_attempts:
            messages = self._earlier_attempts.replace_opening(messages)
        return await self._complete(messages, copy.deepcopy(tuple(tools)))  # the agent may mutate its tools later

    def start_next_attempt(self, result: str) -> None:
        """Begin a new attempt. The agent's next conversation continues the last one, after the text `result`."""
        if self._history.latest_messages:
            self._earlier_attempts = EarlierAttempts(self._history.latest_messages, result)

    async def _complete(self, messages: tuple[Message, ...], tools: Sequence[ToolSpec]) -> Reply:
        raise EngineError("the agent asked for a reply, but declares uses_model = False")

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
    ) -> None:
        """Append two segments: the suffix, which is the part of the prompt after `prefix`, and then the reply.

        An engine that gives only text passes no `suffix_ids` and no `completion`.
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
        is_plain_text = reply.message == verbatim or not (tools or reply.tool_calls)
        reply_segment = Segment(
            parent=suffix_index,
            ids=completion.ids if completion else (),
            text=reply.text,
            logprobs=completion.logprobs if completion else (),
            versions=completion.versions if completion else (),
            messages=() if is_plain_text else (reply.message,),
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


class _TokenChat(Chat):
    """A chat with a `Policy`, which records token ids and log-probs."""

    def __init__(self, policy: Policy, limits: Limits, clock: Clock, seed: int) -> None:
        super().__init__(limits, clock, seed)
        self._policy = policy
        self._request_count = 0
        self._latest_ids: tuple[int, ...] = ()  # the latest prompt and reply, which the next turn usually continues

    async def _complete(self, messages: tuple[Message, ...], tools: Sequence[ToolSpec]) -> Reply:
        policy = self._policy
        try:
            prefix, suffix = self._encode_prompt(messages, tools)
        except ConfigError:
            raise
        except Exception as error:  # a chat template is arbitrary code, and can raise anything
            raise ChatTemplateError(f"the model cannot take this conversation: {error!r:.400}") from error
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
        self._tokens_spent += len(completion.ids)

        reply = self._parse_reply(request, completion, tools)
        self._record(messages, tools, reply, prefix, suffix.text, suffix.ids, completion)
        self._latest_ids = prompt + completion.ids
        return reply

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

    def _parse_reply(self, request: Request, completion: Completion, tools: Sequence[ToolSpec]) -> Reply:
        """Decode a completion, set its reasoning apart, and if there are tools, read the calls in its answer."""
        template = self._policy.template
        text_ids = completion.ids
        if text_ids and text_ids[-1] in request.stop:
            text_ids = text_ids[:-1]
        text = template.decode(text_ids)
        reasoning, answer = split_reasoning(text, template.decode(request.prompt[-PROMPT_END_TOKENS:]))
        reply = Reply(
            text=text,
            cut=completion.finish == "length",
            content=answer,
            reasoning=reasoning,
            prompt_tokens=len(request.prompt),
            tokens=len(completion.ids),
        )
        if not tools:
            return reply
        parsed = template.tool_format.parser.parse(answer, _find_answer_ids(template, text_ids, answer), tools)
        calls = tuple(replace(call, id=f"call_{request.turn}_{index}") for index, call in enumerate(parsed.calls))
        return replace(reply, content=parsed.content, tool_calls=calls, problem=parsed.problem)


def _find_answer_ids(template: "Template", ids: tuple[int, ...], answer: str) -> tuple[int, ...]:
    """Return the tokens of a reply's answer: as sampled if it ends the reply, so that text stays text."""
    answer = answer.strip()

    def decode_from(index: int) -> str:
        return template.decode(ids[index:]).strip()

    start = bisect_left(range(len(ids)), True, key=lambda index: len(decode_from(index)) <= len(answer))
    return ids[start:] if decode_from(start) == answer else template.encode(answer)


def _check_completion(completion: Completion) -> None:
    """Raise EngineError unless every token has a finite log-prob and a policy version."""
    if not len(completion.ids) == len(completion.logprobs or ()) == len(completion.versions):
        raise EngineError("the engine's reply lacks a log-prob or a version for some of its tokens")
    if not all(map(math.isfinite, completion.logprobs or ())):
        raise EngineError("the engine's log-probs are not finite")
