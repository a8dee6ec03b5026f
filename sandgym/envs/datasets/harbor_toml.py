"""The tables of Harbor's task.toml, in old and new spellings."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from sandgym.errors import ConfigError
from sandgym.providers.base import Network
from sandgym.providers.egress.allowlist import normalize_allowed_hosts
from sandgym.utils.settings import Settings
from sandgym.utils.text import read_text
from sandgym.utils.toml import parse_toml

Text = Annotated[str, Field(pattern=r"^[^\x00]+$")]
User = Annotated[str, Field(pattern=r"^[\w.-]+(:[\w.-]+)?$")]


def _parse_megabytes(size: Any) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([KMG])I?B?", str(size).strip().upper())
    if not match:
        raise ValueError(f"expected a size such as '2G' or '512M', not {size!r:.40}")
    return max(1, int(float(match[1]) * {"K": 1 / 1024, "M": 1, "G": 1024}[match[2]]))


class Table(Settings):
    """A table of task.toml. Unknown keys get only a warning, since the file may be written for a newer Harbor.

    Tables are frozen, so those that a file leaves out are made once for all tasks.
    """

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    def list_unknown_keys(self, prefix: str = "") -> Iterator[str]:
        """Yield the dotted names of the unknown keys in this table and those inside it."""
        yield from (prefix + key for key in self.model_extra or ())
        for key, value in vars(self).items():
            if key not in self.model_fields_set:
                continue
            children = value if isinstance(value, tuple) else [value]
            for table in children:
                if isinstance(table, Table):
                    yield from table.list_unknown_keys(f"{prefix}{key}.")


class WithEnv(Table):
    """A table that can set environment variables."""

    env: dict[str, str] = Field(default_factory=dict)

    @field_validator("env")
    @classmethod
    def _check_variables(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or "\0" in value:
                raise ValueError(f"'{name}' cannot be set as a variable")
        return env


class WithNetwork(Table):
    """A table that can set a network mode."""

    network_mode: Network | None = None
    allowed_hosts: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _check_allowed_hosts(self) -> Self:
        normalize_allowed_hosts(self.network_mode, self.allowed_hosts)
        return self


class HealthcheckTable(Table):
    """The `healthcheck` of an environment or a step."""

    command: Text
    interval_sec: NonNegativeFloat = 5
    timeout_sec: PositiveFloat = 30
    start_period_sec: NonNegativeFloat = 0
    start_interval_sec: NonNegativeFloat = 5
    retries: NonNegativeInt = 3


class EnvironmentTable(WithEnv, WithNetwork):
    """`[environment]` or `[verifier.environment]`: a sandbox's image and resources."""

    os: str = "linux"
    docker_image: str | None = Field(default=None, pattern=r"^\w[\w./:@-]*$")
    build_timeout_sec: PositiveFloat = 600
    workdir: str | None = Field(default=None, pattern=r"^/[^\x00]*$")
    cpus: PositiveFloat | None = None
    memory_mb: PositiveInt | None = None
    storage_mb: PositiveInt | None = None
    memory: Annotated[int, BeforeValidator(_parse_megabytes)] | None = None
    storage: Annotated[int, BeforeValidator(_parse_megabytes)] | None = None
    allow_internet: bool | None = None
    healthcheck: HealthcheckTable | None = None
    mcp_servers: tuple[dict[str, Any], ...] = ()
    skills_dir: str | None = None
    gpus: NonNegativeInt = 0
    gpu_types: Any = None
    tpu: Any = None

    @field_validator("os")
    @classmethod
    def _require_linux(cls, os: str) -> str:
        if os.lower() != "linux":
            raise ValueError(f"sandboxes run Linux, and not {os:.20}")
        return os

    @field_validator("gpus", "tpu")
    @classmethod
    def _refuse_accelerators(cls, requested: Any) -> Any:
        if requested:
            raise ValueError("sandboxes get no GPU or TPU")
        return requested


class ArtifactTable(Table):
    """An item of `artifacts`, which may also be written as a bare path."""

    source: Text
    destination: str | None = None  # where Harbor stores its own copy
    exclude: tuple[Text, ...] = ()
    service: str = "main"

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, data: Any) -> Any:
        return {"source": data} if isinstance(data, str) else data


class CollectTable(Table):
    """An item of `verifier.collect`: a command that runs before the artifacts are collected."""

    command: Text
    service: str = "main"
    timeout_sec: PositiveFloat = 60
    user: User | None = None


class AgentTable(WithNetwork):
    """`[agent]`: the agent's time limit, user and network."""

    timeout_sec: PositiveFloat | None = None
    user: User | None = None


class VerifierTable(AgentTable, WithEnv):
    """`[verifier]`: how and where test.sh runs."""

    environment_mode: Literal["shared", "separate"] | None = None
    environment: EnvironmentTable | None = None
    collect: tuple[CollectTable, ...] = ()

    @model_validator(mode="after")
    def _check_environment_mode(self) -> Self:
        if self.environment and self.environment_mode == "shared":
            raise ValueError("a shared verifier has no environment of its own")
        return self

    @property
    def mode(self) -> str | None:
        """`shared` or `separate`, or None if this table does not say."""
        return self.environment_mode or ("separate" if self.environment else None)


class StepTable(Table):
    """An item of `[[steps]]`."""

    name: str = Field(default="", pattern=r"^[^/\x00.][^/\x00]{0,200}$")
    agent: AgentTable = Field(default_factory=cache(AgentTable))
    verifier: VerifierTable = Field(default_factory=cache(VerifierTable))
    min_reward: float | dict[str, float] | None = None
    healthcheck: HealthcheckTable | None = None
    artifacts: tuple[ArtifactTable, ...] = ()


class CoPlayerTable(Settings):
    """A simulated user or reviewer."""

    prompt: str = ""
    script: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _require_prompt_or_script(self) -> Self:
        if not (self.prompt or self.script):
            raise ValueError("give it a prompt or a script")
        return self


class SandgymTable(Settings):
    """`[metadata.sandgym]`: settings that Harbor lacks. Its `metadata` is free-form, so it still loads the task."""

    keep_processes: bool = False
    provider: str | None = None
    guard: bool = True
    downloads: bool = True
    user: CoPlayerTable | None = None
    reviewer: CoPlayerTable | None = None


class MetadataTable(Settings):
    """`[metadata]`, of which only `sandgym` is read."""

    model_config = ConfigDict(extra="ignore")
    sandgym: SandgymTable = Field(default_factory=cache(SandgymTable))


class TaskToml(Table):
    """The whole file. Fields of type Any are accepted and not used."""

    version: Any = None
    schema_version: Any = None
    source: Any = None
    task: Any = None
    metadata: MetadataTable = Field(default_factory=cache(MetadataTable))
    agent: AgentTable = Field(default_factory=cache(AgentTable))
    verifier: VerifierTable = Field(default_factory=cache(VerifierTable))
    solution: WithEnv = Field(default_factory=cache(WithEnv))
    environment: EnvironmentTable = Field(default_factory=cache(EnvironmentTable))
    artifacts: tuple[ArtifactTable, ...] = ()
    steps: tuple[StepTable, ...] = ()
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"

    @field_validator("steps")
    @classmethod
    def _require_unique_names(cls, steps: tuple[StepTable, ...]) -> tuple[StepTable, ...]:
        if len({step.name for step in steps} - {""}) < len(steps):
            raise ValueError("each needs a name of its own")
        return steps


get_default_step = cache(StepTable)  # the single, unnamed step of a task with no [[steps]]


def read_toml(path: Path) -> TaskToml:
    """Read and validate a task.toml. Raises a ConfigError that names the file."""
    try:
        data = parse_toml(read_text(path))
    except ConfigError:
        raise
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
    return TaskToml.parse(data, str(path))
