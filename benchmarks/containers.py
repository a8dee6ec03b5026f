"""16 oracle episodes of an image task, 8 at once, beside bare containers. Run it under scripts/docker-lab.sh."""

import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import docker

import sandgym

IMAGE = f"{os.environ['SANDGYM_LAB_REGISTRY']}/base"
EPISODES, AT_ONCE, REPEATS = 16, 8, 5


def bare() -> float:
    """Create, start, wait for and remove a container with no network, and do nothing in it."""
    client = docker.from_env(max_pool_size=AT_ONCE)
    start = time.monotonic()
    with ThreadPoolExecutor(AT_ONCE) as threads:
        list(
            threads.map(
                lambda _: client.containers.run(IMAGE, "true", network_mode="none", remove=True), range(EPISODES)
            )
        )
    return time.monotonic() - start


def ours(task: Path, provider: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        start = time.monotonic()
        episodes = sandgym.run(task, agent="oracle", provider=provider, per_task=EPISODES, concurrency=AT_ONCE, out=out)
        seconds = time.monotonic() - start
    assert all(episode.solved for episode in episodes)
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        task = shutil.copytree(Path(__file__).parents[1] / "tasks/hello", Path(scratch, "task"))
        (task / "task.toml").write_text(f'[environment]\ndocker_image = "{IMAGE}"\nnetwork_mode = "no-network"\n')
        ours(task, "local")  # unpacks the image
        rounds = [(bare(), ours(task, "docker"), ours(task, "local")) for _ in range(REPEATS)]
    floor, *medians = map(statistics.median, zip(*rounds, strict=True))
    for provider, seconds in zip(("docker", "local"), medians, strict=True):
        print(f"{provider}: {seconds:.2f} s, {seconds / floor:.2f}x bare containers ({floor:.2f} s)")


if __name__ == "__main__":
    main()
