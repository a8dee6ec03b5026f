"""Reading a Harbor task folder."""

import logging
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, field_validator

from sandgym.envs.task import Script, Step, Task
from sandgym.errors import ConfigError
from sandgym.providers.base import Network, SandboxSpec
from sandgym.settings import Settings, read_text

log = logging.getLogger(__name__)

# Harbor settings that change what a task means and that we do not honour: a task that uses one is refused.
UNSUPPORTED = {
    "steps",
    "agent.user",
    "agent.network_mode",
    "agent.allowed_hosts",
    "verifier.user",
    "verifier.network_mode",
    "verifier.allowed_hosts",
    "verifier.environment",
    "verifier.collect",
    "environment.allowed_hosts",
    "environment.gpus",
    "environment.gpu_types",
    "environment.tpu",
    "environment.healthcheck",
    "environment.mcp_servers",
    "environment.skills_dir",
}
# Harbor settings that only describe a task, or that matter only together with one of the above.
INERT = {
    "version",
    "schema_version",
    "source",
    "task",
    "artifacts",
    "multi_step_reward_strategy",
}
CANARY = re.compile(r"\A(?:[ \t]*(?:#|<!--)[^\n]*canary[^\n]*\n\s*)+", re.IGNORECASE)


class _Table(Settings):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)


class _Agent(_Table):
    timeout_sec: PositiveFloat | None = None


class _WithEnv(_Table):
    env: dict[str, str] = Field(default_factory=dict)

    @field_validator("env")
    @classmethod
    def _no_host_variables(cls, env: dict[str, str]) -> dict[str, str]:
        """`${NAME:-fallback}` takes its fallback: a sandbox gets nothing of the host's."""
        env = {name: re.sub(r"\A\$\{\w+:-(.*)\}\Z", r"\1", value) for name, value in env.items()}
        for name, value in env.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or "\0" in value:
                raise ValueError(f"'{name}' cannot be set as a variable")
            if re.fullmatch(r"\$\{\w+\}", value):
                raise ValueError(f"{name} asks for the host's {value}, and tasks get no host variables")
        return env


class _Verifier(_WithEnv):
    timeout_sec: PositiveFloat | None = None
    environment_mode: Literal["shared"] = "shared"


class _Environment(_WithEnv):
    os: Literal["linux"] = "linux"
    docker_image: str | None = Field(default=None, pattern=r"^\w[\w./:@-]*$")
    build_timeout_sec: PositiveFloat = 600
    workdir: str | None = Field(default=None, pattern=r"^/[^\x00]*$")
    cpus: PositiveFloat | None = None
    memory_mb: PositiveInt | None = None
    storage_mb: PositiveInt | None = None
    memory: PositiveInt | None = None
    storage: PositiveInt | None = None
    network_mode: Network | None = None
    allow_internet: bool | None = None

    @field_validator("memory", "storage", mode="before")
    @classmethod
    def _megabytes(cls, size: Any) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG])I?B?", str(size).strip().upper())
        if not match:
            raise ValueError(f"expected a size such as '2G' or '512M', not {size!r}")
        return max(1, int(float(match[1]) * {"K": 1 / 1024, "M": 1, "G": 1024}[match[2]]))


class _Ours(Settings):
    """Settings that Harbor lacks. They sit in its free-form table, so that it still loads the task."""

    keep_processes: bool = False
    provider: str | None = None


class _Metadata(Settings):
    model_config = ConfigDict(extra="ignore")
    sandgym: _Ours = Field(default_factory=_Ours)


class _TaskToml(_Table):
    metadata: _Metadata = Field(default_factory=_Metadata)
    agent: _Agent = Field(default_factory=_Agent)
    verifier: _Verifier = Field(default_factory=_Verifier)
    solution: _WithEnv = Field(default_factory=_WithEnv)
    environment: _Environment = Field(default_factory=_Environment)


def is_task(folder: Path) -> bool:
    return (folder / "task.toml").exists() or (folder / "instruction.md").exists()


def load_task(folder: Path, task_id: str) -> Task:
    config = _read_config(folder / "task.toml")
    instruction = CANARY.sub("", read_text(folder / "instruction.md")).strip()
    if not instruction:
        raise ConfigError(f"{folder / 'instruction.md'}: the instruction is empty")
    if not (folder / "tests/test.sh").is_file():
        raise ConfigError(f"{folder / 'tests/test.sh'}: missing; it grades the task, into /logs/verifier/reward.txt")

    folder = folder.resolve()
    for script in (folder / "tests/test.sh", folder / "solution/solve.sh"):
        if not script.resolve().is_relative_to(script.parent.resolve()):
            raise ConfigError(
                f"{script}: a link that leads out of its folder does not reach the sandbox; copy the file"
            )
    environment = folder / "environment"
    spec = _spec(config, folder)
    is_context = spec.compose or (environment / "Dockerfile").exists()
    step = Step(
        instruction=instruction,
        grader=Script(folder / "tests", config.verifier.env),
        solution=Script(folder / "solution", config.solution.env) if (folder / "solution/solve.sh").is_file() else None,
        agent_seconds=config.agent.timeout_sec,
        grader_seconds=config.verifier.timeout_sec,
    )
    return Task(
        id=task_id,
        kind=task_id,
        steps=(step,),
        files=environment if environment.is_dir() and not is_context else {},
        sandbox=spec,
    )


def _read_config(path: Path) -> _TaskToml:
    try:
        config = _TaskToml.parse(tomllib.loads(read_text(path)), str(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}") from None
    extras = dict(_extras(config))
    if refused := [key for key, value in extras.items() if key in UNSUPPORTED and value]:
        raise ConfigError(f"{path}: not supported: {', '.join(refused)}")
    if unknown := sorted(extras.keys() - UNSUPPORTED - INERT):
        log.warning("%s: unknown keys have no effect: %s", path, ", ".join(unknown))
    return config


def _extras(table: _Table, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table:
        if isinstance(value, _Table):
            yield from _extras(value, f"{key}.")
        elif key in (table.model_extra or {}):
            yield prefix + key, value


def _spec(config: _TaskToml, folder: Path) -> SandboxSpec:
    table, environment = config.environment, folder / "environment"
    build = environment if (environment / "Dockerfile").exists() else None
    composes = (environment / f"docker-compose.{ending}" for ending in ("yaml", "yml"))
    compose = next(filter(Path.exists, composes), None)
    online = bool(table.docker_image or build or compose) if table.allow_internet is None else table.allow_internet
    return SandboxSpec(
        image=table.docker_image,
        build=None if table.docker_image else build,
        build_seconds=table.build_timeout_sec,
        compose=compose,
        keep_processes=config.metadata.sandgym.keep_processes,
        provider=config.metadata.sandgym.provider,
        workdir=table.workdir,
        env=table.env,
        network=table.network_mode or ("public" if online else "no-network"),
        cpus=table.cpus,
        memory_mb=table.memory_mb or table.memory or SandboxSpec.memory_mb,
        storage_mb=table.storage_mb or table.storage or SandboxSpec.storage_mb,
        hidden=(folder,),
    )
