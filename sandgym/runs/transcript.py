"""An episode in the order that it happened, for people to read."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from sandgym.records import Episode


@dataclass(frozen=True)
class Entry:
    """`number` is that of its turn, or for a reply, its segment."""

    kind: Literal["attempt", "prompt", "task", "reply", "action", "observation", "grader"]
    text: str
    label: str = ""
    number: int = 0


def entries(episode: Episode) -> Iterator[Entry]:
    segments, ends = episode.trajectory.segments, list[int]()
    for segment in segments:
        ends.append(len(segment.ids) + (0 if segment.parent is None else ends[segment.parent]))
    replies = [index for index, segment in enumerate(segments) if segment.logprobs is not None]

    def replies_up_to(last: float) -> Iterator[Entry]:
        while replies and replies[0] <= last:
            segment = segments[index := replies.pop(0)]
            label = f"tokens {ends[index] - len(segment.ids)}-{ends[index] - 1}" if segment.ids else ""
            if index > 1 and segment.parent is not None and segments[segment.parent].parent is None:
                label += ", in a new conversation"
            yield Entry("reply", segment.text, label.removeprefix(", "), index)

    if opening := segments and "\n\n".join(
        f"{message.role}: {message.content}" for message in segments[0].messages[:-1]
    ):
        yield Entry("prompt", opening)
    place, several = (-1, -1), len(episode.attempt_rewards) > 1 or any(turn.attempt for turn in episode.turns)
    for number, turn in enumerate(episode.turns):
        if several and turn.attempt != place[0]:
            scored = "".join(f", reward {reward:g}" for reward in episode.attempt_rewards[turn.attempt :][:1])
            yield Entry("attempt", f"attempt {turn.attempt + 1}{scored}")
        if (turn.attempt, turn.step) != place:
            yield from _task(episode, turn.step)
        place = turn.attempt, turn.step
        yield from replies_up_to(-1 if turn.reply is None else turn.reply)
        # Through the gateway, a turn's action is the reply itself.
        if turn.action is not None and (
            turn.reply is None or turn.exit_code is not None or turn.action != segments[turn.reply].text
        ):
            yield Entry("action", turn.action, f"turn {number + 1}", number)
        if turn.observation or turn.exit_code is not None:
            yield Entry(
                "observation", turn.observation, f"exit code {turn.exit_code}" if turn.exit_code else "", number
            )
    if not episode.turns:
        yield from _task(episode, 0)
    yield from replies_up_to(len(segments))
    reward = "no reward" if episode.reward is None else f"reward {episode.reward:g}"
    yield Entry("grader", episode.grader_output, f"{reward}; {episode.outcome}: {episode.reason}")


def _task(episode: Episode, step: int) -> Iterator[Entry]:
    for instruction in episode.instructions[step:][:1]:
        yield Entry("task", instruction, f"step {step + 1}" if len(episode.instructions) > 1 else "")
