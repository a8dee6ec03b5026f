"""Sampling and engine settings. They are kept apart from the engines, so that reading a config does not load torch."""

import shutil
import sys
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from sandgym.utils.settings import Settings, by_name, one_or_more


class Sampling(Settings):
    """How tokens are sampled."""

    temperature: float = Field(default=1.0, ge=0)
    """The sampling temperature. 0 is greedy decoding, which cannot be used for training."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """The nucleus sampling threshold, for the `openai` engine. The others accept only 1, since the trainer scores the
    whole distribution."""


def _validate_url(url: str) -> str:
    """Accept an HTTP address with no credentials in it, and strip any trailing slash."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("expected an address such as http://localhost:8000")
    if parts.username or parts.password or parts.query:  # the config is stored, and addresses are logged
        raise ValueError("it must hold no key or query; name the key's variable in engine.api_key_env")
    return url.rstrip("/")


Url = Annotated[str, AfterValidator(_validate_url)]


class EmbeddedConfig(Settings):
    """The engine that samples in sandgym's own process, on transformers."""

    name: Literal["embedded"] = "embedded"
    """Selects the embedded engine, which samples in sandgym's own process."""
    cache_mb: PositiveInt | None = None
    """The size of the KV cache, in MB. Unset, it is 1024 on a CPU and an eighth of the free memory on a GPU, or
    enough for one context if that is more."""


class ServerConfig(Settings):
    """What all engines that are reached over HTTP have in common."""

    retries: NonNegativeInt = 3
    """How many times a request is retried after a network error, or when the server is busy or failing."""
    timeout: PositiveFloat = 900
    """The time limit in seconds for one request, and for a server that sandgym starts to come up."""


class VllmConfig(ServerConfig):
    """The engine that samples on vLLM servers, which either you or sandgym start."""

    name: Literal["vllm"] = "vllm"
    """Selects the vLLM engine."""
    urls: Annotated[tuple[Url, ...], BeforeValidator(one_or_more)] = ()
    """The addresses of vLLM servers that you run, without `/v1`. Unset, sandgym starts its own."""
    api_key_env: str = "VLLM_API_KEY"
    """The environment variable that holds the servers' API key, if they need one."""
    sync: Literal["folder", "lora", "nccl"] | None = None
    """How new weights reach the servers: `folder` as files, `lora` as an adapter's files, or `nccl` from GPU to GPU.
    Unset, it is `folder`, or `lora` when training LoRA on your own servers or on a quantised model."""
    stall_seconds: PositiveFloat = 300
    """A server counts as hung when it has requests, and computes no token for so long."""
    weights_dir: str | None = None
    """Where weights are written for the servers, which must see the folder at the same path. Unset, it is the
    system's temporary folder."""

    command: str | None = None
    """The vLLM program that sandgym starts. Unset, it is the `vllm` beside sandgym's Python, on `PATH`, or built by
    `make vllm`, in that order."""
    replicas: PositiveInt | None = None
    """How many servers sandgym starts. Unset, it is as many as fit on `gpus`, or 1."""
    gpus: Annotated[tuple[NonNegativeInt, ...], BeforeValidator(one_or_more)] = ()
    """The GPUs for the servers that sandgym starts, numbered as torch numbers them. Unset, the servers use the
    learner's device."""
    tensor_parallel: PositiveInt = 1
    """How many of `gpus` each server that sandgym starts is split across."""
    gpu_memory: float | None = Field(default=None, gt=0, le=1)
    """The fraction of a GPU's memory that each server that sandgym starts may take. Unset, it is 0.9, or what the
    learner leaves of a GPU that they share."""
    sleep: bool | None = None
    """Whether the servers that sandgym starts give up their GPU memory while the learner works. Unset, they do if they
    share its GPU and `max_staleness` is 0."""
    max_restarts: NonNegativeInt = 3
    """How often in a row a server that fails is started again, with no reply in between."""
    args: tuple[str | int | float, ...] = ()
    """Extra command-line arguments for the servers that sandgym starts."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        for key in ("command", "replicas", "gpus", "tensor_parallel", "gpu_memory", "sleep", "max_restarts", "args"):
            if self.urls and self.changed(key):
                raise ValueError(f"{key} is for servers that sandgym starts, and urls names your own")
        if len(set(self.gpus)) < len(self.gpus) or len(set(self.urls)) < len(self.urls):
            raise ValueError("gpus and urls must name each only once")
        replicas = self.replicas or max(1, len(self.gpus) // self.tensor_parallel)
        gpus_needed = replicas * self.tensor_parallel
        if (self.gpus or self.tensor_parallel > 1) and len(self.gpus) != gpus_needed:
            raise ValueError(f"gpus must list {gpus_needed}, which is replicas times tensor_parallel")
        return self


def find_installed_vllm() -> str | None:
    """Return the path of the `vllm` beside this Python or on PATH, or None."""
    return shutil.which(Path(sys.executable).with_name("vllm")) or shutil.which("vllm")


REQUEST_FIELDS = {
    "model": "the key model",
    "temperature": "sampling.temperature",
    "top_p": "sampling.top_p",
    **dict.fromkeys(["max_tokens", "max_completion_tokens"], "limits.tokens_per_turn"),
    **dict.fromkeys(["messages", "tools", "stream", "n"], "sandgym"),
}


class OpenAIConfig(ServerConfig):
    """The engine that evaluates a model behind an OpenAI-compatible endpoint."""

    name: Literal["openai"] = "openai"
    """Selects an OpenAI-compatible endpoint, which can be evaluated but not trained."""
    url: Url
    """The endpoint's base URL, which is what comes before `/chat/completions`."""
    api_key_env: str = "OPENAI_API_KEY"
    """The environment variable that holds the endpoint's API key, if it needs one."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Further fields for each request's body, as in `{reasoning_effort: high}`."""
    rate_limit_seconds: NonNegativeFloat = 180
    """How long a request may wait out the endpoint's rate limit, besides its `retries`."""

    @field_validator("options")
    @classmethod
    def _refuse_own_fields(cls, options: dict[str, Any]) -> dict[str, Any]:
        for name in options.keys() & REQUEST_FIELDS.keys():
            raise ValueError(f"{name} is set by {REQUEST_FIELDS[name]}")
        return options


EngineConfig = Annotated[EmbeddedConfig | VllmConfig | OpenAIConfig, by_name(EmbeddedConfig, VllmConfig, OpenAIConfig)]
