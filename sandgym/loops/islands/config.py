"""The settings of an island."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from sandgym.utils.settings import Location, Settings

DECOUPLED_KEYS = "local_steps", "fragments", "in_flight", "outer_lr", "outer_momentum"


class IslandsConfig(Settings):
    """One of several runs that train the same model, each on its own share of the draws."""

    count: int = Field(ge=2)
    """How many islands there are."""
    index: NonNegativeInt
    """Which one this is, from 0."""
    sync: Literal["strict-avg", "decoupled"] = "strict-avg"
    """With `strict-avg`, all wait for each other after each step. With `decoupled`, only after the last."""
    store: Location
    """A folder, or an `s3://` or `gs://` URL, that all islands can read and write, and that no other run has used."""
    timeout: PositiveFloat = 1800
    """The run stops when an island that it needs has taken no step for so many seconds."""
    local_steps: int = Field(default=4, ge=2)
    """For `decoupled`: the fewest steps between two pushes of one fragment."""
    fragments: int = Field(default=8, ge=2)
    """For `decoupled`: the parts that the trained weights are merged in."""
    in_flight: PositiveInt = 2
    """For `decoupled`: the most fragments that are pushed and not yet merged."""
    outer_lr: PositiveFloat = 0.7
    """For `decoupled`: the learning rate of the outer SGD."""
    outer_momentum: float = Field(default=0.9, ge=0, lt=1)
    """For `decoupled`: its Nesterov momentum."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.index >= self.count:
            raise ValueError(f"index counts from 0, so it must be below {self.count}")
        if self.in_flight > self.fragments:
            raise ValueError("in_flight cannot be more than fragments")
        for key in DECOUPLED_KEYS:
            if self.sync == "strict-avg" and self.changed(key):
                raise ValueError(f"{key} is for sync=decoupled")
        return self
