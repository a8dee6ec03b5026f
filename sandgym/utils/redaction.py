"""Keeping secrets out of what is stored or printed. A secret is known by its option's name, and then by its value."""

import re
from collections.abc import Mapping
from typing import Any

MASK = "***"
MIN_SECRET_LENGTH = 8  # a shorter value, such as a placeholder key, would match ordinary text
MIN_HOST_VALUE_LENGTH = 4
# Names are matched as lower-case words joined by underscores.
SECRET_NAME = re.compile(r"(api|access|secret|private)_?keys?|secret|passw(or)?d|passphrase|credential|authorization")
# These are secrets only if they hold text: `max_token: 5` is none.
TEXT_SECRET_NAME = re.compile(r"(^|_)(key|auth|pat|cookie)$|token$|(auth|api|access)_?tokens$")
GENERATED_TEXT = re.compile(r"\d|\S{20}")  # what sets a token apart from a word, under such a name
POINTER_NAME = re.compile(r"_(env|file|path|name|url)$")  # where a secret is, and not the secret
URL_PASSWORD = re.compile(r"(?<=://)[^/@\s:]*:([^/@\s]+)@")

_known_secrets: set[str] = set()
_host_values: set[str] = set()


def register_secret(value: str) -> None:
    """Have `redact` hide `value` for the rest of the process."""
    if len(value) >= MIN_SECRET_LENGTH:
        _known_secrets.add(value)


def register_host_value(value: str) -> None:
    """Have `mask_host_values` hide the value of a host's variable that a task was given, whatever its name."""
    if len(value) >= MIN_HOST_VALUE_LENGTH:
        _host_values.add(value)


def mask_host_values(text: str) -> str:
    """Mask the values given to `register_host_value` in a text that the agent never printed, such as a file's."""
    for value in sorted(_host_values, key=len, reverse=True):
        text = text.replace(value, MASK)
    return text


def known_secrets() -> list[str]:
    """List the registered secrets, longest first, since one may hold another."""
    return sorted(_known_secrets, key=len, reverse=True)


def redact(data: Any) -> Any:
    """Mask each registered secret in a text, or in all the texts of some JSON data."""
    if isinstance(data, str):
        for secret in known_secrets():
            data = data.replace(secret, MASK)
        return data
    if isinstance(data, list):
        return [redact(item) for item in data]
    if isinstance(data, dict):
        return {key: redact(value) for key, value in data.items()}
    return data


def is_secret(name: object, value: object) -> bool:
    """Whether an option or a variable holds a secret, going by its name in any spelling."""
    words = _to_snake_case(name)
    if isinstance(value, bool | None) or POINTER_NAME.search(words):
        return False
    return bool(SECRET_NAME.search(words) or (isinstance(value, str | list | tuple) and TEXT_SECRET_NAME.search(words)))


def strip_secrets(options: Any) -> Any:
    """Copy a plug-in's options without their secrets, at any depth, and register those."""
    if isinstance(options, Mapping):
        kept = {}
        for name, value in options.items():
            if is_secret(name, value):
                _register_all(value, is_certain=bool(SECRET_NAME.search(_to_snake_case(name))))
            else:
                kept[name] = strip_secrets(value)
        return kept
    if isinstance(options, list | tuple):
        return [strip_secrets(item) for item in options]
    if isinstance(options, str):
        _register_all(URL_PASSWORD.findall(options), is_certain=True)
        return URL_PASSWORD.sub("", options)
    return options


def _to_snake_case(name: object) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", str(name)).lower()


def _register_all(value: Any, *, is_certain: bool) -> None:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            _register_all(item, is_certain=is_certain)
    elif is_certain or GENERATED_TEXT.search(str(value)):
        register_secret(str(value))
        register_secret(str(value).removeprefix("Bearer "))
