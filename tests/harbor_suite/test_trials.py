"""Harbor's own Trial: on its Docker environment beside sandgym's runs, and on sandgym's environments."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fake_boat import KEY, FakeBoat
from helpers import REWARD, find_pids, unique_sleep, write_task
from lab import IMAGES, OUTSIDE, REGISTRY

import sandgym
from sandgym.contract.network import serve_http
from sandgym.envs.datasets.sources import BUNDLED

pytestmark = pytest.mark.harbor
FOLDERS = [path.parent for path in sorted(BUNDLED.rglob("task.toml"))]
LOCAL = {"import_path": "sandgym.harbor:LocalEnvironment", "kwargs": {"images": IMAGES}}


async def create_trial(task, agent, environment):
    from harbor.models.trial.config import TrialConfig
    from harbor.trial.trial import Trial

    config = TrialConfig(task={"path": task}, agent={"name": agent}, environment=environment, trials_dir="trials")
    return await Trial.create(config)


def harbor_rewards(tasks, agent, environment):
    async def reward(task, semaphore):
        async with semaphore:
            result = await (await create_trial(task, agent, environment)).run()
        assert not result.exception_info, result.exception_info.exception_traceback
        return result.verifier_result.rewards["reward"]

    async def main():
        semaphore = asyncio.Semaphore(4)
        return await asyncio.gather(*(reward(task, semaphore) for task in tasks), return_exceptions=True)

    return asyncio.run(main())


def copy_with_image(folder, copy):
    """Copy a bundled task and give it an image. It uses the host's tools, but Harbor's Docker environment needs one."""
    toml = shutil.copytree(folder, copy) / "task.toml"
    text = toml.read_text() if "[environment]" in toml.read_text() else toml.read_text() + "\n[environment]\n"
    text = text.replace('"no-network"', '"public"')  # for which Harbor would pull a proxy. Compose shuts it off instead
    toml.write_text(re.sub(r"\[environment\]", '[environment]\ndocker_image = "with-app"', text, count=1))
    return copy


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_harbor_and_sandgym_agree_on_every_bundled_task(tmp_path, agent, reward):
    dockerfile = f"FROM {REGISTRY}/base\nWORKDIR /app"
    subprocess.run(["docker", "build", "--quiet", "--tag=with-app", "-"], input=dockerfile, text=True, check=True)
    overlay = tmp_path / "quick.yaml"
    overlay.write_text("services: {main: {stop_grace_period: 0s, network_mode: none}}")
    docker = {"type": "docker", "delete": False, "extra_docker_compose": [overlay]}
    on_docker = harbor_rewards([copy_with_image(path, tmp_path / path.name) for path in FOLDERS], agent, docker)
    ours = [episode.reward for episode in sandgym.run(FOLDERS, agent=agent)]
    assert ours == on_docker == harbor_rewards(FOLDERS, agent, LOCAL) == [reward] * len(FOLDERS) and len(FOLDERS) > 12


def write_demanding_task(folder):
    """Write a task with a build, two users, variables, a network that is shut off for the agent, and an artifact."""
    toml = """
        artifacts = ["/srv/out"]
        [agent]
        user = "nobody"
        network_mode = "no-network"
        [environment]
        env = { WORD = "a b" }
    """
    routes = "$(wc -l </proc/net/route)"
    solution = f'#!/bin/bash\nmkdir out; echo "$(id -un) $WORD {routes}" >out/said\n'
    test = (
        f'#!/bin/bash\n[ "$(cat out/said) $(id -un)" = "nobody a b 1 root" -a {routes} != 1 ]; echo $((!$?)) >{REWARD}'
    )
    return write_task(folder, toml, test, solution, Dockerfile="FROM debian:12\nWORKDIR /srv\nRUN chmod 777 .\n")


def test_a_trial_on_local(tmp_path):
    assert harbor_rewards([write_demanding_task(tmp_path / "t")], "oracle", LOCAL) == [1]
    assert [path.read_text() for path in Path("trials").rglob("said")] == ["nobody a b 1\n"]


def test_harbors_command_on_boat_shares_a_vm_among_trials_and_deletes_it(tmp_path, monkeypatch):
    monkeypatch.setenv("BOAT_API_KEY", KEY)
    with FakeBoat(speed=2) as boat:
        options = {key: value for key, value in boat.options().items() if key != "name"}
        command = [Path(sys.executable).with_name("harbor"), "run", "--path", write_demanding_task(tmp_path / "t")]
        command += ["--agent", "oracle", "--n-attempts", "3", "--n-concurrent", "1"]
        command += ["--env", "sandgym.harbor:BoatEnvironment"]
        command += ["--ek", f"options={json.dumps(options)}", "--ek", f"images={json.dumps(IMAGES)}"]
        subprocess.run(command, check=True)
        assert (len(boat.starts), boat.violations, boat.vms) == (1, [], {})
    results = [json.loads(path.read_text()) for path in Path("jobs").glob("*/*/result.json")]
    assert [result["verifier_result"]["rewards"] for result in results] == [{"reward": 1}] * 3


async def test_commands_stand_alone_as_harbor_expects(tmp_path):
    trial = await create_trial(write_task(tmp_path / "t", x=""), "nop", LOCAL)
    environment = trial.agent_environment
    sleep = unique_sleep()
    await environment.start(force_build=False)
    try:
        first = await environment.exec("cd /tmp; export A=1; (sleep 0.5; yes) & echo $B >&2; exit 3", env={"B": "b'"})
        assert (first.stdout, first.return_code) == ("b'\n", 3)
        assert (await environment.exec('sleep 1; printf "$PWD$A"')).stdout == "/app"
        assert (await environment.exec("true", cwd="/none")).return_code == 1
        with pytest.raises(RuntimeError, match="timed out"):
            await environment.exec(sleep, timeout_sec=1)
        assert not find_pids(sleep)
        await environment.exec("mkdir out; ln -s /etc/passwd out/link")
        with pytest.raises(Exception, match="absolute"):
            await environment.download_dir("/app/out", tmp_path / "out")
    finally:
        await environment.stop(delete=True)


def test_harbors_trial_keeps_a_tasks_allowlists_on_local(tmp_path):
    toml = '[environment]\ndocker_image = "debian:12"\nnetwork_mode = "no-network"\n'
    toml += f'[agent]\nnetwork_mode = "allowlist"\nallowed_hosts = ["{OUTSIDE}"]\n'
    with serve_http(OUTSIDE) as port:
        fetch = f"python3 -c \"import urllib.request as r; r.urlopen('http://{OUTSIDE}:{port}').read()\""
        test = f"#!/bin/bash\nif [ -f done ] && ! {fetch}; then echo 1; else echo 0; fi >{REWARD}\n"
        task = write_task(tmp_path / "t", toml, test, f"#!/bin/bash\n{fetch} && touch done\n", unused="")
        assert harbor_rewards([task], "oracle", LOCAL) == [1]
