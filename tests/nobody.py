"""Root takes other paths than everyone else, so it runs the sandbox tests again as nobody."""

import shlex
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]


def closed_ancestor(path):
    return next((p for p in reversed([path, *path.parents]) if not p.stat().st_mode & 0o001), None)


def pytest_as_nobody(scratch, arguments, setup=(), env=()):
    """Run pytest in a private mount namespace, after the commands of `setup`, and return what it printed."""
    # Python or the checkout may lie under a folder that only root can enter. An open one with just those in it takes
    # its place.
    needed = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, CHECKOUT)}
    steps = [*setup]
    for index, closed in enumerate({closed_ancestor(path) for path in needed} - {None}):
        stand_in = scratch / str(index)
        for path in sorted(path for path in needed if path.is_relative_to(closed)):
            (stand_in / path.relative_to(closed)).mkdir(parents=True, exist_ok=True)
            steps.append(["mount", "--bind", path, stand_in / path.relative_to(closed)])
        steps.append(["mount", "--rbind", stand_in, closed])
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "env", "HOME=/tmp", "USER=nobody", *env]
    pytest = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", *arguments]
    script = " && ".join(shlex.join(map(str, step)) for step in [*steps, ["cd", "/tmp"], [*nobody, *pytest]])
    result = subprocess.run(["unshare", "--mount", "sh", "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
    return result.stdout
