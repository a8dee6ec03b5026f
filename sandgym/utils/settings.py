"""What every config shares: strict keys, dotted overrides and short errors."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from sandgym.errors import ConfigError
from sandgym.utils.yaml import parse_yaml

OVERRIDE = re.compile(r"([A-Za-z_][\w.-]*)=(.*)", re.DOTALL)


class UnknownKey(ValueError):
    """A config has a key that nothing reads."""

    def __init__(self, key: str, hint: str) -> None:
        super().__init__(f"unknown key; {hint}")
        self.key = key


class Settings(BaseModel):
    """The base of every config section. It is frozen, and refuses unknown keys with a suggestion."""

    # Deferred, so that a command pays only for the configs that it reads.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping) or cls.model_config["extra"] != "forbid":
            return data
        for key in data:
            if key not in cls.model_fields:
                similar = difflib.get_close_matches(str(key), cls.model_fields, n=1)
                known = ", ".join(cls.model_fields) or "none"
                hint = f"did you mean '{similar[0]}'?" if similar else f"the keys here are: {known}"
                raise UnknownKey(str(key), hint)
        return data

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_boolean_for_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool):
            annotation = cls.model_fields[info.field_name or ""].annotation
            if not {bool, Any} & {annotation, *get_args(annotation)}:
                raise ValueError(f"this is not a switch, so it cannot be {str(value).lower()}")
        return value

    def changed(self, key: str) -> bool:
        """Whether a dotted key differs from its default. Being set says little, as a stored config sets every key."""
        name, _, rest = key.partition(".")
        value = getattr(self, name)
        if rest:
            return bool(value.changed(rest))
        return bool(value != type(self).model_fields[name].get_default(call_default_factory=True))

    @classmethod
    def parse(cls, data: Mapping[str, Any], source: str) -> Self:
        """Validate `data`, or raise a ConfigError that names `source` and each bad key."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise ConfigError(f"{source}: {describe_validation_error(error)}") from None


def one_or_more(value: Any) -> Any:
    """Let a list be written as its only item, and a path in it as a Path."""
    if value is None:
        return None
    items = value if isinstance(value, list | tuple) else [value]
    return [str(item) if isinstance(item, Path) else item for item in items]


Location = Annotated[
    str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value), Field(min_length=1)
]
"""A folder or a URL, which in Python may be a Path."""


def expand_shorthand(data: Any, key: str) -> Any:
    """Let a section be written as the value of its main `key` alone, and a path there as a Path."""
    if isinstance(data, Settings):
        return data
    section = dict(data) if isinstance(data, Mapping) else {key: data}
    if "name" in section:  # an override takes a section that is a string for its `name`
        section[key] = section.pop("name")
    if isinstance(section.get(key), Path):
        section[key] = str(section[key])
    return section


def by_name(*sections: type[Settings]) -> BeforeValidator:
    """Validate a section as the one of `sections` that its `name` picks. The first is the default.

    This is for a closed set, whose keys are checked with the config. `plugins.Choice` is for names that users add.
    """
    section_by_name = {section.model_fields["name"].default: section for section in sections}
    default_name = next(iter(section_by_name))

    def validate(data: Any) -> Any:
        if isinstance(data, Settings):
            return data
        keys = data if isinstance(data, Mapping) else {"name": data}
        name = str(keys.get("name", default_name))
        if name not in section_by_name:
            raise ValueError(f"none is named '{name}'; choose from {', '.join(section_by_name)}")
        return section_by_name[name].model_validate(keys)

    return BeforeValidator(validate)


def describe_validation_error(error: ValidationError) -> str:
    """Put pydantic's errors on one line, each as `dotted.key: problem`."""
    problems = []
    for problem in error.errors():
        path = [str(part) for part in problem["loc"]]
        cause = problem.get("ctx", {}).get("error")
        if isinstance(cause, UnknownKey):
            path.append(cause.key)
        if cause:
            message = str(cause)
        elif problem["type"] == "missing":
            message = "required"
        else:
            message = f"{problem['msg']}, not {problem['input']!r:.60}"
        problems.append(f"{'.'.join(path)}: {message}" if path else message)
    return "; ".join(problems)


def cache_home() -> Path:
    """The user's cache folder, as XDG defines it."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Turn `key.path=value` arguments into a mapping. Values are YAML."""
    overrides = {}
    for argument in arguments:
        match = OVERRIDE.fullmatch(argument)
        if not match:
            raise ConfigError(f"'{argument}' is not an override; write key=value, as in steps=10")
        key, value = match.groups()
        overrides[key] = parse_yaml(value, key)
    return overrides


def with_overrides(data: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Copy `data`, and set each dotted key of `overrides`. A section keeps the keys that are not overridden."""
    result = dict(data)
    for path, value in overrides.items():
        key, _, rest = path.partition(".")
        if not rest:
            result[key] = merge_settings(result.get(key), value)
            continue
        section = _expand_name(result.get(key))
        if not isinstance(section, Mapping | None):
            raise ConfigError(f"{path}: '{key}' is a single setting, with no keys inside")
        result[key] = with_overrides(section or {}, {rest: value})
    return result


def merge_settings(old: Any, new: Any) -> Any:
    """Return `new`, with the keys that its sections leave out taken from `old`."""
    old_is_source = isinstance(old, Mapping) and "path" in old  # then a string is another path, and not a name
    if isinstance(new, str) and (isinstance(old, str) or old_is_source):
        return new
    old_section = _expand_name(old)
    new_section = _expand_name(new)
    if not isinstance(old_section, Mapping) or not isinstance(new_section, Mapping):
        return new
    if "name" in old_section and "name" in new_section and old_section["name"] != new_section["name"]:
        return new  # one agent's options are not another's
    return {**old_section, **{key: merge_settings(old_section.get(key), value) for key, value in new_section.items()}}


def flatten_keys(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested sections into dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in data.items():
        if isinstance(value, Mapping):
            flat |= flatten_keys(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _expand_name(value: Any) -> Any:
    """Expand `agent: bash` to `agent: {name: bash}`."""
    return {"name": value} if isinstance(value, str) else value
