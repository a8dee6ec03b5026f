"""Contract tests of the shell, file transfer and snapshots."""

import asyncio
import os
import tracemalloc

import pytest

from sandgym.contract.fixtures import ContractBase, count_processes, unique_sleep
from sandgym.errors import SandboxError
from sandgym.providers.base import Result


class ShellContract(ContractBase):
    """Tests that the shell is persistent and robust, and that files and snapshots arrive intact."""

    async def test_output_streams_merge_in_order_and_the_exit_code_is_kept(self, sandbox):
        assert await sandbox.exec("echo a; echo b >/dev/stderr; printf c; (exit 7)") == Result("a\nb\nc", 7)

    async def test_process_substitution_and_the_standard_streams_paths_work(self, sandbox):
        command = "sort <(echo b; echo a); diff <(echo c) <(echo c) && echo d | cat /dev/stdin; "
        command += "(echo e >/dev/stdout) >/tmp/f; cat /tmp/f"
        assert await sandbox.exec(command) == Result("a\nb\nd\ne\n", 0)

    async def test_state_carries_over(self, sandbox):
        await sandbox.exec("cd /tmp; export A=1; b=2; f() { echo 3; }")
        assert (await sandbox.exec("echo $PWD $A $b $(f)")).output == "/tmp 1 2 3\n"

    @pytest.mark.parametrize(
        "command",
        [
            "exit 3",
            "if then",
            "echo 'open",
            "cat <<EOF\nnever closed",
            "read line",
            "cat",
            "python3",
            "break",
            "echo $((1/0))",
            "echo ${unset?}",
            "set -e; false",
            "exec true",
            "exec >/dev/null 2>&1",
            "exec 7>&- 8>&-",
            "kill -9 $$",
            "kill 0",
            "kill -9 -1",
            "for s in $(seq 1 31); do kill -$s 1; done",
            "printf() { :; }; eval() { :; }",
            "trap '' EXIT; exit",
            "a\0b",
            "",
        ],
    )
    async def test_the_shell_survives(self, sandbox, command):
        await sandbox.exec("cd /tmp; export A=1")
        assert not (await sandbox.exec(command, timeout=10)).timed_out
        assert await sandbox.exec("echo $PWD $A", timeout=10) == Result("/tmp 1\n", 0)

    async def test_set_e_lasts_for_one_command_and_costs_no_variable(self, sandbox):
        await sandbox.exec("set -e; a=1; list=(x 'y z')")
        assert await sandbox.exec("grep none /dev/null; echo $a") == Result("1\n", 0)
        assert await sandbox.exec("b=2; set -e; false; echo not reached") == Result("", 1)
        assert await sandbox.exec("echo $a $b ${list[1]}") == Result("1 2 y z\n", 0)

    async def test_exit_keeps_its_code_and_what_came_before(self, sandbox):
        assert (await sandbox.exec("cd /tmp; exit 3")).exit_code == 3
        assert (await sandbox.exec("pwd")).output == "/tmp\n"

    async def test_a_background_job_does_not_hold_up_its_command(self, sandbox):
        sleep = unique_sleep()
        assert await sandbox.exec(f"{sleep} & echo ok", timeout=10) == Result("ok\n", 0)
        await sandbox.exec("sleep 0.1; exit")
        assert await count_processes(sandbox, sleep)

    async def test_a_timeout_kills_that_commands_processes_only(self, sandbox):
        server, child, escaped, foreground = (unique_sleep() for _ in range(4))
        await sandbox.exec(f"cd /tmp; (sleep 0.2; {server}; true) &")
        result = await sandbox.exec(
            f"echo so far; {child} & (setsid env -i {escaped} &); {foreground}; touch late", timeout=1
        )
        assert result == Result("so far\n", 124, timed_out=True)
        assert (await sandbox.exec("sleep 0.1; pwd; ls")).output == "/tmp\n"
        assert await count_processes(sandbox, server)
        assert [await count_processes(sandbox, sleep) for sleep in (child, escaped, foreground)] == [0, 0, 0]

    async def test_a_timeout_ends_a_loop_of_builtins(self, sandbox):
        assert (await sandbox.exec("trap '' INT TERM; while :; do :; done", timeout=0.2)).timed_out
        assert (await sandbox.exec("echo next")).output == "next\n"

    async def test_cancelling_kills_the_command(self, sandbox):
        sleep = unique_sleep()
        task = asyncio.create_task(sandbox.exec(f"touch started; {sleep}"))
        await asyncio.sleep(1)
        task.cancel()
        await asyncio.wait([task])
        assert (await sandbox.exec("sleep 0.1; ls started")).output == "started\n"
        assert not await count_processes(sandbox, sleep)

    async def test_a_long_command_arrives_whole(self, sandbox):
        assert (await sandbox.exec(f"echo {'é' * 100_000} | wc -c")).output == "200001\n"

    async def test_bytes_that_are_not_utf8_are_replaced(self, sandbox):
        assert (await sandbox.exec(r"printf 'é\xff\0!'")).output == "é\ufffd\0!"

    async def test_a_flood_keeps_head_and_tail_in_flat_memory(self, sandbox):
        tracemalloc.start()
        result = await sandbox.exec("echo first; head -c 500000000 /dev/zero; echo last", limit=1000)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert result.output.startswith("first\n") and result.output.endswith("last\n")
        assert f"[... {500_000_011 - 1000} bytes cut ...]" in result.output
        assert peak < 10 * 2**20

    async def test_a_noisy_background_job_blocks_nothing_and_spoils_no_download(self, sandbox):
        await sandbox.exec("echo data > file; (head -c 3000000 /dev/zero; touch finished; yes) &")
        async with asyncio.timeout(30):
            while await sandbox.download("finished") is None:
                await asyncio.sleep(0.02)
        assert await sandbox.download("file") == b"data\n"

    async def test_files_travel_whole_with_their_modes(self, sandbox, tmp_path):
        data = os.urandom(6_000_000)
        (tmp_path / "a b").mkdir()
        (tmp_path / "a b/é.bin").write_bytes(data)
        (tmp_path / "a b/é.bin").chmod(0o751)
        await sandbox.upload(tmp_path, "/srv/new")
        assert await sandbox.download("/srv/new/a b/é.bin") == data
        assert (await sandbox.exec("stat -c '%a %U' /srv/new/*/*.bin")).output == "751 root\n"

    async def test_a_link_does_not_bring_a_host_file_in(self, sandbox, tmp_path):
        (tmp_path / "secret").write_text("host")
        (tmp_path / "task").mkdir()
        (tmp_path / "task/link").symlink_to(tmp_path / "secret")
        await sandbox.upload(tmp_path / "task", ".")
        assert await sandbox.download("link") is None

    async def test_only_regular_files_of_bounded_size_come_out(self, sandbox):
        await sandbox.exec("mkfifo pipe; ln -s /dev/zero zero; head -c 101 /dev/zero > big; : > empty")
        assert [await sandbox.download(name) for name in ("pipe", "zero", ".", "none", "empty")] == [None] * 4 + [b""]
        assert await sandbox.download("big", limit=101) == bytes(101)
        with pytest.raises(SandboxError, match="larger than 100"):
            await sandbox.download("big", limit=100)

    async def test_forks_of_a_snapshot_have_its_files_and_shell_and_not_each_others(self, provider):
        self.require(provider, "snapshots")
        gone = "/etc/issue /etc/apt" if self.spec.has_image else "/logs/artifacts"
        inspect_command = 'echo "$PWD $A ${b[1]} $(f) $(umask) $-"; stat -c "%n %a %h %s" *; '
        inspect_command += f"cat one; ls -A {gone} 2>&1; cat /tmp/later 2>&1"
        async with provider.open(self.spec) as sandbox:
            await sandbox.exec(f"rm -r {gone}; mkdir {gone.split()[-1]} '/a b'")
            await sandbox.exec("cd '/a b'; export A=é; b=(1 2); f() { id -u; }; set -u; umask 027")
            await sandbox.exec("echo 1 >one; ln one two; ln -s none link; mkfifo pipe; touch shut; chmod 0 shut")
            before = (await sandbox.exec(inspect_command)).output
            snapshot = await sandbox.snapshot()
            await sandbox.exec("echo first >/tmp/later; rm one")
        try:
            async with snapshot.open() as first, snapshot.open() as second:
                assert (await first.exec(inspect_command)).output == before and before.startswith("/a b é 2 0 0027 hu")
                await first.exec("echo second >/tmp/later; echo 2 >>one; cd /")
                assert (await second.exec(inspect_command)).output == before
                deeper = await first.snapshot()
            async with deeper.open() as third, third.grading() as grader:
                assert (await grader.exec("cat '/a b/one' /tmp/later")).output == "1\n2\nsecond\n"
            await deeper.close()
        finally:
            await snapshot.close()

    @pytest.mark.parametrize("command", ["setsid sleep 99 &", "touch /dev/shm/.mine"])
    async def test_what_a_snapshot_would_lose_prevents_it(self, provider, sandbox, command):
        self.require(provider, "snapshots")
        await sandbox.exec(f"set -e; v=1; {command}")
        assert await sandbox.snapshot() is None and (await sandbox.exec("echo $v")).output == "1\n"

    async def test_a_failed_upload_leaves_the_shell_in_sync(self, sandbox):
        with pytest.raises(SandboxError, match="could not upload"):
            await sandbox.upload({"file": b"run\0x\0touch /tmp/injected\0\0" * 50_000}, "/proc/new")
        assert await sandbox.exec("ls /tmp") == Result("", 0)
