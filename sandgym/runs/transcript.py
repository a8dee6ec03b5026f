"""Transcripts: an episode's instructions, replies, commands and outputs in the order that they happened."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from sandgym.records import Episode, Message, Segment
from sandgym.runs.conversations import Conversation, find_conversations
from sandgym.runs.review import describe_ending


@dataclass(frozen=True)
class TranscriptEntry:
    """One item of a transcript. `number` is the index of its turn, or for a reply, of its segment."""

    kind: Literal["attempt", "prompt", "task", "conversation", "reply", "action", "observation", "grader"]
    text: str
    label: str = ""
    number: int = 0
    is_sub_agent: bool = False


def build_transcript(episode: Episode) -> Iterator[TranscriptEntry]:
    """Interleave an episode's turns with the model's replies, and end with the grader's verdict."""
    segments = episode.trajectory.segments
    # Older records lack step_starts. A step's first prompt comes just before its first reply.
    first_replies = {turn.step: turn.reply - 1 for turn in reversed(episode.turns) if turn.reply and turn.step}
    conversations = find_conversations(segments, episode.step_starts or list(first_replies.values()))
    pending_replies = deque(_reply_entries(segments, conversations))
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
        is_sub_agent = turn.reply is not None and conversations[turn.reply].kind == "sub-agent"
        yield from (replace(entry, is_sub_agent=is_sub_agent) for entry in _turn_entries(episode, number))
    if not episode.turns:
        yield from _task_entries(episode, 0)
    yield from pending_replies
    yield TranscriptEntry("grader", episode.grader_output, _describe_result(episode))


def _describe_result(episode: Episode) -> str:
    if episode.reward is None:
        return f"aborted, with no reward: {episode.reason}"
    verdict = "solved" if episode.solved else "not solved"
    return f"{verdict}, reward {episode.reward:g}; {describe_ending(episode.outcome, episode.reason)}"


def _prompt_entries(segments: Sequence[Segment]) -> Iterator[TranscriptEntry]:
    """Yield the system prompt and examples, if any: all that comes before the first segment's last message."""
    messages = segments[0].messages[:-1] if segments else ()
    if messages:
        yield TranscriptEntry("prompt", _format_messages(messages))


def _format_messages(messages: Sequence[Message]) -> str:
    return "\n\n".join(f"{message.role}: {message.content}" for message in messages)


def _reply_entries(segments: Sequence[Segment], conversations: Sequence[Conversation]) -> Iterator[TranscriptEntry]:
    """Yield each sampled segment, labelled with the positions of its tokens in its conversation.

    Before the first reply of a sub-agent or after a compaction, the messages that open that conversation come too.
    """
    ends: list[int] = []
    for index, segment in enumerate(segments):
        start = 0 if segment.parent is None else ends[segment.parent]
        ends.append(start + len(segment.ids))
        conversation = conversations[index]
        is_sub_agent = conversation.kind == "sub-agent"
        if conversation.start == index and conversation.kind != "first":
            yield TranscriptEntry(
                "conversation", _format_messages(segment.messages), conversation.kind, index, is_sub_agent
            )
        if segment.logprobs is not None:
            labels = [f"tokens {start}-{ends[index] - 1}"] if segment.ids else []
            if segment.cut:
                labels.append("cut off")
            yield TranscriptEntry("reply", segment.text, ", ".join(labels), index, is_sub_agent)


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


def _turn_entries(episode: Episode, number: int) -> Iterator[TranscriptEntry]:
    """Yield a turn's action and observation, where it has them."""
    turn = episode.turns[number]
    ran_command = turn.exit_code is not None
    if turn.action is not None:
        # Through the gateway, a turn's action is the reply itself.
        reply = None if turn.reply is None else episode.trajectory.segments[turn.reply].text
        if ran_command or turn.action != reply:
            yield TranscriptEntry("action", turn.action, f"turn {number + 1}", number)
    if turn.observation or ran_command:
        label = f"exit code {turn.exit_code}" if turn.exit_code else ""
        yield TranscriptEntry("observation", turn.observation, label, number)
