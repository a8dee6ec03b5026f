"""Reading pytest's options out of the files that it shares with other tools."""

import configparser
from typing import Any

from sandgym.utils.toml import parse_toml


def read_pytest_options(file_name: str, data: bytes) -> Any:
    """Return pytest's section of a pyproject.toml, setup.cfg or tox.ini, or None if it has none.

    A file that cannot be parsed here is returned whole, as pytest's own parser may still take it.
    """
    try:
        text = data.decode()
        if file_name == "pyproject.toml":
            return parse_toml(text).get("tool", {}).get("pytest")
        parser = configparser.ConfigParser(interpolation=None, strict=False)
        parser.read_string(text)
        return {name: dict(parser[name]) for name in parser.sections() if "pytest" in name} or None
    except (ValueError, AttributeError, configparser.Error):
        return data
