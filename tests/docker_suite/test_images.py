"""Dockerfiles on every provider, and `sandgym images`."""

import asyncio
import logging
import secrets
import subprocess

import pytest
from fake_boat import KEY, FakeBoat
from helpers import REWARD, cli, make_task, play, write_task
from lab import ALIASES, IMAGES, REGISTRY, docker

import sandgym
from sandgym import SandboxSpec
from sandgym.providers.images.config import ImageConfig
from sandgym.providers.local.provider import LocalProvider
from sandgym.utils.settings import cache_home

pytestmark = pytest.mark.docker

DOCKERFILE = """\
FROM debian:12 AS first
COPY data.txt /data.txt
FROM debian:12
COPY --from=first /data.txt /root/data.txt
RUN useradd -m bob && groupadd staff2 && usermod -aG staff2 bob && install -d -o bob /work && chmod 711 /root
ENV COLOUR="dark blue" PATH=/opt/bin:$PATH
WORKDIR /work
USER bob
ENTRYPOINT ["sh", "-c", "sleep 0.2; whoami >/tmp/entry; python3 -m http.server & exec \\"$@\\"", "entry"]
"""


@pytest.fixture(params=["local", "docker", "boat"])
def provider(request, monkeypatch):
    if request.param != "boat":
        yield request.param
        return
    monkeypatch.setenv("BOAT_API_KEY", KEY)
    with FakeBoat(speed=5) as boat:
        yield boat.options()


def image_task(folder, steps="", **files):
    """A task whose image no other test has built."""
    return write_task(
        folder, Dockerfile=f"FROM debian:12\nWORKDIR /w\nENV SALT={secrets.token_hex(8)}\n{steps}", **files
    )


def test_an_image_runs_as_it_says(provider, tmp_path):
    inspect_command = (
        "echo $PWD $COLOUR ${PATH%%:*} $HOME $(id -Gn) $(cat /tmp/entry /root/data.txt) >/dev/stderr; touch /etc/x"
    )
    test = f"#!/bin/bash\n{inspect_command} 2>/dev/null\n: </dev/tcp/127.0.0.1/8000 && [ -O done ] && echo 1 >{REWARD}"
    wait = "until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.1; done"
    files = {"Dockerfile": DOCKERFILE + f"ENV SALT={secrets.token_hex(8)}\n", "data.txt": "copied"}
    task = write_task(
        tmp_path / "t", test=test, solution=f"{inspect_command} 2>/dev/null || touch done; {wait}", **files
    )
    [episode] = sandgym.run(task, agent="oracle", provider=provider, images=IMAGES)
    expected = "/work dark blue /opt/bin /home/bob bob staff2 bob copied\n"
    assert (episode.reason, episode.turns[0].observation, episode.grader_output) == ("done", expected, expected)
    assert episode.reward == 1


def test_tasks_with_no_image_give_the_same_rewards_everywhere(provider):
    for agent, reward in (("oracle", 1), ("nop", 0)):
        episodes = sandgym.run(["hello", "starter"], count=5, agent=agent, provider=provider, images=IMAGES)
        assert [episode.reward for episode in episodes] == [reward] * 6


def test_an_image_is_built_once_for_its_content(provider, tmp_path, caplog):
    def builds(**settings):
        caplog.clear()
        episodes = sandgym.run(task, agent="oracle", provider=provider, images=IMAGES, **settings)
        assert all(episode.solved for episode in episodes)
        return caplog.text.count("getting the image")

    caplog.set_level(logging.INFO, "sandgym")
    task = image_task(tmp_path / "t", file="1")
    assert (builds(per_task=4), builds()) == (1, 0)
    (task / "environment/file").write_text("2")
    assert builds() == 1


@pytest.mark.parametrize(
    ("steps", "reason"),
    [("RUN echo no such tool; false", "could not get the image"), ('ENTRYPOINT ["false"]', "ENTRYPOINT")],
)
def test_an_image_that_cannot_build_or_start_aborts(provider, tmp_path, steps, reason):
    [episode] = sandgym.run(image_task(tmp_path / "t", steps), agent="nop", provider=provider, images=IMAGES, retries=0)
    assert episode.outcome == "aborted" and reason in episode.reason


def test_local_can_build_with_docker_and_from_a_local_base(tmp_path):
    docker("tag", f"{REGISTRY}/base", "my-own-base")
    images = {"builder": "docker", "aliases": {"debian:12": "my-own-base"}}
    assert sandgym.run(image_task(tmp_path / "t"), agent="oracle", provider="local", images=images)[0].solved


def test_build_goes_on_past_a_failure_and_resumes(tmp_path):
    image_task(tmp_path / "set/good")
    broken = image_task(tmp_path / "set/broken", "RUN false")
    result = cli("images", "build", "set", ALIASES)
    assert result.returncode == 1 and "good: ready" in result.stdout and "1 ready, 1 failed" in result.stdout
    image_task(broken)
    result = cli("images", "build", "set", ALIASES)
    assert result.returncode == 0 and result.stderr.count("getting the image") == 1
    assert "getting the image" not in cli("run", "set", "--agent", "oracle", ALIASES).stderr


def test_a_pushed_image_is_pulled_and_not_built_again(provider, tmp_path):
    task, registry = image_task(tmp_path / "t", "RUN cat /proc/sys/kernel/random/uuid >/built"), f"{REGISTRY}/tasks"
    result = cli("images", "build", task, "--push", "--platform", "linux/amd64", ALIASES, f"images.registry={registry}")
    assert result.returncode == 0, result.stdout + result.stderr

    def built():
        agent = {"name": "script", "commands": ["cat /built"]}
        return sandgym.run(task, agent=agent, provider=provider, images={**IMAGES, "registry": registry})[0].turns

    first = built()
    assert (
        cli("images", "prune", "--all").returncode == 0 and result.stdout.split()[0] not in cli("images", "list").stdout
    )
    assert built() == first


def test_an_image_is_not_taken_for_another_platform(tmp_path):
    task = write_task(tmp_path / "t", '[environment]\ndocker_image = "debian:12"')
    result = cli("images", "build", task, "--platform", "linux/s390x", "--provider", "docker", ALIASES)
    assert result.returncode == 1 and "s390x" in result.stdout


async def test_prune_keeps_what_is_named_or_in_use(tmp_path):
    tasks = {name: image_task(tmp_path / "set" / name) for name in ("named", "busy", "old")}
    assert cli("images", "build", "set", ALIASES).returncode == 0
    local = LocalProvider(ImageConfig(**IMAGES))
    async with local.open(sandgym.SandboxSpec(build=tasks["busy"] / "environment")) as sandbox:
        assert (await asyncio.to_thread(cli, "images", "prune", tasks["named"], ALIASES)).returncode == 0
        assert (await sandbox.exec("python3 -c 'print(1)'")).output == "1\n"
    await local.close()
    listed = cli("images", "list").stdout
    assert [str(task) in listed for task in tasks.values()] == [True, True, False]
    assert subprocess.run(["docker", "image", "inspect", f"{REGISTRY}/base"], capture_output=True).returncode == 0


async def test_a_full_disk_is_the_fault_of_the_local_episode_that_filled_it_and_of_no_other():
    test = f"set -e; head -c 99k /dev/zero >/tmp/out; echo 1 >{REWARD}"
    task = make_task(test, sandbox=SandboxSpec(image="debian:12"))
    provider, scratch = LocalProvider(ImageConfig(**IMAGES)), cache_home() / "sandgym/scratch"
    await provider.fetch_image(task.sandbox)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", scratch], check=True)

    class Bystander:
        async def run(self, env, chat):
            subprocess.run(["cp", "/dev/zero", scratch / "another"], capture_output=True)

    try:
        episodes = [await play(task, agent, provider=provider) for agent in ([], ["cp /dev/zero own"], Bystander())]
    finally:
        subprocess.run(["umount", scratch], check=True)
        await provider.close()
    assert [episode.reward for episode in episodes] == [1, 0, None] and "is full" in episodes[2].reason


async def test_a_bash_that_fakes_a_kill_for_the_local_grader_does_not_dodge_a_zero():
    provider = LocalProvider(ImageConfig(**IMAGES))
    plant = "printf '#!/bin/sh\\nexit 137' >/tmp/b; chmod +x /tmp/b; mv /tmp/b $(type -P bash)"
    episode = await play(make_task(sandbox=SandboxSpec(image="debian:12")), [plant], provider=provider)
    await provider.close()
    assert episode.reward == 0 and episode.broke_grading
