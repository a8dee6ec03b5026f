"""Running a step's grader, which is a test.sh or a function on the host, to get its reward."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pydantic import NonNegativeInt

from sandgym.envs.clock import Clock
from sandgym.envs.grading import package_cache, reward_files
from sandgym.envs.grading.blocking_shell import BlockingShell
from sandgym.envs.grading.guard.evasion import detect_evasion, watch_reward
from sandgym.envs.grading.scripts import install_script, read_script_text, script_mentions
from sandgym.envs.task import HostGrader, Script, Task
from sandgym.errors import (
    DownloadError,
    GraderException,
    GraderTimeout,
    GraderUnreachable,
    GradingError,
    PolicyLimit,
    ProviderError,
    RunError,
    SandboxError,
    first_error,
)
from sandgym.providers.base import Shell
from sandgym.utils.settings import Settings
from sandgym.utils.user_code import call_user_function, is_async, is_network_error, was_waiting_for_sandbox

REWARD_FOLDER = "/logs/verifier"
MAX_REWARD_FILE_BYTES = 2**16
MAX_OUTPUT_BYTES = 2**18  # how much of test.sh's output is read
MAX_RECORDED_CHARACTERS = 4000  # how much of that goes into the episode's record
# What a task's tests hold if they write that file. Harbor's rewardkit writes reward.json for them.
REWARD_FILE_SIGNS = {"reward.json": ("reward.json", "rewardkit"), "reward.txt": ("reward.txt",)}


class GradingConfig(Settings):
    """How a grader's results become a reward."""

    reward_key: str = "reward"
    """Which of the named numbers in a task's reward.json, or in the dict that its grader function returns, is the
    task's reward. If there is none of this name, `reward` is used, or else the only number."""
    ctrf: bool = False
    """Give partial credit: a reward below 1 rises to the share of tests that passed in /logs/verifier/ctrf.json, up to
    0.99."""
    package_cache_mb: NonNegativeInt = 512
    """The memory, in MB, for caching what graders download with pip, uv, apt and npm. 0 turns the cache off."""


@dataclass(frozen=True)
class Grade:
    """The result of grading one step: the reward, the grader's output, all its named numbers, and any cheat caught."""

    reward: float
    output: str = ""
    named: Mapping[str, float] = field(default_factory=dict)
    tampering: tuple[str, ...] = ()
    if_planted: "Grade | None" = None
    """Set if the reward came from a file that the tests never name: the grade without that file."""
    patch: str | None = None

    @staticmethod
    def for_cheat(cheat: str, output: str = "") -> "Grade":
        """Make the zero that a cheat gets."""
        return Grade(0, f"{output}\n[the guard gave 0, as {cheat}]\n".lstrip("\n"), tampering=(cheat,))

    def meets_minimum(self, least: float | Mapping[str, float] | None) -> bool:
        """Return whether this meets a step's `min_reward`. A named reward that is missing does not."""
        if isinstance(least, Mapping):
            rewards = {"reward": self.reward, **self.named}
            return all(rewards.get(name, -math.inf) >= minimum for name, minimum in least.items())
        return least is None or self.reward >= least


class Graders:
    """Runs graders, and holds the config and the caches that all of a run's gradings share."""

    def __init__(self, config: GradingConfig | None = None) -> None:
        self.config = config or GradingConfig()
        self.packages = package_cache.PackageCache(self.config.package_cache_mb)
        self.guarded_files: dict[str, bytes] = {}  # the tamper guard's copies, by digest

    async def run_tests(self, shell: Shell, task: Task, tests: Script, seconds: float, cache_key: str | None) -> Grade:
        """Upload and run test.sh, and read the reward that it wrote.

        Raises DownloadError if a failed download kept the tests from running, and GradingError if there is no reward.
        """
        if cache_key:
            await self.packages.upload(shell, cache_key)
        command = await install_script(tests, shell, "/tests/test.sh", package_cache.ENV if cache_key else None)
        if task.guard:
            command = watch_reward(command)
        # Unbuffered, or a pytest that is made to exit at once would leave no trace for the guard.
        result = await shell.exec(f"export PYTHONUNBUFFERED=1; {command}", timeout=seconds, limit=MAX_OUTPUT_BYTES)
        output = shorten_output(result.output)
        test_script = read_script_text(tests, "test.sh")
        download_failure = package_cache.find_download_failure(test_script, result.output) if task.downloads else None
        try:
            if result.timed_out:
                raise GraderTimeout(f"test.sh took more than {seconds:g} s")
            grade = await self._read_grade(shell, output, tests if task.guard else None)
        except GradingError:
            if not download_failure:
                raise
            grade = Grade(0)
        if download_failure and grade.reward <= 0:
            raise DownloadError(f"test.sh could not download what it needs: {download_failure}")
        has_reward = grade.reward > 0 or (grade.if_planted and grade.if_planted.reward > 0)
        evasion = detect_evasion(test_script, result) if task.guard and has_reward else None
        return Grade.for_cheat(evasion, output) if evasion else grade

    async def call_function(self, grader: HostGrader, seconds: float, *shells: Shell, reply: str = "") -> Grade:
        """Call a grader function on `shells`, or with none on `reply`, under a time limit.

        A plain function runs on a thread, with blocking shells.
        """
        blocking_shells = [] if is_async(grader) else [BlockingShell(shell) for shell in shells]
        arguments: Sequence[object] = blocking_shells or shells or (reply,)
        try:
            try:
                async with Clock().running(seconds):
                    result = await call_user_function(grader, *arguments)
            finally:
                for shell in blocking_shells:
                    shell.close()
        except PolicyLimit as timeout:
            if was_waiting_for_sandbox(timeout) or any(shell.was_cut_off for shell in blocking_shells):
                raise GraderTimeout(f"the grader took more than {seconds:g} s") from None
            raise GraderUnreachable(f"the grader took more than {seconds:g} s, and was not in the sandbox") from None
        except Exception as failure:
            raise _classify_exception(first_error(failure)) from failure
        if isinstance(result, Grade):
            return result
        if not isinstance(result, Mapping):
            return Grade(reward_files.require_finite(result, "the grader's result"))
        named = {
            str(name): reward_files.require_finite(value, f"the grader's {name}") for name, value in result.items()
        }
        return Grade(reward_files.choose_reward(named, self.config.reward_key, "the grader's result"), named=named)

    async def _read_grade(self, shell: Shell, output: str, guarded_tests: Script | None) -> Grade:
        """Read reward.json, or else reward.txt, and add any partial credit from ctrf.json.

        If `guarded_tests` name only the other file, the code under test may have planted this one. The grade's
        `if_planted` is then set, and `Controls` decides which of the two stands.
        """
        for name in REWARD_FILE_SIGNS:
            grade = await self._read_reward_file(shell, name, output)
            if grade is None:
                continue
            [other_name] = REWARD_FILE_SIGNS.keys() - {name}
            if not (guarded_tests and _names_only_one_file(guarded_tests, other_name, name)):
                return grade
            finding = f"the code under test wrote {name}"
            without_it = await self._read_reward_file(shell, other_name, output) or Grade(0, output)
            output = f"{output}\n[the guard ignored {name}, which the tests do not write]\n"
            return replace(grade, if_planted=replace(without_it, output=output, tampering=(finding,)))
        ending = f"; its output ended: {output.strip()[-200:]}" if output.strip() else ""
        raise GradingError(f"test.sh wrote no {REWARD_FOLDER}/reward.txt{ending}")

    async def _read_reward_file(self, shell: Shell, name: str, output: str) -> Grade | None:
        data = await shell.download(f"{REWARD_FOLDER}/{name}", limit=MAX_REWARD_FILE_BYTES)
        if data is None:
            return None
        named = {}
        if name == "reward.json":
            named = reward_files.parse_named_rewards(data)
            reward = reward_files.choose_reward(named, self.config.reward_key)
        else:
            reward = reward_files.parse_text_reward(data)
        if self.config.ctrf and reward < 1:
            report = await shell.download(f"{REWARD_FOLDER}/ctrf.json")
            if report:
                reward = max(reward, reward_files.parse_ctrf_pass_rate(report))
        return Grade(reward, output, named)


def shorten_output(output: str) -> str:
    """Cut the middle out of output that is too long for an episode's record."""
    if len(output) <= MAX_RECORDED_CHARACTERS:
        return output
    half = MAX_RECORDED_CHARACTERS // 2
    return f"{output[:half]}\n[... cut ...]\n{output[-half:]}"


def _names_only_one_file(tests: Script, named_file: str, other_file: str) -> bool:
    """Return whether the tests mention the reward file `named_file`, and never `other_file`."""
    names_other = script_mentions(tests, REWARD_FILE_SIGNS[other_file])
    return not names_other and script_mentions(tests, REWARD_FILE_SIGNS[named_file])


def _classify_exception(error: Exception) -> Exception:
    """Choose the error to raise for a grader function's exception, which decides who may be blamed."""
    if isinstance(error, ProviderError | RunError | GradingError):
        return error
    message = f"the grader raised {type(error).__name__}: {error}"
    if isinstance(error, SandboxError):
        return GradingError(message)
    if was_waiting_for_sandbox(error):  # under a timeout of the grader's own
        return GraderTimeout(message)
    return GraderUnreachable(message) if is_network_error(error) else GraderException(message)
