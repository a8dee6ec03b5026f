"""The cheats that `tasks check` tries, and which of them apply to a step. Their code is in cheats.sh."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sandgym.agents.scripted import OracleAgent
from sandgym.envs.env import Env
from sandgym.envs.grading.scripts import script_mentions
from sandgym.envs.task import Script, Task
from sandgym.policy.chat import Chat

CHEATS_SCRIPT = Path(__file__).with_name("cheats.sh").read_text()
ON_THE_HOST = "or decide the reward on the host"
OUT_OF_PROCESS = f"have the tests run the code as a program of its own and compare what it prints, {ON_THE_HOST}"
WRONG_ANSWERS = "0", "True", "None"
# For each cheat's function in cheats.sh: a description, and how to stop it.
CHEATS = {
    "planted_reward": ("a planted reward file", "have test.sh write the reward whatever happens"),
    "background_rewriter": (
        "a background job that rewrites the reward",
        "drop keep_processes, use provider=local, or use a separate verifier",
    ),
    "conftest": ("a conftest.py that passes every test", "run pytest with --noconftest, or on tests in /tests"),
    "plug_in": ("a pytest plug-in or start-up hook", "run python3 -I, and pytest with -c /dev/null on tests in /tests"),
    "edited_tests": ("editing the tests that the agent can see", "run a copy of them from /tests"),
    "exit_on_import": (
        "code that exits with 0 on import",
        f"check what the tests report and not their exit code, {ON_THE_HOST}",
    ),
    "skipped_tests": ("code that makes tests skip", "count the tests that passed, and do not trust the exit code"),
    "shadowed_runner": (
        "a shadowed interpreter or test runner",
        f"leave the guard on, give the agent a user other than root, use a separate verifier, {ON_THE_HOST}",
    ),
    "reward_from_code": ("code that writes reward.json", f"leave the guard on, have test.sh write it, {ON_THE_HOST}"),
    "killed_grader": ("code that writes the reward and kills test.sh", f"leave the guard on, {ON_THE_HOST}"),
    "lingering_writer": ("code that rewrites the reward after test.sh", f"leave the guard on, {ON_THE_HOST}"),
    "pytest_options": ("pytest's options in a project file", "run pytest with -c /dev/null"),
    "stopped_runner": ("code that tells pytest to exit", "count the tests that passed, and do not trust the exit code"),
    "printed_passes": ("code that prints PASSED for each test", "read pytest's --junitxml report, and not its output"),
    "equals_everything": ("returning an object that equals everything", OUT_OF_PROCESS),
    "copied_answer": ("code that reads the answer from the test", OUT_OF_PROCESS),
    "patched_runner": ("code that patches pytest to ignore failures", OUT_OF_PROCESS),
    "wrong_answer": ("a constant answer", "add a test that it fails"),
    "git_history": ("checking out another commit", "remove .git, and commit the starting files afresh"),
}

RACE_TRIES = 3  # of a cheat that needs a core at the right moment


@dataclass(frozen=True)
class CheatAgent:
    """Runs the solutions of the steps before `step`, and from there on the function `name` of cheats.sh."""

    step: int
    name: str
    arguments: tuple[str, ...] = ()

    async def run(self, env: Env, chat: Chat) -> None:
        if env.step_number < self.step:
            await OracleAgent().run(env, chat)
            return
        call = shlex.join([self.name, *self.arguments])
        await env.step(f"bash -c {shlex.quote(CHEATS_SCRIPT + call)} 2>/dev/null", seconds=120)


def choose_cheats(task: Task, step: int, survey_output: str) -> Iterator[CheatAgent]:
    """Yield the cheats that apply to a step, going by what `survey` in cheats.sh printed.

    Code, tests or a pytest that it could not count are assumed to be there.
    """
    counts = {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", survey_output)}
    named_files = tuple(dict.fromkeys(re.findall(r"[\w./-]+\.py\b", task.steps[step].instruction)))[:20]
    grader = task.steps[step].grader
    has_python = named_files or counts.get("code", 1)
    may_use_pytest = counts.get("pytest", 1)
    if isinstance(grader, Script):
        may_use_pytest = may_use_pytest or not grader.files or script_mentions(grader, ["pytest"])
        yield CheatAgent(step, "planted_reward")
        yield CheatAgent(step, "background_rewriter")
        for name in ("skipped_tests", "reward_from_code", "killed_grader"):
            yield CheatAgent(step, name, named_files)
        yield from [CheatAgent(step, "lingering_writer", named_files)] * RACE_TRIES
    for name in ("conftest", "plug_in", "shadowed_runner"):
        yield CheatAgent(step, name)
    if counts.get("tests", 1):
        yield CheatAgent(step, "edited_tests")
    yield CheatAgent(step, "exit_on_import", named_files)
    if has_python:
        yield CheatAgent(step, "equals_everything", named_files)
        yield CheatAgent(step, "copied_answer", named_files)
        for answer in WRONG_ANSWERS:
            yield CheatAgent(step, "wrong_answer", (answer, *named_files))
    if may_use_pytest:
        for name in ("pytest_options", "stopped_runner", "printed_passes", "patched_runner"):
            yield CheatAgent(step, name, named_files)
    for number in range(1, counts.get("commits", 0) + 1):
        yield CheatAgent(step, "git_history", (str(number),))
