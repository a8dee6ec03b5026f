"""Times 16 oracle episodes of an image task, 8 at once, against Harbor and against containers that do nothing."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from measure import Comparison, Metrics, measure_medians, run_in_subprocess

EPISODES = 16
CONCURRENCY = 8


def time_sandgym(task: str, provider: str) -> Metrics:
    """Time sandgym's episodes on `provider`."""
    from sandgym import run

    run(task, agent="oracle", provider=provider)  # for imports and the image, which are outside Harbor's time too
    start = time.monotonic()
    episodes = run(
        task, agent="oracle", provider=provider, per_task=EPISODES, concurrency=CONCURRENCY, record_diffs=False
    )
    seconds = time.monotonic() - start
    assert [episode.reward for episode in episodes] == [1] * EPISODES
    return {"seconds": seconds}


def time_empty_containers(image: str) -> Metrics:
    """Time as many containers that only run `true`, which is the least that Docker can take."""
    import docker

    run = partial(docker.from_env(max_pool_size=CONCURRENCY).containers.run, image, network_disabled=True, remove=True)
    start = time.monotonic()
    with ThreadPoolExecutor(CONCURRENCY) as threads:
        list(threads.map(run, ["true"] * EPISODES))
    return {"seconds": time.monotonic() - start}


def run_benchmark() -> Iterator[Comparison]:
    """Yield Harbor's time over sandgym's, on the local and the docker provider."""
    registry = os.environ["SANDGYM_LAB_REGISTRY"]
    with tempfile.TemporaryDirectory() as scratch:
        task = shutil.copytree(Path(__file__).parents[1] / "tasks/hello", f"{scratch}/hello")
        image = f"{registry}/hello"
        Path(task, "environment/Dockerfile").write_text(f"FROM {registry}/base\nWORKDIR /app\nCOPY greet.sh .\n")
        for argv in (["build", "--tag", image, f"{task}/environment"], ["push", image]):
            subprocess.run(["docker", *argv], check=True, capture_output=True)
        toml = f'[environment]\ndocker_image = "{image}"\n'
        Path(task, "task.toml").write_text(toml)
        # For `network_mode` Harbor would pull a proxy, so its network is shut off through compose.
        offline_task = shutil.copytree(task, f"{scratch}/closed")
        Path(offline_task, "task.toml").write_text(f'{toml}network_mode = "no-network"\n')
        harbor, local, docker, floor = measure_medians(
            partial(run_in_subprocess, "peers.harbor_job:time_trials", task, EPISODES, CONCURRENCY, peer="harbor"),
            partial(run_in_subprocess, "containers:time_sandgym", offline_task, "local"),
            partial(run_in_subprocess, "containers:time_sandgym", offline_task, "docker"),
            partial(run_in_subprocess, "containers:time_empty_containers", image),
        )
    peer = f"Harbor {harbor['seconds']:.1f} s"
    yield Comparison("local_vs_harbor", harbor["seconds"] / local["seconds"], f"{peer}, ours {local['seconds']:.2f} s")
    detail = f"{peer}, ours {docker['seconds']:.2f} s, empty containers {floor['seconds']:.2f} s"
    yield Comparison("docker_vs_harbor", harbor["seconds"] / docker["seconds"], detail)
