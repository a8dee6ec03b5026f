"""One episode's conversation with the policy, recorded as the exact tokens that it saw and sampled."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from sandgym.envs.clock import Clock
from sandgym.envs.env import Limits
from sandgym.errors import EngineError, PolicyLimit
from sandgym.policy.engine import Completion, Engine, Request, derive_seed
from sandgym.records import Message, Segment, Trajectory

if TYPE_CHECKING:
    from sandgym.policy.template import Template


@dataclass(frozen=True)
class Reply:
    """`cut` is true if a token budget ended the reply, and not the model."""

    text: str
    cut: bool

    @property
    def message(self) -> Message:
        return Message("assistant", self.text)


@dataclass
class _History:
    """A tree of the messages seen so far. Where one is a sampled reply, `segment` holds its tokens."""

    segment: int | None = None
    following: dict[Message, "_History"] = field(default_factory=dict)


class Chat:
    """The record and the budget. A policy's own kind of chat adds the replies."""

    def __init__(self, limits: Limits, clock: Clock, seed: int) -> None:
        self._limits, self._clock, self._seed = limits, clock, seed
        self._segments: list[Segment] = []
        self._history = _History()
        self._spent = 0  # with what the calls under way may still use

    @property
    def trajectory(self) -> Trajectory:
        return Trajectory(tuple(self._segments))

    async def complete(self, messages: Sequence[Message]) -> Reply:
        """Sample a reply to the whole history, continuing the tokens of the longest part of it that is on record.

        Raises PolicyLimit when the context or the episode's tokens are used up.
        """
        raise EngineError("the agent asked for a reply, but declares uses_model = False")

    def _recall(self, messages: Sequence[Message]) -> tuple[int | None, int]:
        """The last sampled segment in `messages`, if any, and how many of them it covers."""
        node, parent, known = self._history, None, 0
        for count, message in enumerate(messages, 1):
            if message not in node.following:
                break
            node = node.following[message]
            if node.segment is not None:
                parent, known = node.segment, count
        return parent, known

    @contextmanager
    def _sampling(self, room: int) -> Iterator[int]:
        """The tokens that a reply may have, held back from other calls while it is sampled."""
        if room <= 0:
            raise PolicyLimit("context")
        left = room if self._limits.tokens is None else self._limits.tokens - self._spent
        if left <= 0:
            raise PolicyLimit("tokens")
        allowance = min(self._limits.tokens_per_turn, room, left)
        self._spent += allowance
        try:
            with self._clock.paused("sampling"):
                yield allowance
        finally:
            self._spent -= allowance

    def _record(
        self,
        messages: Sequence[Message],
        reply: Reply,
        parent: int | None,
        text: str,
        ids: tuple[int, ...] = (),
        sampled: Completion | None = None,
    ) -> None:
        """`text` and `ids` lead from segment `parent` up to the reply."""
        self._segments.append(Segment(parent, ids, text))
        tokens, logprobs, versions = (sampled.ids, sampled.logprobs, sampled.versions) if sampled else ((), (), ())
        self._segments.append(Segment(len(self._segments) - 1, tokens, reply.text, logprobs, versions))
        node = self._history
        for message in (*messages, reply.message):
            node = node.following.setdefault(message, _History())
        node.segment = len(self._segments) - 1


class Speaker(Protocol):
    def chat(self, limits: Limits, clock: Clock, seed: int) -> Chat: ...


@dataclass(frozen=True)
class Policy:
    """A model that can be talked to, in prompts and replies of up to `context` tokens together."""

    engine: Engine
    template: "Template"
    context: int
    temperature: float

    def chat(self, limits: Limits, clock: Clock, seed: int) -> Chat:
        return _TokenChat(self, limits, clock, seed)


class _TokenChat(Chat):
    def __init__(self, policy: Policy, limits: Limits, clock: Clock, seed: int) -> None:
        super().__init__(limits, clock, seed)
        self._policy, self._calls = policy, 0

    async def complete(self, messages: Sequence[Message]) -> Reply:
        policy, template, messages = self._policy, self._policy.template, tuple(messages)
        parent, known = self._recall(messages)
        fresh = None if parent is None else template.bridge(self._segments[parent].ids, messages[known:])
        if fresh is None:
            parent, fresh = None, template.start(messages)
        prompt = (*self.trajectory.ids(parent), *fresh.ids)
        if len(prompt) >= policy.context and not self._segments:  # the policy has had no chance
            raise EngineError(f"the first prompt has {len(prompt)} tokens, and limits.context is {policy.context}")
        with self._sampling(room=policy.context - len(prompt)) as allowance:
            self._calls += 1
            request = Request(
                prompt=prompt,
                max_tokens=allowance,
                stop=template.stop,
                temperature=policy.temperature,
                seed=derive_seed(self._seed, self._calls),
                episode=self._seed,
                turn=self._calls - 1,
            )
            completion = await policy.engine.generate(request)
        _check(completion)
        ids = completion.ids
        self._spent += len(ids)
        reply = Reply(
            template.decode(ids[:-1] if ids and ids[-1] in request.stop else ids), completion.finish == "length"
        )
        self._record(messages, reply, parent, fresh.text, fresh.ids, completion)
        return reply


def _check(completion: Completion) -> None:
    if not len(completion.ids) == len(completion.logprobs or ()) == len(completion.versions):
        raise EngineError("the engine's reply lacks a log-prob or a version for some of its tokens")
    if not all(map(math.isfinite, completion.logprobs or ())):
        raise EngineError("the engine's log-probs are not finite")
