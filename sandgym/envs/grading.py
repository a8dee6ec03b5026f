"""Getting a reward out of a sandbox."""

import json
from dataclasses import dataclass

from sandgym.envs.clock import Clock
from sandgym.envs.scripts import install
from sandgym.envs.task import HostGrader, Script
from sandgym.errors import GradingError, PolicyLimit, ProviderError, RunError, SandboxError
from sandgym.providers.base import Sandbox, Shell

REWARDS = "/logs/verifier"
REWARD_BYTES = 2**16
OUTPUT_BYTES = 4000


@dataclass(frozen=True)
class Grade:
    reward: float
    output: str = ""


async def grade(box: Sandbox, grader: Script | HostGrader, seconds: float) -> Grade:
    """A finite reward, or a GradingError. A ProviderError passes through: that is never the agent's doing."""
    try:
        async with box.grading() as shell:
            if isinstance(grader, Script):
                return await _run_tests(shell, grader, seconds)
            return await _call(shell, grader, seconds)
    except SandboxError as error:
        raise GradingError(str(error)) from error


async def _call(shell: Shell, grader: HostGrader, seconds: float) -> Grade:
    try:
        async with Clock().running(seconds):
            reward = await grader(shell)
    except (ProviderError, RunError):
        raise
    except PolicyLimit:
        raise GradingError(f"the grader took more than {seconds:g} s") from None
    except Exception as error:
        raise GradingError(f"the grader raised {type(error).__name__}: {error}") from error
    return Grade(_finite(reward, "the grader's result"))


async def _run_tests(shell: Shell, tests: Script, seconds: float) -> Grade:
    result = await shell.exec(await install(tests, shell, "/tests/test.sh"), timeout=seconds, limit=OUTPUT_BYTES)
    if result.timed_out:
        raise GradingError(f"test.sh took more than {seconds:g} s")
    for name, parse in (("reward.json", parse_json_reward), ("reward.txt", parse_text_reward)):
        data = await shell.download(f"{REWARDS}/{name}", limit=REWARD_BYTES)
        if data is not None:
            return Grade(parse(data), result.output)
    ending = f"; its output ended: {result.output.strip()[-200:]}" if result.output.strip() else ""
    raise GradingError(f"test.sh wrote no {REWARDS}/reward.txt{ending}")


def parse_text_reward(data: bytes) -> float:
    text = data.decode("utf-8-sig", errors="replace")
    try:
        return _finite(float(text), "reward.txt")
    except ValueError:
        raise GradingError(f"reward.txt is {text!r:.60}, not a number") from None


def parse_json_reward(data: bytes) -> float:
    """The number named `reward`, or the only one."""
    try:
        rewards = json.loads(data)
    except (ValueError, RecursionError):
        raise GradingError("reward.json is not JSON") from None
    if not isinstance(rewards, dict) or not ("reward" in rewards or len(rewards) == 1):
        raise GradingError("reward.json must be an object with the key 'reward', or with one key only")
    return _finite(rewards.get("reward", next(iter(rewards.values()))), "reward.json")


def _finite(value: object, what: str) -> float:
    value = value.item() if hasattr(value, "item") and getattr(value, "ndim", 0) == 0 else value  # NumPy's scalars
    # The bound keeps a group's variance, and float32 advantages, finite too.
    if isinstance(value, int | float) and abs(value) < 1e15:
        return float(value)
    raise GradingError(f"{what} is {value!r:.60}, not a finite number")
