"""Root takes other paths than everyone else, so when root runs the suite its sandbox tests run again as nobody."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
SUITES = ["test_shell.py", "test_local.py", "test_rewards.py"]


def closed_ancestor(path):
    return next((p for p in reversed([path, *path.parents]) if not p.stat().st_mode & 0o001), None)


@pytest.mark.skipif(os.geteuid() != 0, reason="the whole suite is running as an ordinary user")
def test_sandboxes_work_for_an_ordinary_user(tmp_path):
    # Python or the checkout may lie under a folder that only root can enter. In a private mount namespace, an open
    # folder with just those in it takes its place.
    needed = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, CHECKOUT)}
    steps = []
    for index, closed in enumerate({closed_ancestor(path) for path in needed} - {None}):
        stand_in = tmp_path / str(index)
        for path in sorted(path for path in needed if path.is_relative_to(closed)):
            (stand_in / path.relative_to(closed)).mkdir(parents=True, exist_ok=True)
            steps.append(["mount", "--bind", path, stand_in / path.relative_to(closed)])
        steps.append(["mount", "--rbind", stand_in, closed])
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "env", "HOME=/tmp", "USER=nobody"]
    steps += [["cd", "/tmp"], [*nobody, sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider"]]
    steps[-1] += [CHECKOUT / "tests" / suite for suite in SUITES]
    script = " && ".join(shlex.join(map(str, step)) for step in steps)
    result = subprocess.run(["unshare", "--mount", "sh", "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
