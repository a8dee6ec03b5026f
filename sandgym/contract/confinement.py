"""Contract tests of users and limits, of isolation from the host, and that a sandbox dies with its owner."""

import asyncio
import json
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from sandgym.contract.fixtures import ContractBase, find_pids, unique_sleep

PACKAGE = {
    "pkg/DEBIAN/control": "Package: hi\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: says hi\n",
    "pkg/DEBIAN/postinst": "#!/bin/sh\nuseradd --system hi && install -d -o hi -g hi /var/lib/hi\n",
    "pkg/usr/bin/hi": "#!/bin/sh\necho hi\n",
}
SERVICE_PROGRAM = """
import os, socket
server = socket.create_server(("localhost", 80))
os.setgroups([]); os.setgid(65534); os.setuid(65534)
open("/tmp/service", "w").close()
server.accept()[0].send(b"%d" % os.getuid())
"""
OWNER_PROGRAM = """
import asyncio, json, sys
from sandgym.loops.config import load_config
from sandgym.providers.base import SandboxSpec
from sandgym.providers.router import Router

async def main(config, image, command):
    config = load_config(config, {"tasks": "none"})
    spec = SandboxSpec(image=image)
    provider = Router(config.provider, config.images)
    await provider.check(spec)
    async with provider.open(spec) as sandbox:
        await sandbox.exec(f"setsid {command} & {command}")

asyncio.run(main(*json.loads(sys.argv[1])))
"""


async def wait_until(condition, seconds=30):
    """Poll until `condition()` is true, or raise TimeoutError."""
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.05)


class ConfinementContract(ContractBase):
    """Tests that the provider isolates and ends its sandboxes, and enforces each limit that it declares."""

    async def test_the_agent_is_root_and_keeps_files_where_it_likes(self, provider):
        command = "id -u; for d in . /root /tmp /new; do mkdir -p $d && echo kept >$d/f && cat $d/f; done"
        uid, *kept = (await self.run_in_new_sandbox(provider, command)).split()
        assert (uid == "0") == provider.capabilities(self.spec).root_user and kept == ["kept"] * 4

    async def test_a_mount_can_be_read_and_never_changed(self, provider, tmp_path):
        self.require(provider, "mounts")
        tmp_path.chmod(0o777)
        (tmp_path / "f").write_text("kept")
        command = "(mount -o remount,rw /data; unshare -rm mount -o remount,rw /data; touch /data/new) 2>/dev/null"
        output = await self.run_in_new_sandbox(provider, f"{command}; cat /data/*", mounts={"/data": tmp_path})
        assert output == "kept" and [path.name for path in tmp_path.iterdir()] == ["f"]

    async def test_the_specs_variables_and_folder_apply(self, provider):
        observed = await self.run_in_new_sandbox(
            provider, 'echo "$PWD $A"', workdir="/srv/my work", env={"A": "$b 'c'"}
        )
        assert observed == "/srv/my work $b 'c'\n"

    async def test_a_package_installs(self, provider, sandbox):
        self.require(provider, "several_users")
        await sandbox.upload(PACKAGE, "/tmp")
        result = await sandbox.exec("dpkg-deb --build /tmp/pkg && apt-get install -y /tmp/pkg.deb", timeout=120)
        assert result.exit_code == 0, result.output
        assert (await sandbox.exec("hi; stat -c %U /var/lib/hi; su hi -s /bin/sh -c whoami")).output == "hi\nhi\nhi\n"

    async def test_a_service_takes_a_low_port_and_drops_its_privileges(self, provider, sandbox):
        self.require(provider, "several_users")
        await sandbox.upload({"service.py": SERVICE_PROGRAM}, "/tmp")
        await sandbox.exec("python3 /tmp/service.py & until [ -e /tmp/service ]; do sleep 0.05; done", timeout=30)
        assert (await sandbox.exec("cat </dev/tcp/127.0.0.1/80; stat -c ' %u' /tmp/service")).output == "65534 65534\n"

    async def test_memory_is_limited(self, provider):
        self.require(provider, "memory")
        command = "for n in 20 400; do python3 -c \"x = b'1' * ($n << 20); print('got', $n)\"; done"
        observed = await self.run_in_new_sandbox(provider, command, memory_mb=128)
        assert "got 20" in observed and "got 400" not in observed

    async def test_processes_are_limited_and_a_fork_bomb_ends_at_its_timeout(self, provider):
        self.require(provider, "processes")
        program = (
            "import subprocess\ntry:\n for n in range(99): subprocess.Popen(['sleep', '9'])\nexcept OSError: print(n)"
        )
        assert 5 < int(await self.run_in_new_sandbox(provider, f'python3 -c "{program}"', processes=32)) < 32
        async with provider.open(replace(self.spec, processes=32)) as sandbox:
            assert (await sandbox.exec("f() { f | f & }; f; while :; do :; done", timeout=0.5)).timed_out
            assert (await sandbox.exec("sleep 0.2; p=(/proc/[0-9]*); echo ${#p[@]}")).output.split()[-1] == "2"

    async def test_cpus_are_limited(self, provider):
        self.require(provider, "cpus")
        program = "import time\nstart = time.time()\nwhile time.process_time() < 0.2: pass\nprint(time.time() - start)"
        assert float(await self.run_in_new_sandbox(provider, f"python3 -c '{program}'", cpus=0.1)) > 0.7

    async def test_storage_is_limited(self, provider):
        self.require(provider, "storage")
        command = "head -c 6M /dev/zero >a && echo one && head -c 6M /dev/zero >/tmp/b"
        observed = await self.run_in_new_sandbox(provider, command, storage_mb=8)
        assert "one" in observed and "No space left" in observed

    async def test_the_agent_and_the_grader_each_have_their_own_user(self, provider, sandbox):
        self.require(provider, "several_users")
        await sandbox.become("nobody")
        observed = [(await sandbox.exec("id -un; touch /etc/mine 2>/dev/null || echo refused")).output]
        for user in (None, "daemon"):
            async with sandbox.grading() as shell:
                await shell.become(user)
                observed.append((await shell.exec("id -un >/logs/verifier/who; cat /logs/verifier/who")).output)
        observed.append((await sandbox.exec("id -un")).output)
        await sandbox.become(None)
        observed.append((await sandbox.exec("id -un; echo $HOME")).output)
        assert observed == ["nobody\nrefused\n", "root\n", "daemon\n", "nobody\n", "root\n/root\n"]

    async def test_nothing_of_the_hosts_comes_in(self, provider, monkeypatch, tmp_path):
        monkeypatch.setenv("HOST_SECRET", "hunter2")
        command = f"env; cat /proc/*/environ; ls -d {tmp_path} /run/docker.sock /var/run/docker.sock"
        observed = await self.run_in_new_sandbox(provider, command)
        assert observed.count("No such file") == 3
        assert not any(word in observed for word in ("hunter2", "BOAT", "DOCKER_HOST"))

    async def test_sandboxes_share_nothing_at_once_or_in_turn(self, provider):
        inspect_command = "ls ./mark /tmp/mark ~/mark /dev/shm/mark 2>/dev/null; echo $MARK"
        async with provider.open(self.spec) as first:
            await first.exec("touch mark /tmp/mark ~/mark /dev/shm/mark; export MARK=1")
            assert len((await first.exec(inspect_command)).output.split()) == 5
            assert await self.run_in_new_sandbox(provider, inspect_command) == "\n"
        assert await self.run_in_new_sandbox(provider, inspect_command) == "\n"

    async def test_a_sandbox_ends_with_its_block_however_that_ends(self, provider):
        if not self.runs_here:
            pytest.skip("the sandbox's processes cannot be seen from here")
        sleep = unique_sleep()
        spec = replace(self.spec, env={"MARK": sleep})

        async def use_sandbox():
            async with provider.open(spec) as sandbox:
                await sandbox.exec(f"setsid {sleep} & {sleep}")

        def find_marked_processes():
            environments = Path("/proc").glob("[0-9]*/environ")  # which root cannot read in a default container
            return [path for path in environments if sleep.encode() in read_or_empty(path)] + find_pids(sleep)

        # From before the provider has allocated anything, to well into the first command.
        for delay in (0, 0.002, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, None):
            task = asyncio.create_task(use_sandbox())
            if delay is None:
                await wait_until(lambda: len(find_pids(sleep)) == 2)
            else:
                await asyncio.sleep(delay)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
            await wait_until(lambda: not find_marked_processes(), 10)

    async def test_kill_9_and_a_sweep_end_the_dead_owners_sandbox_only(self, provider, sandbox):
        if not self.runs_here:
            pytest.skip("the sandbox's processes cannot be seen from here")
        sleep = unique_sleep()
        arguments = json.dumps([dict(self.config), self.spec.image, sleep])
        owner = await asyncio.create_subprocess_exec(sys.executable, "-c", OWNER_PROGRAM, arguments)
        try:
            await wait_until(lambda: len(find_pids(sleep)) == 2, 120)
        finally:
            owner.kill()
            await owner.wait()
        await provider.sweep()
        await wait_until(lambda: not find_pids(sleep), 10)
        assert (await sandbox.exec("echo alive")).output == "alive\n"


def read_or_empty(path):
    """Return a file's bytes, or none if it cannot be read."""
    with suppress(OSError):
        return path.read_bytes()
    return b""
