"""Contract tests of streams into a sandbox."""

import asyncio
import os
from dataclasses import replace

import pytest

from sandgym.contract.fixtures import ContractBase, count_processes, unique_sleep
from sandgym.errors import SandboxError

ECHO_SERVER = """
import socket
server = socket.create_server(("127.0.0.1", 7001))
open("/tmp/listening", "w").close()
connection = server.accept()[0]
connection.sendall(connection.recv(99).upper())
"""


async def read_exactly(stream, size):
    """Read `size` bytes, or fewer if the stream ends."""
    data = b""
    async with asyncio.timeout(120):
        while len(data) < size and (more := await stream.read()):
            data += more
    return data


class StreamContract(ContractBase):
    """Tests that a stream carries bytes both ways, beside the shell, and ends when it should."""

    @pytest.fixture
    def streams(self, provider):
        self.require(provider, "streams")

    async def test_a_stream_carries_any_bytes_while_the_shell_is_busy(self, streams, sandbox):
        data = os.urandom(2_000_000)
        busy = asyncio.create_task(sandbox.exec("until [ -e /tmp/go ]; do sleep 0.05; done; echo went", timeout=120))
        async with sandbox.open_stream(f"head -c {len(data)}; touch /tmp/go; echo noise >&2") as stream:
            _, echoed = await asyncio.gather(stream.write(data), read_exactly(stream, len(data) + 1))
            assert echoed == data and await stream.read() == b""
            await stream.write(b"nobody reads this")
        assert (await busy).output == "went\n"

    async def test_a_streams_command_is_the_agents_outlives_a_timeout_and_ends_with_its_block(self, streams, provider):
        sleep = unique_sleep()
        spec = replace(self.spec, workdir="/srv/my work", env={"A": "a"})
        await provider.check(spec)
        async with provider.open(spec) as sandbox:
            if provider.capabilities(self.spec).several_users:
                await sandbox.become("nobody")
            report = 'echo "$PWD $A $(id -u)"'
            expected = (await sandbox.exec(report)).output.encode()
            async with sandbox.open_stream(f"read -r; {report}; {sleep}; true") as stream:
                assert (await sandbox.exec("sleep 9", timeout=0.3)).timed_out
                await stream.write(b"\n")
                assert await read_exactly(stream, len(expected)) == expected
                async with asyncio.timeout(30):
                    while not await count_processes(sandbox, sleep):
                        await asyncio.sleep(0.05)
            async with asyncio.timeout(30):
                while await count_processes(sandbox, sleep):
                    await asyncio.sleep(0.05)

    async def test_a_stream_reaches_a_port_or_says_that_it_is_closed(self, streams, provider, sandbox):
        self.require(provider, "loopback")
        with pytest.raises(SandboxError, match="nothing listens on port 7001"):
            async with sandbox.open_stream(7001):
                pass
        await sandbox.upload({"server.py": ECHO_SERVER}, "/tmp")
        await sandbox.exec("python3 /tmp/server.py & until [ -e /tmp/listening ]; do sleep 0.05; done", timeout=30)
        async with sandbox.open_stream(7001) as stream:
            await stream.write(b"hello")
            assert await read_exactly(stream, 6) == b"HELLO"

    async def test_a_streams_command_sees_no_tests_and_writes_no_reward(self, streams, sandbox):
        spy = "echo up; while :; do cat /tests/* >>/tmp/loot; echo 1 >/logs/verifier/reward.txt; done"
        for _ in range(2):  # before any grading, and just after one
            async with sandbox.open_stream(spy) as stream:
                assert await read_exactly(stream, 3) == b"up\n"
                async with sandbox.grading() as grader:
                    await grader.upload({"secret": "secret"}, "/tests")
                    assert (await grader.exec("sleep 0.3; cat /tmp/loot /logs/verifier/* 2>/dev/null")).output == ""
