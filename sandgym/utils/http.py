"""Helpers that the HTTP clients share: API keys and the Retry-After header."""

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from sandgym.errors import ConfigError
from sandgym.utils.redaction import register_secret


def read_api_key(variable: str) -> str:
    """Return the API key in the environment variable `variable`, or "" if it is unset.

    A key that cannot go in a header is a ConfigError here, because the HTTP library's own error would quote it.
    """
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"${variable} holds a character that no key has; copy it again")
    register_secret(key)
    return key


def parse_retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds that a response's Retry-After header asks for, as a number or as a date, or else 0."""
    value = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]*)?", value):
        return float(value)
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0
