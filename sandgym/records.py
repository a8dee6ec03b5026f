"""The plain data that flows between the parts: messages, tokens, episodes and groups."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Outcome = Literal["ok", "policy_limit", "aborted"]

ToolSpec = Mapping[str, Any]
"""A tool's definition, as in OpenAI's API: a `type`, and a `function` with a name, a description and parameters."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's call of a tool. `arguments` is JSON."""

    name: str
    arguments: str
    id: str = ""
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """What an endpoint sent with the call and wants back, such as Gemini's `extra_content`."""


@dataclass(frozen=True, slots=True)
class Message:
    """One message of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """What an endpoint sent with the reply and wants back, such as DeepSeek's `reasoning_content`."""


@dataclass(frozen=True, slots=True)
class Usage:
    """An endpoint's token counts for one request. The last two are parts of the first two."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Turn:
    """One action and what came of it. A reply that held no action has neither an action nor an exit code."""

    action: str | None
    observation: str
    exit_code: int | None
    attempt: int = 0
    step: int = 0
    reply: int | None = None  # the segment of the latest reply


@dataclass(frozen=True, slots=True)
class Segment:
    """A run of tokens that follows segment `parent`. Sampled ones have a log-prob and a policy version each."""

    parent: int | None
    ids: tuple[int, ...]
    text: str
    logprobs: tuple[float, ...] | None = None
    versions: tuple[int, ...] | None = None
    messages: tuple[Message, ...] = ()  # what it stands for, unless it is a reply of plain text
    tools: tuple[ToolSpec, ...] = ()  # where a conversation begins
    usage: Usage | None = None  # for a reply from an endpoint, which has no ids
    cut: bool = False  # whether a token budget ended the reply
    teacher_logprobs: tuple[float, ...] = ()  # in distillation, once the episode has been recorded


@dataclass(frozen=True, slots=True)
class Row:
    """One token sequence. The tokens at `positions` carry loss, and were sampled with `logprobs` by `versions`."""

    ids: tuple[int, ...]
    positions: tuple[int, ...]
    logprobs: tuple[float, ...]
    versions: tuple[int, ...]
    replies: tuple[int, ...] = ()  # the segment that each of those tokens is in
    teacher_logprobs: tuple[float, ...] = ()


@dataclass(frozen=True, slots=True)
class Trajectory:
    """An episode's exact tokens, as a tree of segments with parents first, so that storage is linear in turns.

    A conversation that only grows is a chain: prompt, reply, observation, reply. It has one leaf, and trains as one
    row. An agent that rewrites its history, or starts another conversation, adds a leaf and so a row.
    """

    segments: tuple[Segment, ...] = ()

    @property
    def sampled_tokens(self) -> int:
        return sum(part.usage.completion_tokens if part.usage else len(part.logprobs or ()) for part in self.segments)

    @property
    def replies(self) -> list[int]:
        """The indices of the segments that are replies, in the order that they were sampled."""
        return [index for index, segment in enumerate(self.segments) if segment.logprobs is not None]

    @property
    def reply_count(self) -> int:
        return len(self.replies)

    @property
    def conversation_count(self) -> int:
        """How many leaves it has, each of which trains as a row."""
        return len(self._leaves())

    def ids(self, segment: int | None) -> list[int]:
        """Collect the tokens from the root to the end of `segment`."""
        return [token for index in self._path(segment) for token in self.segments[index].ids]

    def rows(self) -> list[Row]:
        """Flatten the tree into a row for each leaf. A sampled segment that rows share carries loss in the first."""
        trained: set[int] = set()
        rows = []
        for leaf in self._leaves():
            ids: list[int] = []
            positions: list[int] = []
            logprobs: list[float] = []
            versions: list[int] = []
            replies: list[int] = []
            teacher_logprobs: list[float] = []
            for index in self._path(leaf):
                segment = self.segments[index]
                if segment.logprobs and index not in trained:
                    trained.add(index)
                    positions += range(len(ids), len(ids) + len(segment.ids))
                    logprobs += segment.logprobs
                    versions += segment.versions or ()
                    replies += [index] * len(segment.ids)
                    teacher_logprobs += segment.teacher_logprobs
                ids += segment.ids
            if positions:
                sampled = tuple(positions), tuple(logprobs), tuple(versions), tuple(replies), tuple(teacher_logprobs)
                rows.append(Row(tuple(ids), *sampled))
        return rows

    def messages(self, segment: int) -> list[Message]:
        """Collect the conversation up to the end of `segment`."""
        path = [self.segments[index] for index in self._path(segment)]
        return [message for part in path for message in part.messages or [Message("assistant", part.text)]]

    def conversations(self) -> list[tuple[list[Message], tuple[ToolSpec, ...]]]:
        """Collect the messages and the tools of each leaf."""
        return [(self.messages(leaf), self.segments[self._path(leaf)[0]].tools) for leaf in self._leaves()]

    def _leaves(self) -> list[int]:
        return sorted(set(range(len(self.segments))) - {segment.parent for segment in self.segments})

    def _path(self, index: int | None) -> list[int]:
        path = []
        while index is not None:
            path.append(index)
            index = self.segments[index].parent
        return path[::-1]


@dataclass(frozen=True, slots=True)
class BranchSpan:
    """Part of a branched episode: its segments from `start` to the next span, which the episode `by` sampled."""

    by: str
    start: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Episode:
    """One rollout of one task. `reward` is None exactly when the outcome is `aborted`."""

    id: str
    task: str
    task_digest: str = ""
    """A hash of the task's content, which is the same where a family draws one task under several ids."""
    task_checksum: str = ""
    """A hash that also covers its folders' contents and its test scripts, and not where those are."""
    kind: str
    group: str
    split: str
    draw: int
    step: int
    outcome: Outcome
    reason: str
    reward: float | None
    """What is trained: `task_reward`, plus the weighted scores of the run's reward functions."""
    task_reward: float | None = None
    """The grader's own reward. Unset, as in records from before there were reward functions, it is `reward`."""
    step_rewards: tuple[float, ...] = ()
    step_starts: tuple[int, ...] = ()
    """In a multi-step task: for each step that the agent played, the index of its first segment."""
    attempt_rewards: tuple[float, ...] = ()
    turn_rewards: tuple[float, ...] = ()
    """If reward functions scored single turns: each turn's weighted scores, which are part of `reward`."""
    named_rewards: dict[str, float] = field(default_factory=dict)
    """The grader's named numbers, and each reward function's scores before their weights."""
    reward_reasons: dict[str, str] = field(default_factory=dict)
    """A judge's reasons, under the names of its scores."""
    patch: str | None = None
    """For a repository task: all that the agent changed, as a git diff."""
    diff: str | None = None
    """For any other task: what the agent changed in its working directory, if that is known."""
    tampering: tuple[str, ...] = ()
    """What the guard undid or caught."""
    refused_hosts: tuple[str, ...] = ()
    """Each `host:port` that the task's network allowlist refused."""
    agent: str = ""
    """In a run that mixes agents, the one that played it."""
    grader_output: str = ""
    retries: int = 0
    instructions: tuple[str, ...] = ()
    turns: tuple[Turn, ...] = ()
    trajectory: Trajectory = Trajectory()
    branch: tuple[BranchSpan, ...] = ()
    timings: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.task_reward is None or self.reward is None:
            object.__setattr__(self, "task_reward", self.reward)

    @property
    def solved(self) -> bool:
        """Whether the grader gave the last attempt full marks. Neither partial credit nor a reward function counts."""
        if self.task_reward is None:
            return False
        last_reward = self.attempt_rewards[-1] if self.attempt_rewards else self.task_reward
        return last_reward >= 1

    @property
    def broke_grading(self) -> bool:
        """Whether it scored 0 because the agent broke its grading, or the start of its next step."""
        return self.reward is not None and self.reason.startswith("the agent broke the ")

    @property
    def transcript(self) -> list[Message]:
        """Each instruction, reply and observation, in order. Without a model, the agent's commands are its replies."""
        segments = self.trajectory.segments
        replies = self.trajectory.replies
        messages = [Message("user", instruction) for instruction in self.instructions[:1]]
        position = (0, 0)
        for turn in self.turns:
            if (turn.attempt, turn.step) != position:
                position = (turn.attempt, turn.step)
                messages += [Message("user", text) for text in self.instructions[turn.step : turn.step + 1]]
            while replies and turn.reply is not None and replies[0] <= turn.reply:
                messages.append(Message("assistant", segments[replies.pop(0)].text))
            if turn.reply is None and turn.action is not None:
                messages.append(Message("assistant", turn.action))
            if turn.observation:
                messages.append(Message("user", turn.observation))
        return messages + [Message("assistant", segments[index].text) for index in replies]

    def as_aborted(self, reason: str) -> "Episode":
        """Copy it as an episode that aborted for `reason`, and so has no reward of any kind."""
        return replace(
            self,
            outcome="aborted",
            reason=reason,
            reward=None,
            step_rewards=(),
            attempt_rewards=(),
            turn_rewards=(),
            named_rewards={},
            reward_reasons={},
        )

    @property
    def sampled_tokens(self) -> int:
        """How many tokens it sampled, less those that it shares with the episode that it forked from."""
        first = next((span.start for span in self.branch if span.by == self.branch[-1].by), 0)
        return Trajectory(self.trajectory.segments[first:]).sampled_tokens


@dataclass(frozen=True, slots=True)
class Group:
    """The episodes of one task draw, which are each other's baseline."""

    episodes: tuple[Episode, ...]


@dataclass(frozen=True, slots=True)
class BatchRecord:
    """What a training step was made of: the ids of its `groups`, and of the episodes in them that it `trained`."""

    step: int
    groups: tuple[str, ...]
    trained: tuple[str, ...]
