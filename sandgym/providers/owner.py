"""Labels that tell whether the process that made something still lives."""

import os
from pathlib import Path


def _label(pid: int) -> str | None:
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    except OSError:
        return None
    # Process ids are used again, and mean nothing in another namespace.
    return None if state == "Z" else f"{os.stat('/proc/self/ns/pid').st_ino}.{pid}.{fields[18]}"


def own_label() -> str:
    label = _label(os.getpid())
    assert label
    return label


def is_dead(label: str) -> bool:
    """False where this process cannot know."""
    namespace, _, rest = label.partition(".")
    pid = rest.partition(".")[0]
    return pid.isdigit() and own_label().startswith(f"{namespace}.") and _label(int(pid)) != label
