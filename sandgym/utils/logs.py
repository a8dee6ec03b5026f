"""Warnings that each episode would otherwise repeat."""

import logging
from functools import cache

log = logging.getLogger(__name__)


@cache
def warn_once(message: str) -> None:
    """Log a warning, unless this process has already logged it."""
    log.warning(message)
