"""The settings of a whole run. `docs/config.md` is generated from the fields' docstrings."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from sandgym.envs.datasets.sources import Sources, load_task_set
from sandgym.envs.datasets.taskset import TaskSet
from sandgym.envs.grading.graders import GradingConfig
from sandgym.envs.limits import Limits
from sandgym.envs.task import Split
from sandgym.loops.config_files import read_with_bases
from sandgym.loops.config_sections import (
    DEFAULT_RUN_COUNT,
    AgentChoice,
    CoPlayers,
    CurriculumConfig,
    EvalConfig,
    RayConfig,
    Restore,
    TeacherConfig,
)
from sandgym.loops.islands.config import IslandsConfig
from sandgym.loops.verl_config import EmbeddedTrainer, TrainerChoice
from sandgym.plugins import Choice
from sandgym.policy.config import EmbeddedConfig, EngineConfig, Sampling, VllmConfig, find_installed_vllm
from sandgym.providers.images.config import ImageConfig
from sandgym.rewards.config import RewardConfig
from sandgym.runs.folder import PLUGIN_KEYS
from sandgym.trainer.config import TrainConfig
from sandgym.utils.redaction import strip_secrets
from sandgym.utils.settings import Location, one_or_more, with_overrides

UNLIMITED_ABORTS = 2**62  # for `max_aborts`, where an abort is a result like any other

SFT_KEY_USES = {
    "demonstrations": "they are for algorithm=sft or dpo, or for sft_steps",
    "sft_batch": "it is for SFT on the oracle or on a run's episodes",
    "sft_lr": "it is for a warm start by sft_steps, before another algorithm",
}

ConfigSource = str | Path | Mapping[str, Any] | None


class Config(TrainConfig):
    """One config serves `run` and `train`, so that a policy is evaluated as it was trained."""

    format_version: Literal[1] = 1
    """The format of the run folder that stores this config."""
    tasks: Sources = ()
    """One [source](tasks.md) or a list, each a name or a table of `path`, `only`, and `weight` or `count`. Required."""
    held_out: float = Field(default=0, ge=0, lt=1)
    """The share of fixed tasks that is kept for evaluation. Families have a split of their own."""
    held_out_by: Literal["task", "repo"] = "task"
    """With `repo`, `held_out` is a share of repositories, and all of a repository's tasks are in the same split."""
    skip_broken: bool = False
    """Go on without tasks that do not load or cannot run, and without a family's draws that fail."""
    host_env: Annotated[tuple[str, ...], BeforeValidator(one_or_more)] = ()
    """The host's variables that a task's `${NAME}` may read."""
    grading: GradingConfig = GradingConfig()
    rewards: Annotated[tuple[RewardConfig, ...], BeforeValidator(one_or_more)] = ()
    """[Reward functions](rewards.md#reward-functions), whose weighted scores are added to the task's reward. Each is
    `length`, `judge` or `module:attr`, or a table of that `name`, a `weight` and its options."""
    agent: AgentChoice = AgentChoice()
    """An [agent](agents.md)'s name, or a table of `name` and its options. With a list of them, each group uses one."""
    provider: Choice | None = None
    """A [provider](providers.md)'s name, or a table of `name` and its options. Unset, each task's own, else
    `HARBOR_ENV_TYPE`, else `local` where it can run the task, else `docker`."""
    images: ImageConfig = ImageConfig()
    concurrency: PositiveInt = 32
    """Sandboxes alive at once."""
    workers: NonNegativeInt = 0
    """[Rollout workers](scaling.md#rollout-workers) on Ray, which divide `concurrency`. With 0, episodes run in this
    process."""
    ray: RayConfig = RayConfig()
    limits: Limits = Limits()
    attempts: PositiveInt = 1
    """[Attempts](agents.md#attempts) at the task in one episode, each in a fresh sandbox, in one conversation."""
    coplayers: CoPlayers = CoPlayers()
    retries: NonNegativeInt = 2
    """How often an aborted episode starts again."""
    max_aborts: PositiveInt = 32
    """The run stops when this many episodes in a row have aborted."""
    record_diffs: bool = True
    """Record [what the agent changed](runs.md#an-episode) in its working directory, which takes a little time."""

    model: str | None = None
    """A Hugging Face name or folder, with a chat template."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """What the model [computes in](models.md#precision). `auto` is float32 on a CPU, and on a GPU the precision that
    the model is stored in. The optimizer's weights are always float32."""
    float32_head: bool = False
    """Keep the output layer's logits in float32, in both the sampler and the learner."""
    template_options: dict[str, Any] = Field(default_factory=dict)
    """Passed to the chat template, as in `{enable_thinking: false}`. A checkpoint keeps them as its defaults."""
    renderer: str = "auto"
    """For [tools](agents.md#the-tools-agent): one of the `renderers` library's, or `generic`. `auto` goes by the
    model's chat template."""
    engine: EngineConfig = EmbeddedConfig()
    """The inference [engine](engines.md): its name, or a table of `name` and the keys below. Unset, it is
    `vllm` on a GPU if that is installed."""
    sampling: Sampling = Sampling()

    trackers: Annotated[tuple[Literal["tensorboard", "wandb"], ...], BeforeValidator(one_or_more)] = ()
    """Where metrics go besides the run folder: see [Runs](runs.md#tensorboard-and-weights--biases)."""

    per_task: PositiveInt = 1
    """For `run`: episodes on each task."""
    split: Split = "eval"
    """For `run`: the split to take tasks from."""
    count: PositiveInt = DEFAULT_RUN_COUNT
    """For `run`: tasks taken from each family. If you set it and there is no family, it caps the fixed tasks."""

    trainer: TrainerChoice = EmbeddedTrainer()
    """sandgym's own trainer or [verl](verl.md): its name, or a table of `name` and the keys below."""
    steps: PositiveInt = 100
    """Training steps, of one batch each."""
    groups_per_step: PositiveInt = 8
    """Task draws in a step."""
    group_size: PositiveInt = 8
    """Episodes on each draw."""
    branching: tuple[PositiveInt, ...] = ()
    """How many ways a group [fans out](training.md#branching) before its first turn, its second, and so on."""
    prestart_sandboxes: bool = True
    """Start the next step's sandboxes during the update, within `concurrency`. Not with a `quota` of your own."""
    max_refills: NonNegativeInt = 8
    """Further draws in a step, to replace groups with zero advantage (dynamic sampling)."""
    draw_by_pass_rate: bool = False
    """Draw [more often](training.md#batches) the tasks that are solved about half the time."""
    curriculum: CurriculumConfig | None = None
    """Set any of its keys, or `{}`, to [retire](training.md#curriculum) the tasks that are always or never solved."""
    max_staleness: NonNegativeInt = 0
    """How many policy versions behind the learner a trained token may be. 0 is synchronous training."""
    max_logprob_gap: PositiveFloat | None = None
    """The run stops if the sampler's and the learner's log-probs differ by more. Unset, 0.002 in float32, 0.05 in
    float16, and 0.2 in bfloat16."""
    sft_steps: NonNegativeInt = 0
    """So many of the first `steps` are SFT, as a warm start."""
    sft_lr: PositiveFloat | None = None
    """The warm start's constant learning rate. Unset, `learner.lr`."""
    sft_batch: PositiveInt | None = None
    """Demonstrations in an SFT step. Unset, `groups_per_step` times `group_size`."""
    teacher: TeacherConfig | None = None
    """For [distillation](imitation.md#on-policy-distillation): a model's name, or a table of the keys below."""
    restore: Restore | None = None
    """A [checkpoint](training.md#checkpoints) to start from: its path, or a table of the keys below."""
    eval: EvalConfig = EvalConfig()
    eval_every: NonNegativeInt = 10
    """Steps between evaluations. One also runs before the first step, after a warm start and after the last step.
    With 0, only then."""
    checkpoint_every: NonNegativeInt = 10
    """Steps between checkpoints. One is also saved when the run ends, for whatever reason. With 0, only then."""
    keep_checkpoints: PositiveInt | None = 2
    """How many of the newest checkpoints are kept. With null, all."""
    checkpoint_store: Location | None = None
    """An `s3://` or `gs://` URL, or a folder, where checkpoints are [uploaded](scaling.md#checkpoints-in-a-store)."""
    islands: IslandsConfig | None = None
    """Set its keys to make this run one of several [training islands](scaling.md#training-islands)."""
    keep_best: str | None = Field(default=None, min_length=1)
    """A metric, such as `eval_success`, at whose [best](training.md#the-best-checkpoint) `checkpoints/best` is kept."""
    callbacks: Annotated[tuple[Choice, ...], BeforeValidator(one_or_more)] = ()
    """[Functions](customizing.md#callbacks) that get each line of a training run's metrics. Each is `module:attr`, or a
    table of that `name` and its options."""
    shuffle_rewards: bool = False
    """A control experiment: shuffle each step's rewards among its episodes."""

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        if not self.tasks:
            raise ValueError("tasks: required; give a task folder, a folder of them, a family's file or a name")
        return self

    @model_validator(mode="after")
    def _check_algorithm_keys(self) -> Self:
        algorithm = self.make_algorithm()
        if self.group_size < algorithm.min_group_size:
            raise ValueError(
                f"group_size: {self.algorithm} compares a group's episodes, "
                f"so it needs {algorithm.min_group_size} or more"
            )
        if bool(self.teacher) != ("teacher_logprobs" in algorithm.required_scores):
            problem = "has no use for it; set algorithm=distill" if self.teacher else "needs one; give a model's name"
            raise ValueError(f"teacher: algorithm={self.algorithm} {problem}")
        if self.loss.credit == "step" and self.attempts > 1:
            raise ValueError("loss.credit: earlier attempts are credited with the rewards of later ones; leave it out")
        if self.keep_best and self.keep_best.lstrip("-").startswith("eval_") and not self.eval.enabled:
            raise ValueError(f"keep_best: with eval.enabled false, there is no {self.keep_best}")
        return self

    @model_validator(mode="after")
    def _check_demonstration_keys(self) -> Self:
        algorithm = self.make_algorithm()
        if algorithm.is_supervised and self.sft_steps:
            raise ValueError(f"sft_steps: a warm start cannot come before {self.algorithm}; give it a run of its own")
        if self.uses_demonstrations and algorithm.min_group_size > 1 and not self.demonstrations.is_stored_run:
            raise ValueError(f"demonstrations: {self.algorithm} compares episodes; give a run's folder, or policy")
        if (self.demonstrations.per_task or math.inf) < self.phases[0].make_algorithm().min_group_size:
            raise ValueError(f"demonstrations.per_task: {self.algorithm} compares episodes, so it needs 2 or more")
        if self.uses_demonstrations and self.keep_best in ("success", "reward_mean", "task_reward_mean"):
            raise ValueError(f"keep_best: {self.keep_best} is that of the demonstrations; use eval_{self.keep_best}")
        if self.uses_demonstrations and self.curriculum:
            raise ValueError("curriculum: it goes by the policy's pass rates, and this run trains on demonstrations")
        # With `sft_steps=0` over a config that has a warm start, its other keys are only warned of.
        if self.unused_sft_keys and (self.sft_steps or "sft_steps" not in self.model_fields_set):
            key = self.unused_sft_keys[0]
            raise ValueError(f"{key}: {SFT_KEY_USES[key]}")
        return self

    @model_validator(mode="after")
    def _check_engine_keys(self) -> Self:
        if isinstance(self.engine, VllmConfig) and self.engine.sync == "lora" and not self.learner.lora:
            raise ValueError("engine.sync: lora sends adapters, so it needs learner.lora")
        if isinstance(self.engine, VllmConfig) and self.engine.sleep and self.max_staleness:
            raise ValueError("engine.sleep: with max_staleness above 0, the servers sample while the learner works")
        if self.sampling.top_p != 1 and self.engine.name != "openai":
            raise ValueError(
                "sampling.top_p: only 1 is supported but on the openai engine, as the trainer scores the whole "
                "distribution; lower the temperature"
            )
        # Not dtype, which presets set for training.
        for key in ("template_options", "renderer", "limits.context", "device", "float32_head"):
            if self.engine.name == "openai" and self.changed(key):
                raise ValueError(f"{key}: with the openai engine, that is up to the server; leave it out")
        return self

    @model_validator(mode="after")
    def _check_scaling_keys(self) -> Self:
        if self.workers > self.concurrency:
            raise ValueError("workers: each needs a share of concurrency; lower it")
        engine = self.coplayers.engine
        is_served = engine.name == "openai" or (isinstance(engine, VllmConfig) and engine.urls)
        if self.workers and self.coplayers.model and not is_served:
            raise ValueError("coplayers.engine: each worker would load the model; give it an endpoint, or vLLM's urls")
        if self.ray.rank_resources and not (self.ray.address and self.learner.ranks > 1):
            raise ValueError("ray.rank_resources: it is for learner.ranks on the cluster at ray.address")
        if self.ray.worker_resources and not (self.ray.address and self.workers):
            raise ValueError("ray.worker_resources: it is for workers on the cluster at ray.address")
        if self.changed("ray") and not self.workers and self.learner.ranks == 1:
            raise ValueError("ray: nothing would run there; set workers or learner.ranks")
        if self.learner.ranks > 1 and isinstance(self.engine, VllmConfig) and self.engine.sync == "nccl":
            raise ValueError(
                "engine.sync: nccl sends from the loop's own GPU, so with learner.ranks use folder or lora"
            )
        if self.islands and self.max_staleness:
            raise ValueError("max_staleness: on an island, no group may span a merge; set it to 0")
        return self

    @model_validator(mode="after")
    def _check_rewards(self) -> Self:
        names = [reward.score_name for reward in self.rewards]
        for reward in self.rewards:
            if names.count(reward.score_name) > 1:
                raise ValueError(f"rewards: more than one is named {reward.score_name}; give each a label")
            counts_tokens = reward.name == "length" and reward.options.get("unit") != "turns"
            if counts_tokens and self.engine.name == "openai":
                raise ValueError("rewards: the openai engine records no tokens for length to count; set unit to turns")
        return self

    @model_validator(mode="after")
    def _check_branching(self) -> Self:
        if not self.branching:
            return self
        leaves = math.prod(self.branching)
        if leaves != self.group_size:
            raise ValueError(f"branching: it has {leaves} leaves, and group_size is {self.group_size}")
        conflicts = {
            f"algorithm={self.algorithm}": not self.make_algorithm().supports_branching,
            "loss.policy=gspo": self.loss.policy == "gspo",
            f"attempts={self.attempts}": self.attempts > 1,
            "loss.credit=step": self.loss.credit == "step",
            "trainer=verl": self.trainer.name == "verl",
        }
        for setting, applies in conflicts.items():
            if applies:
                raise ValueError(f"branching: {setting} needs whole, separate episodes; leave one of the two out")
        return self

    def task_set(self, sources: Sources = ()) -> TaskSet:
        """Load `tasks`, with their held-out split. Given other `sources`, load those, with none held out."""
        held_out = 0 if sources else self.held_out
        return load_task_set(
            sources or self.tasks,
            host_env=self.host_env,
            skip_broken=self.skip_broken,
            held_out=held_out,
            held_out_by=self.held_out_by,
        )

    def copy_for_ranks(self) -> Self:
        """Copy it without the keys that may hold users' objects, which a rank does not need and might not unpickle."""
        unused = {"tasks": (), "eval": EvalConfig(), "agent": AgentChoice(), "provider": None, "rewards": ()}
        return self.model_copy(update=unused | {"callbacks": ()})

    def dump_for_run_folder(self) -> dict[str, Any]:
        """Return every setting as plain data, with a list of the counts that the user set, which cap fixed tasks."""
        sections: dict[str, Config | EvalConfig] = {"count": self, "eval.count": self.eval}
        counts_set = [key for key, section in sections.items() if get_fixed_task_limit(section)]
        return self.model_dump(mode="json") | {"counts_set": counts_set}

    @property
    def phases(self) -> list["Config"]:
        """The config of each training phase: any SFT warm start, whose `steps` is its last step, and then this one."""
        if not self.sft_steps:
            return [self]
        return [self.model_copy(update={"algorithm": "sft", "steps": min(self.sft_steps, self.steps)}), self]

    def phase_at(self, version: int) -> "Config":
        """The phase whose batch is sampled from policy version `version`."""
        return self.phases[0] if version < self.sft_steps else self

    @property
    def uses_demonstrations(self) -> bool:
        """Whether this phase trains on replayed demonstrations, and not on the policy's own episodes."""
        return self.make_algorithm().is_supervised and self.demonstrations.source != "policy"

    @property
    def imitates_single_episodes(self) -> bool:
        """Whether each draw of this phase is one demonstration. It comes out the same every time, so one is enough."""
        return self.uses_demonstrations and self.make_algorithm().min_group_size == 1

    @property
    def branches_groups(self) -> bool:
        """Whether this phase's groups share their first turns. Those of an SFT warm start never do."""
        return bool(self.branching) and self.make_algorithm().supports_branching

    @property
    def scores_groups(self) -> bool:
        """Whether any reward function takes a whole group's episodes."""
        return any(reward.group for reward in self.rewards)

    @property
    def unused_sft_keys(self) -> list[str]:
        """Those of `SFT_KEY_USES` that are set, and that no phase reads."""
        is_used = {
            "demonstrations": self.phases[0].make_algorithm().is_supervised,
            "sft_batch": self.phases[0].imitates_single_episodes,
            "sft_lr": self.sft_steps > 0,
        }
        return [key for key in SFT_KEY_USES if self.changed(key) and not is_used[key]]

    @property
    def groups_per_batch(self) -> int:
        """Task draws in one of this phase's batches."""
        if self.imitates_single_episodes:
            return self.sft_batch or self.groups_per_step * self.group_size
        return self.groups_per_step

    @property
    def episodes_per_group(self) -> int:
        """Episodes on each of this phase's draws."""
        return 1 if self.imitates_single_episodes else self.group_size

    def learning_rate(self, step: int) -> float:
        """The learning rate of step `step`, counted from 1. Its schedule begins after the warm start."""
        if step <= self.sft_steps:
            return self.sft_lr or self.learner.lr
        return self.learner.learning_rate(step - self.sft_steps, self.steps - self.sft_steps)

    def should_save(self, step: int) -> bool:
        return step == self.steps or (self.checkpoint_every > 0 and step % self.checkpoint_every == 0)

    def should_evaluate(self, step: int) -> bool:
        is_due = step in (0, self.sft_steps, self.steps) or (self.eval_every > 0 and step % self.eval_every == 0)
        return is_due and self.eval.enabled


def get_fixed_task_limit(section: Config | EvalConfig) -> int | None:
    """Return the section's `count` if the user set it. Its default applies only to families."""
    return section.count if "count" in section.model_fields_set else None


def load_config(source: ConfigSource, overrides: Mapping[str, Any]) -> Config:
    """Build a config from a YAML file, a preset's name or a mapping, with `overrides` of dotted keys on top."""
    name = "config" if source is None or isinstance(source, Mapping) else str(source)
    settings = with_overrides(read_with_bases(source or {}), overrides)
    strip_secrets([settings.get(key) for key in PLUGIN_KEYS])  # which registers them, before any error can quote one
    config = Config.parse(settings, name)
    if "engine" not in settings and _prefers_vllm(config):
        return config.model_copy(update={"engine": VllmConfig()})
    return config


def _prefers_vllm(config: Config) -> bool:
    """Return whether the model will run on a GPU, in sandgym's own loop, with vLLM installed."""
    if not config.model or config.device == "cpu" or config.trainer.name == "verl" or not find_installed_vllm():
        return False
    import torch

    return torch.cuda.is_available()
