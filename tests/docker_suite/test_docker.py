"""Compose, the choice of provider, faults from outside, and what a killed run leaves."""

import asyncio
import logging
import os
import socket
import subprocess
from pathlib import Path

import pytest
from fake_boat import KEY, FakeBoat
from helpers import SANDGYM, cli, eventually, find_pids, unique_sleep, write_task
from lab import ALIASES, IMAGES, OUTSIDE, docker, things_of

import sandgym
from sandgym.contract.network import probe_command
from sandgym.providers.docker import bridge
from sandgym.providers.docker.provider import DockerProvider
from sandgym.providers.images.config import ImageConfig
from sandgym.providers.local import provider as local
from sandgym.utils import processes

pytestmark = pytest.mark.docker

IMAGE = '[environment]\ndocker_image = "debian:12"\n'
COMPOSE = """
services:
  main:
    command: [sh, -c, "sleep 1; echo $$GREETING >/started; sleep 999"]
    healthcheck: {test: "test -s /started"}
    environment: [GREETING=$$hi, "LEAK=${HOST_SECRET:-none}"]
    volumes: ["shared:/shared", "./web:/mounted"]
    depends_on: {seed: {condition: service_completed_successfully}}
  seed:
    image: debian:12
    command: [sh, -c, "echo seeded >/shared/file"]
    volumes: ["shared:/shared"]
  web:
    build: web
    container_name: fixed
    ports: ["8000:8000"]
    command: [sh, -c, "sleep 1; exec python3 -m http.server"]
    healthcheck: {test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/8000"], interval: 0.2s, retries: 50}
volumes:
  shared:
"""


def compose_task(folder, compose=COMPOSE, toml=IMAGE, **more):
    web = {"web/Dockerfile": "FROM debian:12\nRUN echo served >/page"}
    return write_task(folder, toml, **{"docker-compose.yaml": compose}, **web, **more)


@pytest.mark.parametrize("mode", ["public", "no-network"])
def test_sidecars_are_healthy_and_private_to_each_episode(tmp_path, monkeypatch, caplog, mode):
    caplog.set_level(logging.INFO, "sandgym")
    monkeypatch.setenv("HOST_SECRET", "hunter2")
    fetch = "import urllib.request as r; print(r.urlopen('http://web:8000/page').read().decode(), end='')"
    with socket.create_server((OUTSIDE, 0)) as outside:
        solution = f"""
            python3 -c "{fetch}"; echo $(cat /started) $LEAK >>/shared/file; cat /shared/file
            touch /mounted/x 2>/dev/null || touch done
            timeout 2 bash -c ': </dev/tcp/{OUTSIDE}/{outside.getsockname()[1]}' 2>/dev/null &&
                echo public || echo no-network"""
        task = compose_task(tmp_path / "t", toml=f'{IMAGE}network_mode = "{mode}"', solution=solution)
        episodes = sandgym.run(task, agent="oracle", images=IMAGES, per_task=2, retries=0)
    assert [(e.reason, e.reward) for e in episodes] == [("done", 1)] * 2
    assert {e.turns[0].observation for e in episodes} == {f"served\nseeded\n$hi none\n{mode}\n"}
    assert "using the docker provider (local cannot" in caplog.text and not things_of(os.getpid())


def test_an_unhealthy_sidecar_aborts_the_episode(tmp_path):
    task = compose_task(tmp_path / "t", COMPOSE.replace("127.0.0.1/8000", "127.0.0.1/1").replace("50", "2"))
    [episode] = sandgym.run(task, agent="oracle", images=IMAGES, retries=0)
    assert episode.outcome == "aborted" and "'web'" in episode.reason and not things_of(os.getpid())


@pytest.mark.parametrize(
    "setting",
    [
        "privileged: true",
        "network_mode: host",
        "pid: host",
        "volumes: ['/etc:/host']",
        "env_file: ../task.toml",
        "build: ..",
    ],
)
def test_a_compose_file_that_reaches_for_the_host_is_refused(tmp_path, setting):
    task = compose_task(tmp_path / "t", f"services:\n  side:\n    image: debian:12\n    {setting}")
    with pytest.raises(sandgym.ConfigError, match="not supported: side"):
        sandgym.run(task, agent="nop", provider="docker", images=IMAGES)


def test_images_go_to_docker_where_the_host_has_one_user(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "sandgym")
    monkeypatch.setattr(type(local.inspect_host()), "has_several_users", False)
    episodes = sandgym.run([write_task(tmp_path / "t", IMAGE), "hello"], agent="oracle", images=IMAGES)
    assert [episode.reward for episode in episodes] == [1, 1]
    assert "docker provider (images need several users" in caplog.text and "using the local provider" in caplog.text


def test_everything_goes_to_docker_off_linux(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "sandgym")
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr(local, "inspect_host", local.inspect_host.__wrapped__)
    assert sandgym.run("hello", agent="oracle", images=IMAGES)[0].solved
    assert "using the docker provider" in caplog.text


@pytest.mark.parametrize("verb", [["kill"], ["rm", "--force"]])
async def test_a_container_killed_from_outside_aborts(tmp_path, verb):
    sleep = unique_sleep()
    task = write_task(tmp_path / "t", IMAGE, solution=f"touch done; {sleep}")
    run_task = asyncio.create_task(sandgym.run_async(task, agent="oracle", provider="docker", images=IMAGES, retries=0))
    while not find_pids(sleep) and not run_task.done():
        await asyncio.sleep(0.05)
    [name] = [
        line.split("|")[0] for line in docker("ps", "--format", "{{.ID}}|{{.Labels}}") if f".{os.getpid()}." in line
    ]
    await asyncio.to_thread(docker, *verb, name)
    assert [(episode.outcome, episode.reward) for episode in await run_task] == [("aborted", None)]


def test_the_engine_can_be_reached_over_tcp(tmp_path, monkeypatch):
    async def scenario():
        async def pipe(reader, writer):
            while data := await reader.read(2**16):
                writer.write(data)
            writer.close()

        async def forward(reader, writer):
            engine = await asyncio.open_unix_connection(path)
            await asyncio.gather(pipe(reader, engine[1]), pipe(engine[0], writer), return_exceptions=True)

        path = os.environ["DOCKER_HOST"].removeprefix("unix://")
        server = await asyncio.start_server(forward, "127.0.0.1", 0)
        monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        # The forwarder runs on the run's own loop, so a blocking call to the engine would hang.
        return await sandgym.run_async("hello", agent="oracle", provider="docker", images=IMAGES)

    assert asyncio.run(scenario())[0].solved


@pytest.mark.parametrize("kind", ["local", "docker", "compose", "boat"])
def test_kill_9_among_16_episodes_then_a_sweep(tmp_path, monkeypatch, kind):
    def scratch(pid):
        return list(Path(os.environ["XDG_CACHE_HOME"], "sandgym/scratch").glob(f"*.{pid}.*"))

    def vms(pid):
        return [vm for vm in list(boat.vms.values()) if f".{pid}." in vm.body["labels"]["sandgym-owner"]]

    def start(name, count):
        sleep = sleeps[name] = unique_sleep()
        toml = IMAGE + "memory_mb = 512"
        task = (compose_task if kind == "compose" else write_task)(tmp_path / name, toml=toml, solution=sleep)
        command = [*SANDGYM, "run", task, "--agent", "oracle", "-n", str(count), ALIASES, "--provider"]
        runs.append(subprocess.Popen([*command, "docker" if kind == "compose" else kind]))
        assert eventually(lambda: len(find_pids(sleep)) == count, 180)
        return runs[-1]

    sleeps, runs = {}, []
    with FakeBoat() as boat:
        monkeypatch.setenv("BOAT_API_KEY", KEY)
        monkeypatch.setenv("BOAT_BASE_URL", boat.url)
        try:
            living, dead = start("living", 2), start("dead", 4 if kind == "compose" else 16)
            before = things_of(living.pid), scratch(living.pid), vms(living.pid)
            assert any(before)
            dead.kill()
            dead.wait()
            if kind != "boat":  # a VM runs on until its lease ends or a sweep comes
                assert eventually(lambda: not find_pids(sleeps["dead"]) and not things_of(dead.pid, stopped=False), 30)
            assert cli("sweep").returncode == 0
            if kind == "boat":  # a real VM would have taken its containers along
                assert eventually(lambda: not things_of(dead.pid, stopped=False)) and cli("sweep").returncode == 0
            assert eventually(lambda: not things_of(dead.pid)) and not scratch(dead.pid) + vms(dead.pid)
            assert (things_of(living.pid), scratch(living.pid), vms(living.pid)) == before
            assert len(find_pids(sleeps["living"])) == 2
        finally:
            for run in runs:
                run.terminate()
                run.wait()
        assert not things_of(living.pid) + scratch(living.pid) + vms(living.pid)


async def test_without_br_netfilter_public_sandboxes_get_a_network_each_and_cannot_meet(monkeypatch, caplog):
    real = processes.run

    async def run(argv, *arguments):
        if bridge.FORBID_TRAFFIC_WITHIN in argv:
            raise sandgym.ProviderError("stat /proc/sys/net/bridge/bridge-nf-call-iptables: no such file or directory")
        return await real(argv, *arguments)

    monkeypatch.setattr(processes, "run", run)
    provider = DockerProvider(ImageConfig.parse(IMAGES, "images"))
    spec = sandgym.SandboxSpec(network="public")
    try:
        async with provider.open(spec) as first, provider.open(spec) as second:
            await first.exec("python3 -m http.server 8000 &>/dev/null &")
            await first.exec("until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.05; done", timeout=30)
            probe = probe_command((await first.exec("hostname -i")).output.strip(), 8000)
            assert [(await sandbox.exec(probe)).output for sandbox in (first, second)] == ["yes\n", "no\n"]
    finally:
        await provider.close()
    assert "lacks br_netfilter" in caplog.text and not things_of(os.getpid())


@pytest.mark.parametrize("provider", ["docker", "local"])
def test_an_image_task_has_its_diff_and_its_files_keep_their_access_times(tmp_path, provider):
    test = "#!/bin/bash\nfind data -newerac data | wc -l >/logs/verifier/reward.txt\n"
    task = write_task(tmp_path / "t", f'{IMAGE}workdir = "/app"\n', test, data="1\n")
    agent = {"name": "script", "commands": ["echo 2 >new"]}
    [episode] = sandgym.run(task, agent=agent, provider=provider, images=IMAGES)
    assert (episode.reward, episode.diff) == (0, "--- /dev/null\n+++ b/new\n@@ -0,0 +1 @@\n+2\n")
