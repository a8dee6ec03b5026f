"""The docker provider on an engine that is reached over ssh, and on a rootless one."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from helpers import eventually, write_files, write_task
from lab import IMAGES, OUTSIDE, REGISTRY

import sandgym
from sandgym.contract.network import probe_command, serve_http
from sandgym.providers.base import SandboxSpec
from sandgym.providers.docker.provider import DockerProvider
from sandgym.providers.images.config import ImageConfig

pytestmark = pytest.mark.docker
IMAGE = '[environment]\ndocker_image = "debian:12"\n'


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def ssh_engine(tmp_path, monkeypatch):
    """Serve the lab's engine through an sshd with default limits, and point DOCKER_HOST at that."""
    for name in ("host", "client"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name], check=True)
    server_config = f"""
        ListenAddress 127.0.0.1:2222
        HostKey {tmp_path}/host
        AuthorizedKeysFile {tmp_path}/client.pub
        PidFile none
        StrictModes no
        UsePAM yes
        SetEnv DOCKER_HOST={os.environ["DOCKER_HOST"]} DOCKER_CONFIG={os.environ["DOCKER_CONFIG"]}
    """
    options = f"-F none -i {tmp_path}/client -oUserKnownHostsFile={tmp_path}/known"
    client = f'#!/bin/sh\nexec {shutil.which("ssh")} {options} "$@"\n'
    known = f"[127.0.0.1]:2222 {(tmp_path / 'host.pub').read_text()}"
    write_files(tmp_path, {"sshd_config": server_config, "bin/ssh": client, "known": known})
    (tmp_path / "bin/ssh").chmod(0o755)
    Path("/run/sshd").mkdir(exist_ok=True)
    with subprocess.Popen([shutil.which("sshd"), "-D", "-f", tmp_path / "sshd_config"]) as server:
        assert eventually(lambda: is_listening(2222))
        monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
        monkeypatch.setenv("DOCKER_HOST", "ssh://root@127.0.0.1:2222")
        yield
        server.terminate()


def test_over_ssh_a_task_is_built_and_many_episodes_run_at_once(ssh_engine, tmp_path):
    task = write_task(tmp_path / "t", Dockerfile="FROM debian:12\nWORKDIR /over-ssh\n")
    episodes = sandgym.run(task, agent="oracle", provider="docker", images=IMAGES, per_task=16, retries=0)
    assert [episode.reward for episode in episodes] == [1] * 16


async def test_a_lost_ssh_connection_is_made_again(ssh_engine):
    provider = DockerProvider(ImageConfig.parse(IMAGES, "images"))
    try:
        for _ in range(2):
            async with provider.open(SandboxSpec()) as sandbox:
                assert (await sandbox.exec("echo up")).output == "up\n"
            ssh = (await provider._connect())[0]._forward._process
            ssh.kill()
            ssh.wait()
    finally:
        await provider.close()


def test_a_failed_ssh_login_says_why(ssh_engine, tmp_path):
    (tmp_path / "client.pub").write_text("")
    with pytest.raises(sandgym.ConfigError, match="Permission denied"):
        sandgym.run("hello", agent="oracle", provider="docker", images=IMAGES)


@pytest.fixture(scope="module")
def rootless_engine():
    """Yield the address of an engine that `nobody` runs. It has the base image, and no cgroups."""
    with tempfile.TemporaryDirectory(dir=os.environ["SANDGYM_LAB"]) as folder:
        home = write_files(Path(folder), {"ids": "nobody:100000:65536\n", "daemon.json": "{}"})
        shutil.chown(home, 65534, 65534)
        script = f"""
            mount --bind {home}/ids /etc/subuid; mount --bind {home}/ids /etc/subgid
            mount -t tmpfs -o mode=755 tmpfs /dev/net; mknod -m666 /dev/net/tun c 10 200
            exec setpriv --reuid=65534 --regid=65534 --clear-groups env -i HOME={home} XDG_RUNTIME_DIR={home} \\
                PATH=/usr/share/docker.io/contrib:/usr/sbin:/usr/bin:/sbin:/bin dockerd-rootless.sh
        """
        address = f"unix://{home}/docker.sock"
        client = ["docker", "--host", address]
        with (
            (home / "log").open("w") as log,
            subprocess.Popen(["unshare", "--mount", "sh", "-ec", script], stderr=log) as engine,
        ):
            try:
                is_up = eventually(lambda: not subprocess.run([*client, "version"], capture_output=True).returncode, 60)
                assert is_up, (home / "log").read_text()[-3000:]
                image = subprocess.check_output(["docker", "save", f"{REGISTRY}/base"])
                subprocess.run([*client, "load", "--quiet"], input=image, check=True)
                yield address
            finally:
                engine.terminate()


def test_a_rootless_engine_runs_a_task_with_cpus_and_a_network(rootless_engine, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("DOCKER_HOST", rootless_engine)
    with serve_http(OUTSIDE) as port:
        solution = f'[ "$({probe_command(OUTSIDE, port)})" = yes ] && touch done'
        task = write_task(tmp_path / "t", f"{IMAGE}cpus = 1\n", solution=solution)
        episodes = sandgym.run(task, agent="oracle", provider="docker", images=IMAGES, per_task=2, retries=0)
    assert [episode.reward for episode in episodes] == [1, 1] and "cannot enforce cpus" in caplog.text
