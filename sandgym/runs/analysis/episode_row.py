"""What the index keeps of each episode."""

import zlib
from typing import NamedTuple

from sandgym.records import Episode

PHASES = "quota", "sandbox", "sampling", "agent", "grading", "coplayers"


class EpisodeRow(NamedTuple):
    """An episode's columns in the index."""

    id: str
    task: str
    task_text: str
    """The task's id and kind, to search in."""
    digest: str
    checksum: str
    instructions_hash: int
    kind: str
    grp: str  # `group` is a keyword in SQL
    split: str
    step: int | None
    """The line of metrics that counts it. None if the step that it began for has gone by without it."""
    trained: bool | None
    """None unless the run's records say."""
    outcome: str
    reason: str
    result: str
    reward: float | None
    task_reward: float | None
    solved: bool
    shaping: float | None
    """What partial credit and reward functions add to the reward."""
    problems: str
    """Those of the filter `problem` that it has."""
    turns: int
    tokens: int
    entropy: float | None
    """The mean of its sampled tokens' negative log-probs."""


def summarize_episode(episode: Episode, *, is_for_training: bool) -> EpisodeRow:
    """Make an episode's row. One for training is at first taken to be in the step that updates its policy version."""
    logprobs = [segment.logprobs for segment in episode.trajectory.segments if segment.logprobs]
    graded_result = "solved" if episode.solved else "failed"
    solved_attempts = [reward >= 1 for reward in episode.attempt_rewards] or [episode.solved]
    return EpisodeRow(
        id=episode.id,
        task=episode.task,
        task_text=f"{episode.task}\n{episode.kind}".lower(),
        digest=episode.task_digest,
        checksum=episode.task_checksum,
        instructions_hash=zlib.crc32(repr(episode.instructions).encode()),
        kind=episode.kind,
        grp=episode.group,
        split=episode.split,
        step=episode.step + 1 if is_for_training else episode.step,
        trained=None if is_for_training else False,
        outcome=episode.outcome,
        reason=episode.reason,
        result="aborted" if episode.reward is None else graded_result,
        reward=episode.reward,
        task_reward=episode.task_reward,
        solved=episode.solved,
        shaping=None if episode.reward is None else episode.reward - sum(solved_attempts) / len(solved_attempts),
        problems=" ".join(_list_problems(episode)),
        turns=len(episode.turns),
        tokens=episode.sampled_tokens,
        entropy=-sum(map(sum, logprobs)) / sum(map(len, logprobs)) if logprobs else None,
    )


def _list_problems(episode: Episode) -> list[str]:
    cut_replies = {index for index, segment in enumerate(episode.trajectory.segments) if segment.cut}
    # A reply that was cut off lacks its command for that reason.
    whole_turns = [turn for turn in episode.turns if turn.reply is not None and turn.reply not in cut_replies]
    # What sandgym notes in brackets, such as a full context, answers no reply.
    lacks_command = any(turn.action is None and not turn.observation.startswith("[") for turn in whole_turns)
    has_problem = {
        "cut_off": cut_replies,
        "no_command": lacks_command,
        "tampering": episode.tampering,
        "broke_grading": episode.broke_grading,
    }
    return [name for name, evidence in has_problem.items() if evidence]


def extract_search_text(episode: Episode) -> str:
    """Return the lower-case text in which the `text` filter searches."""
    replies = [segment.text for segment in episode.trajectory.segments if segment.logprobs is not None]
    turns = [text for turn in episode.turns for text in (turn.action or "", turn.observation)]
    verdicts = [episode.reason, episode.grader_output, *episode.reward_reasons.values()]
    return "\n".join([episode.id, *episode.instructions, *replies, *turns, *verdicts]).lower()
