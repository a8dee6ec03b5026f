"""Tells whether an interactive bash would set anything, as `has_bashrc` in `supervisor.sh` does."""

from contextlib import suppress

from sandgym.providers.local.runtime.files import read_regular_file

MAX_BYTES = 2**16
SETTING_WORDS = b"export", b"source", b"eval", b"declare", b"PATH", b"()", b"function ", b" . "
DEBIANS_FUNCTION = b"function command_not_found_handle"


def has_bashrc(home: str) -> bool:
    """Return True unless ~/.bashrc is missing, or is all comments while the system's sets nothing, as on Debian."""
    with suppress(OSError):
        own_file = read_regular_file(f"{home}/.bashrc", MAX_BYTES)
        if own_file is None:
            return False
        system_code = _strip_comments(read_regular_file("/etc/bash.bashrc", MAX_BYTES) or b"")
        system_code = system_code.replace(DEBIANS_FUNCTION, b"")
        return bool(_strip_comments(own_file).strip()) or any(word in system_code for word in SETTING_WORDS)
    return True


def _strip_comments(script: bytes) -> bytes:
    return b" ".join([b"", *(line.strip() for line in script.splitlines() if not line.lstrip().startswith(b"#"))])
