"""Plain data that every part may import."""

from dataclasses import dataclass, field
from typing import Literal

Outcome = Literal["ok", "policy_limit", "aborted"]


@dataclass(frozen=True, slots=True)
class Message:
    role: Literal["system", "user", "assistant"]
    content: str


@dataclass(frozen=True, slots=True)
class Turn:
    """One action and what came of it. A reply that held no action has neither an action nor an exit code."""

    action: str | None
    observation: str
    exit_code: int | None


@dataclass(frozen=True, slots=True)
class Segment:
    """Tokens that follow those of segment `parent`. Sampled ones have a log-prob and a policy version each."""

    parent: int | None
    ids: tuple[int, ...]
    text: str
    logprobs: tuple[float, ...] | None = None
    versions: tuple[int, ...] | None = None


@dataclass(frozen=True, slots=True)
class Row:
    """One token sequence. The tokens at `positions` carry loss, and were sampled with `logprobs` by `versions`."""

    ids: tuple[int, ...]
    positions: tuple[int, ...]
    logprobs: tuple[float, ...]
    versions: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Trajectory:
    """A tree of segments, parents first, so that storage is linear in turns."""

    segments: tuple[Segment, ...] = ()

    @property
    def sampled_tokens(self) -> int:
        return sum(len(segment.logprobs or ()) for segment in self.segments)

    def ids(self, segment: int | None) -> list[int]:
        """All the tokens up to the end of `segment`."""
        return [token for index in self._path(segment) for token in self.segments[index].ids]

    def rows(self) -> list[Row]:
        """One row a leaf. A sampled segment that several leaves share carries loss in the first only."""
        parents = {segment.parent for segment in self.segments}
        claimed: set[int] = set()
        rows = []
        for leaf in range(len(self.segments)):
            if leaf in parents:
                continue
            ids: list[int] = []
            positions: list[int] = []
            logprobs: list[float] = []
            versions: list[int] = []
            for index in self._path(leaf):
                segment = self.segments[index]
                if segment.logprobs and index not in claimed:
                    claimed.add(index)
                    positions += range(len(ids), len(ids) + len(segment.ids))
                    logprobs += segment.logprobs
                    versions += segment.versions or ()
                ids += segment.ids
            if positions:
                rows.append(Row(tuple(ids), tuple(positions), tuple(logprobs), tuple(versions)))
        return rows

    def _path(self, index: int | None) -> list[int]:
        path = []
        while index is not None:
            path.append(index)
            index = self.segments[index].parent
        return path[::-1]


@dataclass(frozen=True, slots=True, kw_only=True)
class Episode:
    """One agent's go at one task. `reward` is None exactly when the outcome is `aborted`."""

    id: str
    task: str
    kind: str
    group: str
    split: str
    draw: int
    step: int
    outcome: Outcome
    reason: str
    reward: float | None
    step_rewards: tuple[float, ...] = ()
    named_rewards: dict[str, float] = field(default_factory=dict)
    grader_output: str = ""
    retries: int = 0
    turns: tuple[Turn, ...] = ()
    trajectory: Trajectory = Trajectory()
    timings: dict[str, float] = field(default_factory=dict)

    @property
    def solved(self) -> bool:
        """Partial credit is not success."""
        return self.reward is not None and self.reward >= 1


@dataclass(frozen=True, slots=True)
class Group:
    """The episodes of one task draw, which are each other's baseline."""

    episodes: tuple[Episode, ...]
