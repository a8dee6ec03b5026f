"""One episode's conversation with the policy, recorded as the exact tokens that it saw and sampled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sandgym.envs.clock import Clock
from sandgym.envs.env import Limits
from sandgym.errors import EngineError, PolicyLimit
from sandgym.policy.engine import Completion, Engine, Request, derive_seed
from sandgym.records import Message, Segment, Trajectory

if TYPE_CHECKING:
    from sandgym.policy.template import Encoded, Template


@dataclass(frozen=True)
class Policy:
    """A model that can be talked to, in prompts and replies of up to `context` tokens together."""

    engine: Engine
    template: "Template"
    context: int
    temperature: float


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
    def __init__(self, policy: Policy | None, limits: Limits, clock: Clock, seed: int) -> None:
        self._policy, self._limits, self._clock, self._seed = policy, limits, clock, seed
        self._segments: list[Segment] = []
        self._history = _History()
        self._calls = 0
        self._spent = 0  # with what the calls under way may still use

    @property
    def trajectory(self) -> Trajectory:
        return Trajectory(tuple(self._segments))

    async def complete(self, messages: Sequence[Message]) -> Reply:
        """Sample a reply to the whole history, continuing the tokens of the longest part of it that is on record.

        Raises PolicyLimit when the context or the episode's tokens are used up.
        """
        if self._policy is None:
            raise EngineError("the agent asked for a reply, but declares uses_model = False")
        policy, messages = self._policy, tuple(messages)
        parent, fresh = self._continuation(policy.template, messages)
        prompt = (*self.trajectory.ids(parent), *fresh.ids)
        if len(prompt) >= policy.context and not self._segments:  # the policy has had no chance
            raise EngineError(f"the first prompt has {len(prompt)} tokens, and limits.context is {policy.context}")
        allowance = self._allowance(policy.context - len(prompt))
        self._calls += 1
        request = Request(
            prompt=prompt,
            max_tokens=allowance,
            stop=policy.template.stop,
            temperature=policy.temperature,
            seed=derive_seed(self._seed, self._calls),
        )
        self._spent += allowance
        try:
            with self._clock.paused("sampling"):
                completion = await policy.engine.generate(request)
        finally:
            self._spent -= allowance
        _check(completion)
        self._spent += len(completion.ids)

        ids = completion.ids
        reply = Reply(
            policy.template.decode(ids[:-1] if ids and ids[-1] in request.stop else ids), completion.finish == "length"
        )
        self._segments.append(Segment(parent, fresh.ids, fresh.text))
        self._segments.append(
            Segment(len(self._segments) - 1, ids, reply.text, completion.logprobs, completion.versions)
        )
        node = self._history
        for message in (*messages, reply.message):
            node = node.following.setdefault(message, _History())
        node.segment = len(self._segments) - 1
        return reply

    def _continuation(self, template: "Template", messages: Sequence[Message]) -> tuple[int | None, "Encoded"]:
        """The segment to go on from, if any, and the tokens to add to it."""
        node, parent, known = self._history, None, 0
        for count, message in enumerate(messages, 1):
            if message not in node.following:
                break
            node = node.following[message]
            if node.segment is not None:
                parent, known = node.segment, count
        if parent is not None and (bridge := template.bridge(self._segments[parent].ids, messages[known:])):
            return parent, bridge
        return None, template.start(messages)

    def _allowance(self, room: int) -> int:
        if room <= 0:
            raise PolicyLimit("context")
        left = room if self._limits.tokens is None else self._limits.tokens - self._spent
        if left <= 0:
            raise PolicyLimit("tokens")
        return min(self._limits.tokens_per_turn, room, left)


def _check(completion: Completion) -> None:
    if not len(completion.ids) == len(completion.logprobs or ()) == len(completion.versions):
        raise EngineError("the engine's reply lacks a log-prob or a version for some of its tokens")
    if not all(map(math.isfinite, completion.logprobs or ())):
        raise EngineError("the engine's log-probs are not finite")
