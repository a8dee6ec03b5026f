"""What a reviewer wants to know of an episode besides its transcript: how it ended, and what made its reward."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from sandgym.records import Episode

LIMITS = "turns", "tokens", "time", "context"
# A line with which a test runner reports a failure. The group is the test, with any message.
FAILURE_LINES = (
    r"(?:FAILED|MISSING|SKIPPED) (?![(\[])(\S.*)",  # pytest's summary, and sandgym's graders
    r"ERROR (\S*(?:::|\.py\b|test).*)",  # the same, and not a line of a log
    r"(\S+::\S+) (?:FAILED|ERROR)\b.*",  # pytest -v
    r"(?:FAIL|ERROR): (\w+ \([\w.]+\).*)",  # unittest
    r"\s*--- FAIL: (\S+).*",  # go test
    r"test (\S+) \.\.\. FAILED",  # cargo test
    r"\s*(?:\u2715|\u00d7|not ok \d+(?: -)?) (.+)",  # Jest, Vitest and TAP
)
FAILURE_LINE = re.compile("|".join(FAILURE_LINES))
TEST_NAME = re.compile(r"[^ \[]*(\[.*?\])?(?= - )|.*")  # before any message, though its parameters may hold a dash
COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")


class RewardPart(NamedTuple):
    """One of the numbers that make up a reward, with any judge's reason."""

    name: str
    score: float
    reason: str = ""


def describe_ending(outcome: str, reason: str) -> str:
    """Say how an episode ended, without suggesting that one which used up a limit has failed."""
    return f"used all its {reason}" if outcome == "policy_limit" and reason in LIMITS else reason


def list_reward_parts(episode: Episode) -> Iterator[RewardPart]:
    """Yield each attempt's and each step's reward where there are several, each turn's, and each named score."""
    attempts = len(episode.attempt_rewards)
    if episode.task_reward is not None and episode.task_reward != episode.reward:
        yield RewardPart("task reward", episode.task_reward)
    if attempts > 1:
        yield from (RewardPart(f"attempt {number}", score) for number, score in enumerate(episode.attempt_rewards, 1))
    if len(episode.instructions) > 1:
        yield from map(RewardPart, _name_graded_steps(episode), episode.step_rewards)
    for number, score in enumerate(episode.turn_rewards, 1):
        if score:
            yield RewardPart(f"turn {number}", score)
    for name, score in episode.named_rewards.items():
        yield RewardPart(name, score, episode.reward_reasons.get(name, ""))


def _name_graded_steps(episode: Episode) -> list[str]:
    """Name each of `step_rewards`. They are of all attempts in a row, and a min_reward can end an attempt early."""
    count = len(episode.step_rewards)
    attempts = range(1, len(episode.attempt_rewards) + 1)
    steps = range(1, len(episode.instructions) + 1)
    if len(attempts) <= 1:
        return [f"step {step}" for step in steps]
    names = [f"attempt {attempt}, step {step}" for attempt in attempts for step in steps]
    return names if len(names) == count else [f"graded step {number + 1}" for number in range(count)]


def list_failing_tests(episode: Episode) -> list[str]:
    """List the failures that the grader's output reports, each test once."""
    by_test = {}
    for line in COLOUR_CODE.sub("", episode.grader_output).splitlines():
        if match := FAILURE_LINE.fullmatch(line.rstrip()):
            failure = match[match.lastindex or 0]
            name = next(TEST_NAME.finditer(failure))[0]
            by_test[name] = failure  # pytest's summary comes last, and adds the message
    return list(by_test.values())
