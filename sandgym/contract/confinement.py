"""Users, limits and networks; that a sandbox gets nothing of the host's, and dies with its owner."""

import asyncio
import json
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from sandgym.contract.fixtures import Fixtures, running, unique_sleep
from sandgym.errors import ConfigError

PACKAGE = {
    "pkg/DEBIAN/control": "Package: hi\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: says hi\n",
    "pkg/DEBIAN/postinst": "#!/bin/sh\nuseradd --system hi && install -d -o hi -g hi /var/lib/hi\n",
    "pkg/usr/bin/hi": "#!/bin/sh\necho hi\n",
}
SERVICE = """
import os, socket
server = socket.create_server(("localhost", 80))
os.setgroups([]); os.setgid(65534); os.setuid(65534)
open("/tmp/service", "w").close()
server.accept()[0].send(b"%d" % os.getuid())
"""
OWNER = """
import asyncio, json, sys
from sandgym.loops.config import load_config
from sandgym.providers.base import SandboxSpec
from sandgym.providers.router import Router

async def main(config, image, command):
    config, spec = load_config(config, {"tasks": "none"}), SandboxSpec(image=image)
    provider = Router(config.provider, config.images)
    await provider.check(spec)
    async with provider.open(spec) as box:
        await box.exec(f"setsid {command} & {command}")

asyncio.run(main(*json.loads(sys.argv[1])))
"""


async def until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.05)


def connects(address, port):
    return f"timeout 3 bash -c ': </dev/tcp/{address}/{port}' 2>/dev/null && echo yes || echo no; "


class ConfinementContract(Fixtures):
    async def test_the_agent_is_root_and_keeps_files_where_it_likes(self, provider):
        command = "id -u; for d in . /root /tmp /new; do mkdir -p $d && echo kept >$d/f && cat $d/f; done"
        assert (await self.output(provider, command)).split() == ["0", *["kept"] * 4]

    async def test_the_specs_variables_and_folder_apply(self, provider):
        seen = await self.output(provider, 'echo "$PWD $A"', workdir="/srv/my work", env={"A": "$b 'c'"})
        assert seen == "/srv/my work $b 'c'\n"

    async def test_a_package_installs(self, provider, box):
        self.require(provider, "several_users")
        await box.upload(PACKAGE, "/tmp")
        result = await box.exec("dpkg-deb --build /tmp/pkg && apt-get install -y /tmp/pkg.deb", timeout=120)
        assert result.exit_code == 0, result.output
        assert (await box.exec("hi; stat -c %U /var/lib/hi; su hi -s /bin/sh -c whoami")).output == "hi\nhi\nhi\n"

    async def test_a_service_takes_a_low_port_and_drops_its_privileges(self, provider, box):
        self.require(provider, "several_users")
        await box.upload({"service.py": SERVICE}, "/tmp")
        await box.exec("python3 /tmp/service.py & until [ -e /tmp/service ]; do sleep 0.05; done", timeout=30)
        assert (await box.exec("cat </dev/tcp/127.0.0.1/80; stat -c ' %u' /tmp/service")).output == "65534 65534\n"

    async def test_memory_is_limited(self, provider):
        self.require(provider, "memory")
        command = "for n in 20 400; do python3 -c \"x = b'1' * ($n << 20); print('got', $n)\"; done"
        seen = await self.output(provider, command, memory_mb=128)
        assert "got 20" in seen and "got 400" not in seen

    async def test_processes_are_limited_and_a_fork_bomb_ends_at_its_timeout(self, provider):
        self.require(provider, "processes")
        program = (
            "import subprocess\ntry:\n for n in range(99): subprocess.Popen(['sleep', '9'])\nexcept OSError: print(n)"
        )
        assert 5 < int(await self.output(provider, f'python3 -c "{program}"', processes=32)) < 32
        async with provider.open(replace(self.spec, processes=32)) as box:
            assert (await box.exec("f() { f | f & }; f; while :; do :; done", timeout=0.5)).timed_out
            assert (await box.exec("sleep 0.2; p=(/proc/[0-9]*); echo ${#p[@]}")).output.split()[-1] == "2"

    async def test_cpus_are_limited(self, provider):
        self.require(provider, "cpus")
        program = "import time\nstart = time.time()\nwhile time.process_time() < 0.2: pass\nprint(time.time() - start)"
        assert float(await self.output(provider, f"python3 -c '{program}'", cpus=0.1)) > 0.7

    async def test_storage_is_limited(self, provider):
        self.require(provider, "storage")
        command = "head -c 6M /dev/zero >a && echo one && head -c 6M /dev/zero >/tmp/b"
        seen = await self.output(provider, command, storage_mb=8)
        assert "one" in seen and "No space left" in seen

    @pytest.mark.parametrize("mode", ["no-network", "public", "allowlist"])
    async def test_a_network_mode_holds_or_is_refused(self, provider, mode):
        if mode not in provider.capabilities(self.spec).networks:
            with pytest.raises(ConfigError, match=mode):
                await provider.check(replace(self.spec, network=mode))
            return
        if mode == "no-network":
            assert await self.output(provider, "tail -n +2 /proc/net/route", network=mode) == ""
        elif self.outside is None:
            pytest.skip("set `outside` to test a public network")
        # A sandbox would come to the host's loopback as its own, or through its gateway.
        program = "import socket; print(socket.inet_ntoa(bytes.fromhex(input().split()[2])[::-1]))"
        gateway = f'$(sed -n 2p /proc/net/route | python3 -c "{program}" 2>/dev/null || echo 127.0.0.1)'
        with socket.create_server(("127.0.0.1", 0)) as private:
            port = private.getsockname()[1]
            command = f"export G={gateway}; " + connects("127.0.0.1", port) + connects("$G", port)
            assert await self.output(provider, command, network=mode) == "no\nno\n"
        if self.outside:
            with socket.create_server((self.outside, 0)) as public:
                seen = await self.output(provider, connects(*public.getsockname()), network=mode)
            assert seen == ("yes\n" if mode == "public" else "no\n")

    async def test_the_network_is_switched_off_and_on(self, provider):
        self.require(provider, "switches_network")
        if "public" not in provider.capabilities(self.spec).networks or not self.outside:
            pytest.skip("it needs a public network, and `outside`")
        spec = replace(self.spec, other_networks=frozenset({"public"}))
        await provider.check(spec)
        with socket.create_server((self.outside, 0)) as server:
            async with provider.open(spec) as box:
                seen = [(await box.exec(knock := connects(*server.getsockname()))).output]
                for network in ("public", "no-network", "public"):
                    await box.connect(network)
                    seen.append((await box.exec(knock)).output)
        assert seen == ["no\n", "yes\n"] * 2

    async def test_the_agent_and_the_grader_each_have_their_own_user(self, provider, box):
        self.require(provider, "several_users")
        await box.become("nobody")
        seen = [(await box.exec("id -un; touch /etc/mine 2>/dev/null || echo refused")).output]
        for user in (None, "daemon"):
            async with box.grading() as shell:
                await shell.become(user)
                seen.append((await shell.exec("id -un >/logs/verifier/who; cat /logs/verifier/who")).output)
        seen.append((await box.exec("id -un")).output)
        await box.become(None)
        seen.append((await box.exec("id -un; echo $HOME")).output)
        assert seen == ["nobody\nrefused\n", "root\n", "daemon\n", "nobody\n", "root\n/root\n"]

    async def test_sandboxes_on_a_public_network_cannot_reach_each_other(self, provider):
        if "public" not in provider.capabilities(self.spec).networks:
            pytest.skip("the provider does not declare a public network")
        spec = replace(self.spec, network="public")
        await provider.check(spec)
        async with provider.open(spec) as first:
            await first.exec("python3 -m http.server 8000 &>/dev/null &")
            await first.exec("until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.05; done", timeout=30)
            own = r"grep -B1 '/32 host' /proc/net/fib_trie | grep -oE '([0-9]+\.){3}[0-9]+' | grep -m1 -v '^127\.'"
            knock = connects((await first.exec(own)).output.strip(), 8000)
            assert ((await first.exec(knock)).output, await self.output(provider, knock, network="public")) == (
                "yes\n",
                "no\n",
            )

    async def test_nothing_of_the_hosts_comes_in(self, provider, monkeypatch, tmp_path):
        monkeypatch.setenv("HOST_SECRET", "hunter2")
        command = f"env; cat /proc/*/environ; ls -d {tmp_path} /run/docker.sock /var/run/docker.sock"
        seen = await self.output(provider, command)
        assert seen.count("No such file") == 3
        assert not any(word in seen for word in ("hunter2", "BOAT", "DOCKER_HOST"))

    async def test_sandboxes_share_nothing_at_once_or_in_turn(self, provider):
        look = "ls ./mark /tmp/mark ~/mark /dev/shm/mark 2>/dev/null; echo $MARK"
        async with provider.open(self.spec) as first:
            await first.exec("touch mark /tmp/mark ~/mark /dev/shm/mark; export MARK=1")
            assert len((await first.exec(look)).output.split()) == 5
            assert await self.output(provider, look) == "\n"
        assert await self.output(provider, look) == "\n"

    async def test_a_sandbox_ends_with_its_block_however_that_ends(self, provider):
        if not self.runs_here:
            pytest.skip("the sandbox's processes cannot be seen from here")
        sleep = unique_sleep()
        spec = replace(self.spec, env={"MARK": sleep})

        async def live():
            async with provider.open(spec) as box:
                await box.exec(f"setsid {sleep} & {sleep}")

        def marked():
            return [path for path in Path("/proc").glob("[0-9]*/environ") if sleep.encode() in readable(path)]

        # From before the provider has allocated anything, to well into the first command.
        for delay in (0, 0.002, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, None):
            task = asyncio.create_task(live())
            await (until(lambda: len(running(sleep)) == 2 and marked()) if delay is None else asyncio.sleep(delay))
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
            await until(lambda: not marked(), 10)

    async def test_kill_9_and_a_sweep_end_the_dead_owners_sandbox_only(self, provider, box):
        if not self.runs_here:
            pytest.skip("the sandbox's processes cannot be seen from here")
        sleep = unique_sleep()
        arguments = json.dumps([dict(self.config), self.spec.image, sleep])
        owner = await asyncio.create_subprocess_exec(sys.executable, "-c", OWNER, arguments)
        try:
            await until(lambda: len(running(sleep)) == 2, 120)
        finally:
            owner.kill()
            await owner.wait()
        await provider.sweep()
        await until(lambda: not running(sleep), 10)
        assert (await box.exec("echo alive")).output == "alive\n"


def readable(path):
    with suppress(OSError):
        return path.read_bytes()
    return b""
