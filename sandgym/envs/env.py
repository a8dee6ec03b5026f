"""A task in a live sandbox: reset, step, grade."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from typing import Self

from sandgym.envs import coplayers
from sandgym.envs.clock import Clock
from sandgym.envs.grading.artifacts import download_artifacts
from sandgym.envs.grading.graders import Grade, Graders
from sandgym.envs.grading.guard.tamper_guard import RUNS_PYTHON, TamperGuard
from sandgym.envs.grading.scripts import prepare_solution, read_script_text
from sandgym.envs.limits import Limits
from sandgym.envs.phases import PhaseSwitcher, run_task_command, start_sandbox, wait_until_healthy
from sandgym.envs.task import Artifact, Phase, Script, Step, Task, Verifier, add_phase_requirements
from sandgym.envs.terminal import RAW_OUTPUT_BYTES, make_observation
from sandgym.envs.workdir_diff import FileContents, format_diff, predict_workdir, read_workdir
from sandgym.errors import GradingError, PolicyLimit, ProviderError, SandboxError, as_provider_error
from sandgym.providers.base import Capabilities, Provider, Sandbox, SandboxSpec, Shell, Snapshot
from sandgym.providers.images.dockerfile import base_images
from sandgym.records import Turn
from sandgym.utils.text import read_text


@dataclass(frozen=True)
class EnvSnapshot:
    """The saved state of an episode in its first step, from which branches and later attempts start."""

    snapshot: Snapshot
    guard: TamperGuard | None
    turns: tuple[Turn, ...]
    seconds_left: float
    starting_files: FileContents | None


class Env:
    """One episode's environment: it runs the agent's commands, enforces its limits, records its turns and grades it.

    `reset` or `restore` opens the sandbox, and leaving the `async with` block closes it.
    """

    sandbox: Sandbox

    def __init__(
        self,
        task: Task,
        provider: Provider,
        limits: Limits,
        graders: Graders | None = None,
        reply_function: coplayers.ReplyFunction | None = None,
    ) -> None:
        self.task = task
        self.limits = limits
        self.clock = Clock()
        self.turns: list[Turn] = []
        self.tampering: list[str] = []  # what the guard has undone or caught
        self.attempt = 0
        self.step_number = 0
        self.latest_reply: Callable[[], int | None] = lambda: None  # gives the trajectory segment that a turn follows
        self._provider = provider
        self._graders = graders or Graders()
        self._reply_function = reply_function
        self._stack = AsyncExitStack()
        self._sandboxes_with_allowlists: list[Sandbox] = []
        self._guard: TamperGuard | None = None
        self._artifacts: dict[str, bytes] | None = None  # for a separate verifier, once they are collected
        self._starting_files: FileContents | None = None  # of the current step, once they are noted
        self._first_turn = 0  # the index in `turns` at which the current step began
        self._turns_to_replay: deque[Turn] = deque()  # those taken before the snapshot that was restored

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """End the sandbox."""
        await self._stack.aclose()

    @property
    def current_step(self) -> Step:
        """The step of the task that is in progress."""
        return self.task.steps[self.step_number]

    @property
    def instruction(self) -> str:
        """The current step's instruction."""
        return self.current_step.instruction

    @property
    def turns_left(self) -> int:
        """How many more turns the agent may take in the current step."""
        return self.limits.turns_for(self.task) - (len(self.turns) - self._first_turn)

    @property
    def has_acted(self) -> bool:
        """Whether the agent has taken a turn in this attempt's sandbox."""
        return bool(self.turns) and self.turns[-1].attempt == self.attempt

    @property
    def capabilities(self) -> Capabilities:
        """What the provider enforces for this task."""
        return self._provider.capabilities(self.task.sandbox)

    @property
    def has_user(self) -> bool:
        """Whether the task has a simulated user to `ask`."""
        return self.task.user is not None

    @property
    def refused_hosts(self) -> tuple[str, ...]:
        """Each `host:port` that an allowlist has refused to any of the episode's sandboxes."""
        return tuple(dict.fromkeys(host for box in self._sandboxes_with_allowlists for host in box.refused_hosts))

    async def save(self, keeper: AsyncExitStack) -> EnvSnapshot | None:
        """Take a snapshot that lasts until `keeper` closes. Returns None if the sandbox cannot be saved as it is."""
        if self.step_number > 0 or not self.capabilities.snapshots:
            return None
        snapshot = await self.sandbox.snapshot()
        if not snapshot:
            return None
        keeper.push_async_callback(snapshot.close)
        return EnvSnapshot(snapshot, self._guard, tuple(self.turns), self.clock.seconds_left, self._starting_files)

    async def restore(self, saved: EnvSnapshot) -> None:
        """Start a sandbox from a snapshot. The agent's next turns replay the saved ones, and run nothing."""
        await self._stack.aclose()
        self.step_number = 0
        self._artifacts = None
        self._first_turn = len(self.turns)
        self._guard = saved.guard
        self._starting_files = saved.starting_files
        self._turns_to_replay = deque(saved.turns)
        self.sandbox = await self._stack.enter_async_context(saved.snapshot.open())
        self._watch_refusals(self.sandbox, self.task.sandbox)
        self._phases = PhaseSwitcher(self.sandbox, self.task.sandbox, self.current_step.acting.user)
        await self._phases.switch(self.current_step.acting)

    async def reset(self) -> str:
        """Start a fresh sandbox at the first step, and return its instruction."""
        await self._stack.aclose()
        task = self.task
        self._guard = None
        self.sandbox = await self._stack.enter_async_context(
            start_sandbox(self._provider, task.sandbox, task.files, task.healthcheck)
        )
        self._watch_refusals(self.sandbox, task.sandbox)
        self._phases = PhaseSwitcher(self.sandbox, task.sandbox)
        with as_provider_error():
            await self.begin_step(0)
            if _needs_tamper_guard(task):
                # The guard lists files as the default user, who also lists them again before grading.
                await self._phases.switch(replace(self.current_step.acting, user=None))
                self._guard = await TamperGuard.snapshot(self.sandbox, self._graders.guarded_files)
                await self._phases.switch(self.current_step.acting)
        return self.instruction

    async def begin_step(self, index: int, *, prepare: bool = True) -> None:
        """Go to a step, and upload its files. With `prepare`, also run its setup and its healthcheck.

        Raises SandboxError if either fails, which bad work in an earlier step can cause.
        """
        self.step_number = index
        self._artifacts = None
        self._starting_files = None
        self._first_turn = len(self.turns)
        step = self.current_step
        await self._phases.switch(Phase(step.acting.user))
        if step.files:
            await self.sandbox.upload(step.files, self.sandbox.workdir)
        if prepare:
            if step.setup:
                failure = await run_task_command(self.sandbox, step.setup, self.task.sandbox.build_seconds)
                if failure:
                    raise SandboxError(f"the step's setup failed with {failure}")
            await wait_until_healthy(self.sandbox, step.healthcheck)
        await self._phases.switch(step.acting)

    async def step(self, action: str, *, seconds: float | None = None) -> Turn:
        """Run a shell command, for `seconds` at most. Raises PolicyLimit when turns or time run out."""
        self._check_budget()
        if self._turns_to_replay:
            return self.record(self._turns_to_replay.popleft())
        seconds = seconds or self.limits.command_seconds
        timeout = min(seconds, self.clock.seconds_left)
        limit = self.limits.observation_bytes
        try:
            result = await self.sandbox.exec(action, timeout=timeout, limit=max(limit, RAW_OUTPUT_BYTES))
        except SandboxError as error:
            self.record(Turn(action, f"[{error}]", None))
            raise
        note = f"\n[timed out after {timeout:.3g} s]" if result.timed_out else ""
        turn = self.record(Turn(action, await make_observation(result.output, limit) + note, result.exit_code))
        if result.timed_out and timeout < seconds:
            raise PolicyLimit("time")
        return turn

    def note(self, observation: str, action: str | None = None) -> Turn:
        """Spend a turn on which no command runs: a reply with no action in it, or a submission."""
        self._check_budget()
        if self._turns_to_replay:
            return self.record(self._turns_to_replay.popleft())
        return self.record(Turn(action, observation, None))

    async def ask(self, question: str) -> Turn:
        """Spend a turn on a question to the task's user."""
        self._check_budget()
        answer = "There is nobody to ask."
        if self.task.user and not self._turns_to_replay:
            with self.clock.paused("coplayers"):
                answer = await coplayers.ask_user(
                    self.task.user, self._reply_function, self.instruction, self.turns[self._first_turn :], question
                )
        return self.note(answer, f"{coplayers.ASK} {question}")

    async def submit(self) -> Turn | None:
        """Spend a turn on submitting the work. Returns None if it is accepted, or the turn with the objection."""
        self._check_budget()
        objection = None
        if self.task.reviewer and not self._turns_to_replay:
            with self.clock.paused("coplayers"):
                objection = await coplayers.request_review(
                    self.task.reviewer, self._reply_function, self.instruction, self.turns[self._first_turn :]
                )
        turn = self.note(objection or "", coplayers.SUBMIT)
        return turn if turn.observation else None

    def record(self, turn: Turn) -> Turn:
        """Append a turn, marked with the current attempt, step and model reply, and return it."""
        self.turns.append(replace(turn, attempt=self.attempt, step=self.step_number, reply=self.latest_reply()))
        return self.turns[-1]

    def make_sandbox_error(self, message: str) -> Exception:
        """Return a SandboxError if the agent has acted and so may be to blame, or else a ProviderError."""
        return SandboxError(message) if self.has_acted else ProviderError(message)

    async def prepare_solution(self) -> tuple[str, ...]:
        """Upload the files of the current step's solution, and return its commands. With no solution there are none."""
        solution = self.current_step.solution
        return () if solution is None else await prepare_solution(solution, self.sandbox)

    async def run_solution(self) -> None:
        """Run the current step's solution at no cost in turns. If it fails, the grading shows what follows."""
        with suppress(SandboxError, PolicyLimit):
            for command in await self.prepare_solution():
                await self.sandbox.exec(command, timeout=self.limits.grader_seconds)

    async def note_starting_files(self) -> None:
        """Read the working directory before the agent begins a step, for `describe_changes`."""
        if not self.capabilities.streams or self._turns_to_replay:
            return
        predicted = await predict_workdir(self.task) if self.step_number == 0 else None
        self._starting_files = await read_workdir(self.sandbox) if predicted is None else predicted

    async def describe_changes(self) -> str | None:
        """Return a diff of the working directory since `note_starting_files`, or None if it is unknown."""
        if self._starting_files is None:
            return None
        files = await read_workdir(self.sandbox)
        return None if files is None else await asyncio.to_thread(format_diff, self._starting_files, files)

    async def grade(self, *, fill_cache: bool = False) -> Grade:
        """Grade the current step, which may be done again. With `fill_cache`, keep what its grader downloads.

        Raises GradingError if there is no finite reward. A ProviderError passes through: the agent never causes one.
        """
        step = self.current_step
        seconds = step.grader_seconds or self.limits.grader_seconds
        guard_note = ""
        try:
            async with AsyncExitStack() as stack:
                if step.verifier:
                    shells = await self._open_verifier_shells(step.verifier, stack)
                else:
                    await self._phases.switch_network(step.grading)
                    shells = [await stack.enter_async_context(self.sandbox.grading())]
                    guard_note = await self._undo_tampering(shells[0])
                    if step.grading.user:
                        await shells[0].become(step.grading.user)
                if isinstance(step.grader, Script):
                    cache_key = self.package_cache_key(self.step_number)
                    grade = await self._graders.run_tests(shells[0], self.task, step.grader, seconds, cache_key)
                    if cache_key and fill_cache:
                        await self._graders.packages.save(shells[0], cache_key)
                else:
                    grade = await self._graders.call_function(step.grader, seconds, *shells)
        except SandboxError as error:
            raise GradingError(str(error)) from error
        return replace(grade, output=guard_note + grade.output)

    async def _undo_tampering(self, shell: Shell) -> str:
        """Have the guard restore what the agent changed. Returns a line for the grader's output, if it did."""
        paths = await self._guard.restore(shell, self.task, _read_test_script(self.current_step)) if self._guard else []
        if not paths:
            return ""
        finding = f"the guard undid the agent's changes to {', '.join(paths):.500}"
        self.tampering.append(finding)
        return f"[{finding}]\n"

    def package_cache_key(self, index: int) -> str | None:
        """Return the cache key for the packages that a step's grader downloads, or None if it downloads none."""
        step = self.task.steps[index]
        spec = step.verifier.sandbox if step.verifier else self.task.sandbox
        if not self.task.downloads or (step.grading.network or spec.network) == "no-network":
            return None
        base_image = spec.image or ""
        if not base_image and spec.build:
            base_image = " ".join(base_images(read_text(spec.build / "Dockerfile")))
        return self._graders.packages.make_key(_read_test_script(step), base_image)

    async def _open_verifier_shells(self, verifier: Verifier, stack: AsyncExitStack) -> list[Shell]:
        """Start the verifier's sandbox, and return the shells that the grader gets.

        A Script gets the verifier's shell, with the agent's artifacts in place. A function gets a shell in the
        agent's sandbox, and then the verifier's.
        """
        step = self.current_step
        shells: list[Shell] = []
        if self._artifacts is None:
            self._artifacts = await self._collect_artifacts(verifier)
        if not isinstance(step.grader, Script):
            shells.append(await stack.enter_async_context(self.sandbox.grading()))
        spec = add_phase_requirements(verifier.sandbox, step.grading)
        verifier_sandbox = await stack.enter_async_context(
            start_sandbox(self._provider, spec, verifier.files, verifier.healthcheck)
        )
        self._watch_refusals(verifier_sandbox, spec)
        if self._artifacts:
            await verifier_sandbox.upload(self._artifacts, "/")
        await PhaseSwitcher(verifier_sandbox, spec).switch(step.grading)
        return [*shells, verifier_sandbox]

    async def _collect_artifacts(self, verifier: Verifier) -> dict[str, bytes]:
        """Run the verifier's hooks, and download the files that a Script grades. A function fetches its own."""
        step = self.current_step
        for hook in verifier.hooks:
            await self._phases.switch(replace(step.acting, user=hook.user))
            await run_task_command(self.sandbox, hook.command, hook.seconds)
        if not isinstance(step.grader, Script):
            return {}
        async with self.sandbox.grading() as shell:
            artifacts = await download_artifacts(shell, [*verifier.artifacts, Artifact("/logs/artifacts")])
        if self.step_number == len(self.task.steps) - 1:
            await self._stack.aclose()  # nothing needs the agent's sandbox any more
        return artifacts

    def _watch_refusals(self, sandbox: Sandbox, spec: SandboxSpec) -> None:
        if "allowlist" in spec.networks:
            self._sandboxes_with_allowlists.append(sandbox)

    def _check_budget(self) -> None:
        if self.turns_left <= 0:
            raise PolicyLimit("turns")
        if self.clock.seconds_left <= 0:
            raise PolicyLimit("time")


def _needs_tamper_guard(task: Task) -> bool:
    """Return whether the guard is on, and some step's test.sh runs Python in the agent's own sandbox."""
    return task.guard and any(RUNS_PYTHON.search(_read_test_script(step)) for step in task.steps if not step.verifier)


def _read_test_script(step: Step) -> str:
    """Return the text of the step's test.sh, or "" if its grader is a function."""
    return read_script_text(step.grader, "test.sh") if isinstance(step.grader, Script) else ""
