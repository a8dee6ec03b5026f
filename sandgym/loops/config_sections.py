"""The sections of a run's config that belong to no part below the loops."""

from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from sandgym.agents import MIX
from sandgym.envs.datasets.sources import Sources
from sandgym.plugins import Choice, PluginName
from sandgym.policy.config import EmbeddedConfig, EngineConfig, VllmConfig
from sandgym.runs.checkpoints import CheckpointPart
from sandgym.utils.settings import Settings, expand_shorthand, one_or_more

DEFAULT_RUN_COUNT = 16
DEFAULT_EVAL_COUNT = 64


class AgentChoice(Choice):
    """An agent's name and its options."""

    name: PluginName = "bash"

    @model_validator(mode="before")
    @classmethod
    def _accept_list(cls, data: Any) -> Any:
        return {"name": MIX, "agents": list(data)} if isinstance(data, list | tuple) else data


class EvalConfig(Settings):
    """Evaluation during training."""

    enabled: bool = True
    """Whether the run evaluates at all. Without that, SFT or DPO on a stored run's transcripts starts no sandbox."""
    tasks: Sources = ()
    """The sources to evaluate on. Unset, the held-out split of `tasks`."""
    count: PositiveInt = DEFAULT_EVAL_COUNT
    """Tasks taken from each family. If you set it and there is no family, it caps the fixed tasks."""
    temperature: float | None = Field(default=None, ge=0)
    """The sampling temperature of evaluations. Unset, that of training."""


class CoPlayers(Settings):
    """A task's simulated user and reviewer."""

    enabled: bool = True
    """Whether tasks keep their [co-players](agents.md#co-players)."""
    model: str | None = None
    """The model that speaks for them, which is never trained. Unset, each follows its script."""
    engine: EngineConfig = EmbeddedConfig()
    """That model's engine, with the same keys as `engine`."""
    temperature: float = Field(default=0.7, ge=0)
    """That model's sampling temperature."""
    tokens_per_turn: PositiveInt = 256
    """The longest reply of a co-player."""


class Restore(Settings):
    """Parts of another run's checkpoint to start from."""

    path: str
    """A checkpoint's folder, also under `s3://` or `gs://`."""
    parts: Annotated[tuple[CheckpointPart, ...], BeforeValidator(one_or_more)] = ()
    """The parts to load. Unset, all that it has."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_path(cls, data: Any) -> Any:
        return expand_shorthand(data, "path")


class TeacherConfig(Settings):
    """The model that scores the student's tokens in distillation."""

    model: str
    """A Hugging Face name or folder, with the tokenizer of `model`. `teacher: MODEL` is short for this key."""
    engine: EngineConfig = EmbeddedConfig()
    """`embedded`, which runs it in this process, or `vllm`, with the same keys as `engine`."""
    temperature: PositiveFloat | None = None
    """What its logits are divided by. Unset, `sampling.temperature`, so that a student equal to it stays as it is."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_model(cls, data: Any) -> Any:
        return expand_shorthand(data, "model")

    @field_validator("engine")
    @classmethod
    def _check_engine(cls, engine: EngineConfig) -> EngineConfig:
        if engine.name == "openai":
            raise ValueError("an endpoint cannot score the student's tokens; run it, and use SFT on its episodes")
        for key in ("sync", "sleep", "weights_dir") if isinstance(engine, VllmConfig) else ("cache_mb",):
            if engine.changed(key):
                raise ValueError(f"{key} has no effect on a teacher; leave it out")
        return engine


class CurriculumConfig(Settings):
    """Which tasks are retired from the draws, and when they come back."""

    min_episodes: PositiveInt = 16
    """A task is judged each time that it has had so many more graded episodes."""
    easy_pass_rate: float = Field(default=0.9, gt=0, le=1)
    """A task is retired as easy if it passed this share of them or more."""
    hard_pass_rate: float = Field(default=0.0, ge=0, lt=1)
    """A task is retired as hard if it passed this share of them or less."""
    return_every: PositiveInt = 20
    """Steps between the times that retired tasks come back."""
    return_share: float = Field(default=0.25, ge=0, le=1)
    """The share of the retired tasks that comes back each time, rounded up. The first to leave are the first back."""

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        if self.hard_pass_rate >= self.easy_pass_rate:
            raise ValueError("hard_pass_rate must be below easy_pass_rate")
        return self


class RayConfig(Settings):
    """Where Ray runs `workers` and `learner.ranks`."""

    address: str | None = None
    """A running cluster's address, or `auto` on one of its nodes. Unset, `workers` get a Ray of their own on this
    machine, and ranks are plain processes."""
    worker_cpus: NonNegativeFloat = 1
    """The CPUs that Ray sets aside for each worker. Its sandboxes are not held to that."""
    worker_resources: dict[str, PositiveFloat] = Field(default_factory=dict)
    """Custom resources that each worker takes, which pin it to the nodes that have them, as in `{sandboxes: 1}`."""
    rank_resources: dict[str, PositiveFloat] = Field(default_factory=dict)
    """The same for each rank, which also takes a CPU and, on CUDA, a GPU."""
    timeout: PositiveFloat = 600
    """Seconds to wait for the cluster to have room for the ranks, or for a worker while none is running."""
