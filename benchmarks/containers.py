"""16 oracle episodes of an image task, 8 at once, beside Harbor and beside sandboxes that do nothing."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from measure import Figure, Numbers, apart, medians

EPISODES, AT_ONCE = 16, 8


def ours(task: str, provider: str) -> Numbers:
    from sandgym import run

    run(task, agent="oracle", provider=provider)  # for imports and the image, which are outside Harbor's time too
    start = time.monotonic()
    episodes = run(task, agent="oracle", provider=provider, per_task=EPISODES, concurrency=AT_ONCE)
    seconds = time.monotonic() - start
    assert [episode.reward for episode in episodes] == [1] * EPISODES
    return {"seconds": seconds}


def empty_containers(image: str) -> Numbers:
    import docker

    run = partial(docker.from_env(max_pool_size=AT_ONCE).containers.run, image, network_disabled=True, remove=True)
    start = time.monotonic()
    with ThreadPoolExecutor(AT_ONCE) as threads:
        list(threads.map(run, ["true"] * EPISODES))
    return {"seconds": time.monotonic() - start}


def figures() -> Iterator[Figure]:
    registry = os.environ["SANDGYM_LAB_REGISTRY"]
    with tempfile.TemporaryDirectory() as scratch:
        task, image = (
            shutil.copytree(Path(__file__).parents[1] / "tasks/hello", f"{scratch}/hello"),
            f"{registry}/hello",
        )
        Path(task, "environment/Dockerfile").write_text(f"FROM {registry}/base\nWORKDIR /app\nCOPY greet.sh .\n")
        for argv in (["build", "--tag", image, f"{task}/environment"], ["push", image]):
            subprocess.run(["docker", *argv], check=True, capture_output=True)
        Path(task, "task.toml").write_text(toml := f'[environment]\ndocker_image = "{image}"\n')
        # For this key Harbor would pull a proxy, so its network is shut off through compose.
        closed = shutil.copytree(task, f"{scratch}/closed")
        Path(closed, "task.toml").write_text(f'{toml}network_mode = "no-network"\n')
        harbor, local, docker, floor = medians(
            partial(apart, "peers.harbor_job:trials", task, EPISODES, AT_ONCE, peer="harbor"),
            partial(apart, "containers:ours", closed, "local"),
            partial(apart, "containers:ours", closed, "docker"),
            partial(apart, "containers:empty_containers", image),
        )
    peer = f"Harbor {harbor['seconds']:.1f} s"
    yield Figure("local_vs_harbor", harbor["seconds"] / local["seconds"], f"{peer}, ours {local['seconds']:.2f} s")
    detail = f"{peer}, ours {docker['seconds']:.2f} s, empty containers {floor['seconds']:.2f} s"
    yield Figure("docker_vs_harbor", harbor["seconds"] / docker["seconds"], detail)
