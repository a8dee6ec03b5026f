"""Writing a command's `--out`, so that it appears whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandgym.errors import ConfigError, RunError


@contextmanager
def staging(out: Path) -> Iterator[Path]:
    """Yield a path to write a file or a folder at, which becomes `out` if the block succeeds."""
    if out.exists() or out.is_symlink():
        raise ConfigError(f"--out: {out} exists, and is never overwritten; choose a new name")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".staged-", dir=out.parent) as scratch:
            staged = Path(scratch, "out")
            yield staged
            staged.rename(out)
    except OSError as error:
        raise RunError(f"cannot write {out}: {error.strerror}") from None
