"""Reading a Harbor task folder."""

import os
import re
import stat
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sandgym.envs.datasets.harbor_toml import (
    AgentTable,
    EnvironmentTable,
    HealthcheckTable,
    StepTable,
    get_default_step,
    read_toml,
)
from sandgym.envs.task import Artifact, CoPlayer, Healthcheck, Hook, Phase, Script, Step, Task, Verifier
from sandgym.errors import ConfigError
from sandgym.providers.base import Files, SandboxSpec
from sandgym.utils.redaction import is_secret, register_host_value, register_secret
from sandgym.utils.text import read_text

CANARY = re.compile(r"\A(?:[ \t]*(?:#|<!--)[^\n]*canary[^\n]*\n\s*)+", re.IGNORECASE)
HOST_VARIABLE = re.compile(r"\$\{(\w+)(?::-(.*))?\}", re.DOTALL)
COMPOSE_FILES = "docker-compose.yaml", "docker-compose.yml"
OPTIONAL_NAMES = "environment", "environment/Dockerfile", "environment/docker-compose.yaml", "solution/solve.sh"
# Files reach the working directory byte for byte, so setup.sh loses any BOM and carriage returns in the sandbox.
RUN_SETUP = r"""bash -c "$(sed '1s/^\xef\xbb\xbf//; s/\r$//' setup.sh)" "$PWD/setup.sh" """


def is_task(folder: Path) -> bool:
    """Return whether `folder` is meant as a task, even one that will fail to load."""
    has_task_file = os.path.lexists(f"{folder}/task.toml") or os.path.lexists(f"{folder}/instruction.md")
    return has_task_file or _find_near_name(folder, "task.toml") is not None


def load_task(folder: Path, task_id: str, host_env: Collection[str], warn: Callable[[str], None]) -> Task:
    """Load a task folder. `host_env` names the host's variables that `${NAME}` may read."""
    return _TaskFolder(folder, host_env, warn).build_task(task_id)


class _TaskFolder:
    """Turns one folder's task.toml and files into a Task.

    In its methods, `prefix` is the folder of a step, as in "steps/build/", or "" for a task with no steps.
    """

    def __init__(self, folder: Path, host_env: Collection[str], warn: Callable[[str], None]) -> None:
        self._given_path = folder  # for messages
        self._root = Path(os.path.realpath(folder))
        self._host_env = host_env
        self._warn = warn
        self._config = read_toml(self._require_file("task.toml", "it holds the task's settings, and may be empty"))
        if self._find(".harborignore"):
            warn("as in Harbor, .harborignore has no effect at a task's top; put it in tests/ or solution/")
        for name in OPTIONAL_NAMES:
            near_name = _find_near_name(self._root, name)
            if near_name:
                warn(f"{near_name} is not read as {name}; rename it, if that is what it is")
        unknown_keys = sorted(set(self._config.list_unknown_keys()))
        if unknown_keys:
            warn(f"unknown keys in task.toml have no effect: {', '.join(unknown_keys)}")

    def build_task(self, task_id: str) -> Task:
        """Build the task. Raises a ConfigError that names the file at fault."""
        config = self._config
        extras = config.metadata.sandgym
        spec, files = self._build_sandbox(config.environment, "environment")
        return Task(
            id=task_id,
            kind=task_id,
            steps=tuple(self._build_step(step) for step in config.steps or [get_default_step()]),
            files=files,
            sandbox=spec,
            reward_strategy=config.multi_step_reward_strategy,
            healthcheck=_build_healthcheck(config.environment.healthcheck),
            mcp_servers=config.environment.mcp_servers,
            guard=extras.guard,
            downloads=extras.downloads,
            user=CoPlayer(**dict(extras.user)) if extras.user else None,
            reviewer=CoPlayer(**dict(extras.reviewer)) if extras.reviewer else None,
        )

    def _build_step(self, step: StepTable) -> Step:
        config = self._config
        prefix = f"steps/{step.name}/" if step.name else ""
        instruction = self._read_instruction(prefix)
        verifier = self._build_verifier(step, prefix)
        workdir = self._find(f"{prefix}workdir", folder=True) if prefix else None
        return Step(
            instruction=instruction,
            grader=self._build_grader(step, prefix, tests_in_image=bool(verifier and verifier.has_tests)),
            solution=self._build_solution(prefix),
            agent_seconds=step.agent.timeout_sec or config.agent.timeout_sec,
            # Harbor's steps do not inherit the verifier's timeout.
            grader_seconds=step.verifier.timeout_sec if prefix else config.verifier.timeout_sec,
            files=workdir or {},
            setup=RUN_SETUP if workdir and self._find(f"{prefix}workdir/setup.sh") else None,
            healthcheck=_build_healthcheck(step.healthcheck),
            min_reward=step.min_reward,
            acting=_build_phase(step.agent, config.agent),
            grading=_build_phase(step.verifier, config.verifier),
            verifier=verifier,
        )

    def _read_instruction(self, prefix: str) -> str:
        for name in ("trajectory.json", f"{prefix}trajectory.json"):
            if self._find(name):
                raise ConfigError(f"{self._given_path / name}: no agent here can go on from an earlier conversation")
        path = self._require_file(f"{prefix}instruction.md", "it is the prompt")
        instruction = CANARY.sub("", read_text(path)).strip()
        if not instruction:
            raise ConfigError(f"{path}: the instruction is empty")
        skills_dir = self._config.environment.skills_dir
        if skills_dir:
            instruction += f"\n\nSkills that may help are in {skills_dir}, each a folder with a SKILL.md."
        return instruction

    def _build_grader(self, step: StepTable, prefix: str, *, tests_in_image: bool) -> Script:
        """Build the step's test script. A step's tests/ is copied over the task's, and either may hold test.sh."""
        env = self._expand_variables(self._config.verifier.env | step.verifier.env, "verifier")
        if tests_in_image:
            return Script({}, env)
        if not (prefix and self._find("tests/test.sh")):
            self._require_file(f"{prefix}tests/test.sh", "it grades the task, into /logs/verifier/reward.txt")
        step_tests = self._find(f"{prefix}tests", folder=True) if prefix else None
        task_tests = self._find("tests", folder=True)
        if step_tests:
            return Script(step_tests, env, task_tests, self._root)
        return Script(self._root / "tests", env, None, self._root)

    def _build_solution(self, prefix: str) -> Script | None:
        script = self._find(f"{prefix}solution/solve.sh")
        if not script and prefix:
            script = self._find("solution/solve.sh")
        if not script:
            return None
        try:
            env = self._expand_variables(self._config.solution.env, "solution")
        except ConfigError as error:  # only the oracle needs it
            self._warn(f"the solution is left out: {str(error).partition('task.toml: ')[2]}")
            return None
        return Script(script.parent, env, None, self._root)

    def _build_verifier(self, step: StepTable, prefix: str) -> Verifier | None:
        """Build the step's separate verifier, or return None if it is graded in the agent's sandbox."""
        config = self._config
        if (step.verifier.mode or config.verifier.mode) != "separate":
            return None
        artifacts = (*config.artifacts, *step.artifacts)
        hooks = (*config.verifier.collect, *step.verifier.collect)
        sidecars = ({artifact.service for artifact in artifacts} | {hook.service for hook in hooks}) - {"main"}
        if sidecars:
            raise self._toml_error(f"artifacts and verifier.collect reach only the service main, not {min(sidecars)}")
        image, tests_folder = self._choose_verifier_image(step, prefix)
        table = step.verifier.environment or config.verifier.environment or config.environment
        table = table.model_copy(update={"docker_image": image})
        spec, files = self._build_sandbox(table, tests_folder or "environment")
        return Verifier(
            sandbox=replace(spec, keep_processes=True),
            files={} if tests_folder else files,
            artifacts=tuple(Artifact(artifact.source, artifact.exclude) for artifact in artifacts),
            hooks=tuple(Hook(hook.command, hook.timeout_sec, hook.user) for hook in hooks),
            healthcheck=_build_healthcheck(table.healthcheck),
            has_tests=tests_folder is not None,
        )

    def _choose_verifier_image(self, step: StepTable, prefix: str) -> tuple[str | None, str | None]:
        """Return the verifier's `docker_image`, and the tests folder that stands for its environment/.

        The step's own image or Dockerfile comes first, and then the task's verifier's. With neither, the verifier
        uses the agent's image, and the folder is None.
        """
        candidates = (step.verifier.environment, f"{prefix}tests"), (self._config.verifier.environment, "tests")
        for environment, tests_folder in candidates:
            image = environment.docker_image if environment else None
            if image or any(self._find(f"{tests_folder}/{name}") for name in ("Dockerfile", *COMPOSE_FILES)):
                return image, tests_folder
        return self._config.environment.docker_image, None

    def _build_sandbox(self, table: EnvironmentTable, folder_name: str) -> tuple[SandboxSpec, Files]:
        """Return the sandbox that a table and a folder describe, and the files for its working directory."""
        folder = self._find(folder_name, folder=True)
        build = folder if folder and self._find(f"{folder_name}/Dockerfile") else None
        compose = self._find_compose_file(folder_name) if folder else None
        has_image = bool(table.docker_image or build or compose)
        is_online = has_image if table.allow_internet is None else table.allow_internet
        spec = SandboxSpec(
            image=table.docker_image,
            build=None if table.docker_image else build,
            build_seconds=table.build_timeout_sec,
            compose=compose,
            keep_processes=self._config.metadata.sandgym.keep_processes,
            provider=self._config.metadata.sandgym.provider,
            workdir=table.workdir,
            env=self._expand_variables(table.env, "environment"),
            network=table.network_mode or ("public" if is_online else "no-network"),
            allowed_hosts=table.allowed_hosts,
            cpus=table.cpus,
            memory_mb=table.memory_mb or table.memory or SandboxSpec.memory_mb,
            storage_mb=table.storage_mb or table.storage or SandboxSpec.storage_mb,
            hidden=(self._root,),
        )
        files: Files = folder if folder and not (build or compose) else {}
        return spec, files

    def _expand_variables(self, env: Mapping[str, str], table_name: str) -> dict[str, str]:
        """Replace each value of the form `${NAME}` or `${NAME:-fallback}`, reading only allowed host variables."""
        expanded = dict(env)
        for key, value in env.items():
            if match := HOST_VARIABLE.fullmatch(value):
                name, fallback = match.groups()
                is_allowed = name in self._host_env
                replacement = os.environ.get(name, fallback) if is_allowed else fallback
                if replacement is None:
                    reason = "which is not set" if is_allowed else f"which needs host_env=[{name}]"
                    raise self._toml_error(f"{table_name}.env asks for the host's {name}, {reason}")
                if is_allowed and name in os.environ:
                    register_host_value(replacement)
                    if is_secret(name, replacement):
                        register_secret(replacement)
                expanded[key] = replacement
        return expanded

    def _find_compose_file(self, folder_name: str) -> Path | None:
        for name in COMPOSE_FILES:
            if path := self._find(f"{folder_name}/{name}"):
                return path
        return None

    def _find(self, name: str, *, folder: bool = False) -> Path | None:
        """Return the path of one of the task's files or folders, or None if it is not there.

        A link out of the task is refused, since it could read any file on the host.
        """
        try:
            mode = os.lstat(f"{self._root}/{name}").st_mode
        except (FileNotFoundError, NotADirectoryError):
            return None
        path = self._root / name
        parent_name = name.rpartition("/")[0]
        if parent_name:
            self._find(parent_name, folder=True)  # which could be a link too
        if stat.S_ISLNK(mode):
            # A script is uploaded with only its own folder, so it may not link outside that.
            boundary = path.parent.resolve() if name.endswith(".sh") else self._root
            if not (path.exists() and path.resolve().is_relative_to(boundary)):
                raise ConfigError(
                    f"{self._given_path / name}: a link that leads out of its folder is refused; copy the file"
                )
            mode = path.stat().st_mode
        has_expected_type = stat.S_ISDIR(mode) if folder else stat.S_ISREG(mode)
        if not has_expected_type:
            raise ConfigError(f"{self._given_path / name}: expected a {'folder' if folder else 'regular file'}")
        return path

    def _require_file(self, name: str, purpose: str) -> Path:
        if not self._find(name):
            near_name = _find_near_name(self._root, name)
            advice = f"is it {near_name}? Rename that" if near_name else purpose
            raise ConfigError(f"{self._given_path / name}: missing; {advice}")
        return self._given_path / name

    def _toml_error(self, message: str) -> ConfigError:
        return ConfigError(f"{self._given_path / 'task.toml'}: {message}")


def _find_near_name(root: Path, name: str) -> str | None:
    """If the path `name` is missing, find one that differs only in case, a plural, or the .txt that an editor adds."""

    def normalize(part: str) -> str:
        return re.sub(r"s(?=\.|$)", "", part.lower().removesuffix(".txt"))

    if os.path.lexists(f"{root}/{name}"):
        return None
    found = ""
    with suppress(OSError, StopIteration):
        for part in name.split("/"):
            entries = os.listdir(f"{root}/{found}")
            found += (part if part in entries else next(e for e in entries if normalize(e) == normalize(part))) + "/"
        return found.rstrip("/")
    return None


def _build_phase(step_table: AgentTable, task_table: AgentTable) -> Phase:
    network_table = step_table if step_table.network_mode else task_table
    return Phase(step_table.user or task_table.user, network_table.network_mode, network_table.allowed_hosts)


def _build_healthcheck(table: HealthcheckTable | None) -> Healthcheck | None:
    if not table:
        return None
    return Healthcheck(
        command=table.command,
        interval=table.interval_sec,
        timeout=table.timeout_sec,
        start_seconds=table.start_period_sec,
        start_interval=table.start_interval_sec,
        retries=table.retries,
    )
