"""The settings of a whole run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from sandgym.envs.env import Limits
from sandgym.envs.family import Split
from sandgym.errors import ConfigError
from sandgym.plugins import Choice
from sandgym.policy.config import EngineConfig, Sampling
from sandgym.providers.images.config import ImageConfig
from sandgym.settings import Settings, read_yaml, with_overrides
from sandgym.trainer.config import LearnerConfig

PRESETS = Path(__file__).parents[1] / "presets"

ConfigSource = str | Path | Mapping[str, Any] | None


def _as_list(sources: Any) -> Any:
    sources = [sources] if isinstance(sources, str | Path) else sources
    return [str(s) if isinstance(s, Path) else s for s in sources] if isinstance(sources, list | tuple) else sources


class AgentChoice(Choice):
    name: str = "bash"


class EvalConfig(Settings):
    tasks: tuple[str, ...] = ()
    """Unset, the held-out split of the training families, and the training folders themselves."""
    count: PositiveInt = 64
    """Tasks taken from each family."""
    temperature: float | None = Field(default=None, ge=0)
    """Unset, that of training."""

    _listed = field_validator("tasks", mode="before")(_as_list)


class Config(Settings):
    """One config serves `run` and `train`, so that a policy is evaluated as it was trained."""

    format_version: Literal[1] = 1
    seed: int = 0
    tasks: tuple[str, ...] = ()
    agent: AgentChoice = AgentChoice()
    provider: Choice | None = None
    """Unset, each task's own, else HARBOR_ENV_TYPE, else `local` where it can run the task, else `docker`."""
    images: ImageConfig = ImageConfig()
    concurrency: PositiveInt = 32
    """Sandboxes alive at once."""
    limits: Limits = Limits()
    attempts: Literal[1] = 1
    retries: NonNegativeInt = 2
    """How often an aborted episode starts again."""
    max_aborts: PositiveInt = 32
    """The run stops when this many episodes in a row have aborted."""

    model: str | None = None
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """For computing. The weights that are trained stay in float32."""
    template_options: dict[str, Any] = Field(default_factory=dict)
    engine: EngineConfig = EngineConfig()
    sampling: Sampling = Sampling()

    # For `run`.
    per_task: PositiveInt = 1
    split: Split = "eval"
    count: PositiveInt = 16
    """Tasks taken from each family."""

    # For `train`.
    algorithm: Literal["grpo"] = "grpo"
    steps: PositiveInt = 100
    groups_per_step: PositiveInt = 8
    group_size: int = Field(default=8, ge=2)
    max_staleness: Literal[0] = 0
    learner: LearnerConfig = LearnerConfig()
    eval: EvalConfig = EvalConfig()
    eval_every: NonNegativeInt = 10
    """Evaluation also runs before the first update and after the last. With 0, only then."""
    checkpoint_every: NonNegativeInt = 0
    """With 0, only the final model is saved."""
    shuffle_rewards: bool = False
    """A control experiment: deal each step's rewards out at random among its episodes."""

    _listed = field_validator("tasks", mode="before")(_as_list)

    @model_validator(mode="after")
    def _has_tasks(self) -> Self:
        if not self.tasks:
            raise ValueError("tasks: required; give a task folder, a folder of them, a family's file or a name")
        return self


def load_config(source: ConfigSource, overrides: Mapping[str, Any]) -> Config:
    """`source` is a YAML file, a preset's name or a mapping. `overrides` has dotted keys."""
    if source is None or isinstance(source, Mapping):
        return Config.parse(with_overrides(source or {}, overrides), "config")
    presets = {path.stem: path for path in sorted(PRESETS.glob("*.yaml"))}
    path = Path(source).expanduser()
    if path.is_dir() or not path.exists():
        if str(source) not in presets:
            raise ConfigError(f"{source}: no such file, and the presets are: {', '.join(presets)}")
        path = presets[str(source)]
    return Config.parse(with_overrides(read_yaml(path), overrides), str(source))
