"""One oracle episode on `local`, beside the least that bubblewrap needs for the same work."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import sandgym

TASK = Path(__file__).parents[1] / "tasks/hello"
EPISODES = 50


def bare_episode() -> float:
    """One sandbox and one shell, with no limits, no timeouts, and the tests within the agent's reach."""
    argv = ["bwrap", "--unshare-all", "--proc", "/proc", "--dev", "/dev", "--ro-bind", str(TASK), "/task"]
    for folder in ("/usr", "/bin", "/lib", "/lib64"):
        argv += ["--ro-bind-try", folder, folder]
    argv += ["--dir", "/logs/verifier", "--dir", "/app", "--chdir", "/app", "bash", "-c"]
    work = "cp /task/environment/* .; /task/solution/solve.sh; /task/tests/test.sh; cat /logs/verifier/reward.txt"
    start = time.monotonic()
    assert float(subprocess.check_output([*argv, work])) == 1
    return time.monotonic() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as out:
        episodes = sandgym.run(TASK, agent="oracle", per_task=EPISODES, concurrency=1, out=out)
    assert all(episode.solved for episode in episodes)
    ours = statistics.median(episode.timings["total"] for episode in episodes)
    bare = statistics.median(bare_episode() for _ in range(EPISODES))
    print(f"serial episode, median of {EPISODES}: {ours * 1000:.0f} ms, {ours / bare:.1f}x bare ({bare * 1000:.0f} ms)")


if __name__ == "__main__":
    main()
