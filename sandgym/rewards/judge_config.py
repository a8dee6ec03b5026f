"""The options of the `judge` reward. They stand apart from it, so that reading a config loads no HTTP client."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from sandgym.policy.config import Url
from sandgym.utils.settings import Settings, one_or_more

# The options that only say how the endpoint is reached. The `openai` engine has the same ones.
CONNECTION_KEYS = {"url", "api_key_env", "retries", "rate_limit_seconds", "timeout"}


class Criterion(Settings):
    """One thing that the judge scores. A bare string is short for its `description`."""

    name: str = Field(default="", pattern=r"^[\w-]*$")
    description: str = Field(pattern=r"\S")
    weight: PositiveFloat = 1

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_description(cls, data: Any) -> Any:
        return {"description": data} if isinstance(data, str) else data


class JudgeConfig(Settings):
    """The options of the `judge` reward."""

    url: Url
    """The endpoint's base URL, which is what comes before `/chat/completions`."""
    model: str
    """The model's name there."""
    criteria: Annotated[tuple[Criterion, ...], BeforeValidator(one_or_more), Field(min_length=1)]
    """What to score: each a description, or a table of `description`, `name` and `weight`."""
    api_key_env: str = "OPENAI_API_KEY"
    """The environment variable that holds the endpoint's API key, if it needs one."""
    temperature: float | None = Field(default=None, ge=0)
    """The judge's sampling temperature. Unset, the endpoint's default."""
    max_characters: int = Field(default=40_000, ge=200)
    """A longer transcript loses its middle. Keep it within the judge's context, or long episodes would abort."""
    retries: NonNegativeInt = 3
    """How many times a request is retried after a network error, a timeout, a failing server or a bad verdict."""
    rate_limit_seconds: NonNegativeFloat = 180
    """How long a request may wait out the endpoint's rate limit, besides its `retries`."""
    timeout: PositiveFloat = 120
    """The time limit in seconds for one request."""

    @property
    def named_criteria(self) -> dict[str, Criterion]:
        """The criteria by name. One with no name has its number."""
        return {criterion.name or str(number): criterion for number, criterion in enumerate(self.criteria, 1)}

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if len(self.named_criteria) < len(self.criteria):
            raise ValueError("criteria: two have the same name")
        return self
