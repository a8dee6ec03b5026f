"""Transcripts: an episode's instructions, replies, commands and outputs in the order that they happened."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from sandgym.records import Episode, Segment, Turn


@dataclass(frozen=True)
class TranscriptEntry:
    """One item of a transcript. `number` is the index of its turn, or for a reply, of its segment."""

    kind: Literal["attempt", "prompt", "task", "reply", "action", "observation", "grader"]
    text: str
    label: str = ""
    number: int = 0


def build_transcript(episode: Episode) -> Iterator[TranscriptEntry]:
    """Interleave an episode's turns with the model's replies, and end with the grader's verdict."""
    segments = episode.trajectory.segments
    pending_replies = deque(_reply_entries(segments))
    has_several_attempts = len(episode.attempt_rewards) > 1 or any(turn.attempt for turn in episode.turns)

    yield from _prompt_entries(segments)
    attempt = step = None
    for number, turn in enumerate(episode.turns):
        if has_several_attempts and turn.attempt != attempt:
            yield _attempt_entry(episode, turn.attempt)
        if (turn.attempt, turn.step) != (attempt, step):
            yield from _task_entries(episode, turn.step)
        attempt = turn.attempt
        step = turn.step
        if turn.reply is not None:
            while pending_replies and pending_replies[0].number <= turn.reply:
                yield pending_replies.popleft()
        yield from _turn_entries(turn, number, segments)
    if not episode.turns:
        yield from _task_entries(episode, 0)
    yield from pending_replies
    reward = "no reward" if episode.reward is None else f"reward {episode.reward:g}"
    text = "\n".join(filter(None, [episode.grader_output, *_describe_rewards(episode)]))
    yield TranscriptEntry("grader", text, f"{reward}; {episode.outcome}: {episode.reason}")


def _describe_rewards(episode: Episode) -> Iterator[str]:
    """Yield a line for each part of the reward, with any judge's reason, and for each finding of the guard."""
    if episode.task_reward is not None and episode.task_reward != episode.reward:
        yield f"task reward: {episode.task_reward:g}"
    for name, score in episode.named_rewards.items():
        reason = episode.reward_reasons.get(name)
        yield f"{name}: {score:zg} ({reason})" if reason else f"{name}: {score:zg}"
    for finding in episode.tampering:
        yield f"tampering: {finding}"
    if episode.refused_hosts:
        yield f"refused by the allowlist: {', '.join(episode.refused_hosts)}"


def _prompt_entries(segments: Sequence[Segment]) -> Iterator[TranscriptEntry]:
    """Yield the system prompt and examples, if any: all that comes before the first segment's last message."""
    messages = segments[0].messages[:-1] if segments else ()
    if messages:
        yield TranscriptEntry("prompt", "\n\n".join(f"{message.role}: {message.content}" for message in messages))


def _reply_entries(segments: Sequence[Segment]) -> Iterator[TranscriptEntry]:
    """Yield each sampled segment, labelled with the positions of its tokens in its conversation."""
    ends: list[int] = []
    for index, segment in enumerate(segments):
        start = 0 if segment.parent is None else ends[segment.parent]
        ends.append(start + len(segment.ids))
        if segment.logprobs is None:
            continue
        labels = []
        if segment.ids:
            labels.append(f"tokens {start}-{ends[index] - 1}")
        is_first_reply = segment.parent is not None and segments[segment.parent].parent is None
        if is_first_reply and index > 1:
            labels.append("in a new conversation")
        yield TranscriptEntry("reply", segment.text, ", ".join(labels), index)


def _attempt_entry(episode: Episode, attempt: int) -> TranscriptEntry:
    text = f"attempt {attempt + 1}"
    if attempt < len(episode.attempt_rewards):
        text += f", reward {episode.attempt_rewards[attempt]:g}"
    return TranscriptEntry("attempt", text)


def _task_entries(episode: Episode, step: int) -> Iterator[TranscriptEntry]:
    """Yield the instruction of a task's step, if it is on record."""
    if step < len(episode.instructions):
        label = f"step {step + 1}" if len(episode.instructions) > 1 else ""
        yield TranscriptEntry("task", episode.instructions[step], label)


def _turn_entries(turn: Turn, number: int, segments: Sequence[Segment]) -> Iterator[TranscriptEntry]:
    """Yield a turn's action and observation, where it has them."""
    ran_command = turn.exit_code is not None
    if turn.action is not None:
        # Through the gateway, a turn's action is the reply itself.
        repeats_reply = not ran_command and turn.reply is not None and turn.action == segments[turn.reply].text
        if not repeats_reply:
            yield TranscriptEntry("action", turn.action, f"turn {number + 1}", number)
    if turn.observation or ran_command:
        label = f"exit code {turn.exit_code}" if turn.exit_code else ""
        yield TranscriptEntry("observation", turn.observation, label, number)
