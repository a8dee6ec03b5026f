"""The definition of a task: its instructions, its sandbox and its graders."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from sandgym.providers.base import ROOT_USERS, Files, Network, SandboxSpec
from sandgym.providers.egress.allowlist import normalize_allowed_hosts
from sandgym.records import Message

Split = Literal["train", "eval"]

HostGrader = Callable[..., Any]
"""A grader function. It runs on the host, so that expected answers never enter the sandbox, and is given a clean shell
in the agent's sandbox. With a Verifier, a shell in the verifier's sandbox is its second argument. In an
`answer_only` task, its one argument is the model's reply. It returns a reward, or a dict of named scores. An
`async def` awaits the shell's methods, and a plain `def` runs on a thread."""


@dataclass(frozen=True)
class Script:
    """A grader or solution in Harbor's format: a folder with `test.sh` or `solve.sh` in it.

    `files` are copied over those of the folder `base`. Inside the task folder `ignore_root`, each
    `.harborignore` of theirs leaves files out.
    """

    files: Files
    env: dict[str, str] = field(default_factory=dict)
    base: Path | None = None
    ignore_root: Path | None = None

    def __post_init__(self) -> None:
        _check_files(self)


@dataclass(frozen=True, kw_only=True)
class Healthcheck:
    """A command that must succeed before the agent starts. Failures in the first `start_seconds` do not count."""

    command: str
    interval: float = 5
    timeout: float = 30
    start_seconds: float = 0
    start_interval: float = 5
    retries: int = 3


@dataclass(frozen=True)
class Phase:
    """The user and network that the agent or the grader runs with. Unset fields take the sandbox's defaults."""

    user: str | None = None
    network: Network | None = None
    allowed_hosts: tuple[str, ...] = field(default=(), repr=False)
    """What the network `allowlist` lets through in this phase, in place of the sandbox's list."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "allowed_hosts", normalize_allowed_hosts(self.network, self.allowed_hosts))


@dataclass(frozen=True)
class Artifact:
    """A file or folder to copy from the agent's sandbox to the verifier's, without the `exclude` patterns."""

    path: str
    exclude: tuple[str, ...] = ()


@dataclass(frozen=True)
class Hook:
    """A command that runs in the agent's sandbox before its artifacts are collected."""

    command: str
    seconds: float = 60
    user: str | None = None


@dataclass(frozen=True, kw_only=True)
class Verifier:
    """A second sandbox for grading, which no agent has touched.

    A Script runs there, on the `artifacts` that the agent's sandbox holds after the `hooks`.
    """

    sandbox: SandboxSpec = field(default_factory=SandboxSpec)
    files: Files = field(default_factory=dict)
    artifacts: tuple[Artifact, ...] = ()
    hooks: tuple[Hook, ...] = ()
    healthcheck: Healthcheck | None = None
    has_tests: bool = False
    """Whether its image already holds /tests. Only the loader of task folders reads this."""

    def __post_init__(self) -> None:
        _check_files(self)


@dataclass(frozen=True, kw_only=True)
class CoPlayer:
    """A simulated user or reviewer. The run's co-player model follows `prompt`. Without a model, `script` replies.

    A script is a list of replies, or a function from the conversation so far to the next reply.
    """

    prompt: str = ""
    script: Sequence[str] | Callable[[Sequence[Message]], str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.script, str) or not (self.prompt or self.script):
            raise ValueError("a CoPlayer needs a prompt, or a script that is a list of replies or a function")


@dataclass(frozen=True, kw_only=True)
class Step:
    """One instruction of a task, with its grader.

    A `solution` that is a string is one shell command, and a tuple of commands takes a turn for each.
    Timeouts left unset take the run's defaults.
    """

    instruction: str
    grader: Script | HostGrader
    solution: Script | str | tuple[str, ...] | None = None
    agent_seconds: float | None = None
    grader_seconds: float | None = None
    files: Files = field(default_factory=dict)
    """These are uploaded to the working directory. Then `setup` runs, then the healthcheck, and then the agent."""
    setup: str | None = None
    healthcheck: Healthcheck | None = None
    min_reward: float | Mapping[str, float] | None = None
    """The episode ends at this step if it scores less. A mapping gives a minimum for each named reward."""
    acting: Phase = Phase()
    grading: Phase = Phase()
    verifier: Verifier | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.instruction, str) or not self.instruction.strip():
            raise ValueError("a Step's instruction must be some text")
        if not (callable(self.grader) or isinstance(self.grader, Script)):
            raise ValueError("a Step's grader must be a Script or a function of a shell")
        if isinstance(self.solution, list | tuple) and all(isinstance(command, str) for command in self.solution):
            object.__setattr__(self, "solution", tuple(self.solution))
        elif not isinstance(self.solution, Script | str | None):
            raise ValueError("a Step's solution must be a Script, a shell command or a tuple of commands")
        if any(seconds is not None and not seconds > 0 for seconds in (self.agent_seconds, self.grader_seconds)):
            raise ValueError("a Step's agent_seconds and grader_seconds must be more than 0")
        _check_files(self)


@dataclass(frozen=True, kw_only=True)
class Task:
    """One or more steps that share a sandbox. `files` are uploaded to the working directory before the first."""

    steps: tuple[Step, ...]
    id: str = ""
    kind: str = ""
    files: Files = field(default_factory=dict)
    sandbox: SandboxSpec = field(default_factory=SandboxSpec)
    turns: int | None = None
    """A cap on each step's turns, below the run's own."""
    reward_strategy: Literal["mean", "final"] = "mean"
    """How the rewards of the steps that were graded combine into the episode's reward."""
    healthcheck: Healthcheck | None = None
    mcp_servers: tuple[Mapping[str, Any], ...] = ()
    guard: bool = True
    """Whether to guard a Script: undo what the agent did to Python's and pytest's hooks, ignore a reward file that
    it planted, and give 0 if it evades the tests."""
    downloads: bool = True
    """Whether a failed download in a Script can be the network's fault, and not part of the task."""
    user: CoPlayer | None = None
    reviewer: CoPlayer | None = None
    split: Split | None = None
    """Keeps a task of a list to training, or to evaluation. Unset, the run's `held_out` decides."""
    repo: str = ""
    """The repository that it comes from, for `held_out_by: repo`."""
    answer_only: bool = False
    """Start no sandbox: the model replies once to each instruction, and the grader is given that text."""

    def __post_init__(self) -> None:
        if not self.steps or not all(isinstance(step, Step) for step in self.steps):
            raise ValueError("a Task needs steps=(Step(...),), with one Step or more")
        if self.turns is not None and self.turns < 1:
            raise ValueError("a Task's turns must be 1 or more")
        if not isinstance(self.sandbox, SandboxSpec):
            raise ValueError("a Task's sandbox must be a SandboxSpec")
        if self.reward_strategy not in ("mean", "final"):
            raise ValueError("a Task's reward_strategy must be mean or final")
        if not isinstance(self.id, str):
            raise ValueError("a Task's id must be text")
        if self.split not in (None, "train", "eval"):
            raise ValueError("a Task's split must be train, eval or None")
        _check_files(self)
        if self.answer_only:
            _refuse_sandbox_fields(self)
        phases = [step.acting for step in self.steps] + [step.grading for step in self.steps if not step.verifier]
        phases += [Phase(hook.user) for step in self.steps if step.verifier for hook in step.verifier.hooks]
        object.__setattr__(self, "sandbox", add_phase_requirements(self.sandbox, *phases))

    @property
    def specs(self) -> list[SandboxSpec]:
        """The specs of all the sandboxes that an episode opens: the agent's, and then any verifiers'."""
        specs = [] if self.answer_only else [self.sandbox]
        for step in self.steps:
            if step.verifier:
                specs.append(add_phase_requirements(step.verifier.sandbox, step.grading))
        return specs

    def digest(self) -> str:
        """Return a hash of what the agent is given. Tasks that share it are one task, whatever their ids."""
        file_sets = [self.files, *(step.files for step in self.steps)]
        contents = [files if isinstance(files, Path) else sorted(files.items()) for files in file_sets]
        steps = [(step.instruction, step.setup) for step in self.steps]
        sandbox = self.sandbox.image, self.sandbox.build, sorted(self.sandbox.env.items()), self.sandbox.hidden
        return hashlib.sha256(repr((steps, contents, sandbox)).encode()).hexdigest()[:16]


def add_phase_requirements(spec: SandboxSpec, *phases: Phase) -> SandboxSpec:
    """Return `spec` with the other networks and users that `phases` need, which a provider must know in advance."""
    networks = frozenset(phase.network for phase in phases if phase.network) - {spec.network}
    has_other_users = any(phase.user not in (None, *ROOT_USERS) for phase in phases)
    if not (networks or has_other_users):
        return spec
    return replace(spec, other_networks=networks, other_users=has_other_users)


def _refuse_sandbox_fields(task: Task) -> None:
    """Raise ValueError if an answer-only task sets something that only a sandbox could honour."""
    is_set = {
        "files": task.files or any(step.files for step in task.steps),
        "image": task.sandbox.has_image,
        "healthcheck": task.healthcheck or any(step.healthcheck for step in task.steps),
        "setup": any(step.setup for step in task.steps),
        "verifier": any(step.verifier for step in task.steps),
        "Script": any(isinstance(part, Script) for step in task.steps for part in (step.grader, step.solution)),
        "co-player": task.user or task.reviewer,
        "MCP server": task.mcp_servers,
    }
    for name, value in is_set.items():
        if value:
            raise ValueError(f"an answer_only Task has one reply and no sandbox, so it takes no {name}")


def _check_files(owner: Script | Verifier | Step | Task) -> None:
    """Validate `owner.files`, and turn a folder's name into a Path."""
    files: object = owner.files
    if isinstance(files, str):
        files = Path(files)
        object.__setattr__(owner, "files", files)
    if isinstance(files, Path):
        if not files.is_dir():
            raise ValueError(f"files: {files} is not a folder")
    elif not (isinstance(files, Mapping) and all(isinstance(data, str | bytes) for data in files.values())):
        raise ValueError("files must be a folder, or text or bytes by name")
