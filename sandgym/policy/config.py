"""The policy's settings. Apart from it, so that reading a config does not load torch."""

from typing import Any, Literal

from pydantic import Field, PositiveInt, field_validator, model_validator

from sandgym.settings import Settings


class Sampling(Settings):
    temperature: float = Field(default=1.0, ge=0)
    """0 is greedy, which cannot train."""
    top_p: float = 1.0

    @field_validator("top_p")
    @classmethod
    def _whole_distribution(cls, top_p: float) -> float:
        if top_p != 1:
            raise ValueError("only 1 is supported, as the trainer scores the whole distribution; lower the temperature")
        return top_p


class EngineConfig(Settings):
    name: Literal["embedded"] = "embedded"
    cache_mb: PositiveInt | None = None
    """For keys and values. Unset, 1 GB on a CPU and an eighth of a GPU's free memory, and at least one context."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) else data
