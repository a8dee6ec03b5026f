"""What a local sandbox can reach, what limits it, and when it ends."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import SANDGYM, children_of, cli, eventually, find_pids, unique_sleep, write_task

import sandgym
from sandgym.contract import ProviderContract
from sandgym.errors import ConfigError, ProviderError, SandboxError
from sandgym.providers.base import SandboxSpec
from sandgym.providers.local import cgroups, host_tools
from sandgym.providers.local import provider as local
from sandgym.providers.local.host import inspect_host


class TestHostTools(ProviderContract):
    config = {"provider": "local"}  # noqa: RUF012
    hung_grader_seconds = 2


def list_children():
    return {pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()}


def find_cgroups(pid):
    return [group for parent in inspect_host().cgroups.values() for group in parent.path.glob(f"sandgym-*.{pid}.*")]


async def run_in_new_sandbox(provider, command, **spec):
    async with provider.open(SandboxSpec(**spec)) as sandbox:
        return (await sandbox.exec(command, timeout=30)).output


async def test_tools_are_read_only_and_the_rest_is_writable(provider):
    command = "for d in /app /tmp ~ / /usr /usr/bin /etc /dev; do touch $d/x 2>/dev/null && echo $d; done"
    command += "; python -c 'print(6*7)'"
    assert (await run_in_new_sandbox(provider, command)).split() == ["/app", "/tmp", "/root", "/", "42"]


async def test_our_python_is_used_where_the_system_has_none(provider, monkeypatch):
    monkeypatch.setattr(host_tools, "SYSTEM_PYTHON", Path("/usr/bin/no-python"))
    assert await run_in_new_sandbox(provider, "python -c 'import json, sys; print(sys.version)'") == sys.version + "\n"


async def test_nothing_of_the_hosts_comes_in(provider, monkeypatch, tmp_path):
    monkeypatch.setenv("HOST_SECRET", "hunter2")
    observed = await run_in_new_sandbox(
        provider, f"env; cat /proc/*/environ /proc/*/cmdline; ls -A ~ /home {tmp_path} /etc/shadow"
    )
    assert "hunter2" not in observed and "pytest" not in observed.replace(str(tmp_path), "")
    assert observed.count("No such file") == 3 and observed.endswith("/root:\n")


async def test_the_sandboxs_root_does_not_own_the_hosts_devices(provider):
    assert await run_in_new_sandbox(provider, "[ -O /dev/null ] || echo no; [ -O /app ] && echo yes") == "no\nyes\n"


async def test_a_task_folder_among_the_hosts_tools_is_hidden(provider):
    assert await run_in_new_sandbox(provider, "ls /usr/share")
    assert await run_in_new_sandbox(provider, "ls /usr/share", hidden=(Path("/usr/share"),)) == ""


def test_the_folder_hidden_from_the_agent_is_the_whole_package():
    assert Path(sandgym.__file__).resolve().parent == host_tools.PACKAGE_DIR


@pytest.fixture
def provider_without_cgroups(monkeypatch):
    """With resource limits alone, as an ordinary user has."""
    monkeypatch.setattr(local, "inspect_host", lambda: replace(inspect_host(), cgroups={}))
    return local.LocalProvider()


async def test_memory_is_limited_without_cgroups(provider_without_cgroups):
    command = "for n in 20 400; do python -c \"x = b'1' * ($n << 20); print('got', $n)\"; done"
    observed = await run_in_new_sandbox(provider_without_cgroups, command, memory_mb=128)
    assert "got 20" in observed and "got 400" not in observed


async def test_processes_are_limited_without_cgroups(provider_without_cgroups):
    program = "import subprocess\ntry:\n for n in range(99): subprocess.Popen(['sleep', '9'])\nexcept OSError: print(n)"
    assert 5 < int(await run_in_new_sandbox(provider_without_cgroups, f'python -c "{program}"', processes=24)) < 24


async def test_limits_that_cannot_hold_give_warnings(provider_without_cgroups):
    warnings = " ".join(await provider_without_cgroups.check(SandboxSpec(cpus=1)))
    assert "memory_mb" in warnings and "cpus" in warnings


@pytest.mark.parametrize("spec", [{"compose": Path("a")}, {"workdir": "/usr/a"}])
async def test_what_cannot_run_is_refused(provider, spec):
    with pytest.raises(ConfigError):
        await provider.check(SandboxSpec(**spec))


async def test_closing_leaves_nothing(provider):
    gc.collect()  # the providers that earlier tests left open
    sleep, children, descriptors = unique_sleep(), list_children(), len(os.listdir("/proc/self/fd"))
    async with provider.open(SandboxSpec()) as sandbox, sandbox.grading() as grader:
        await sandbox.exec(f"setsid {sleep} & sleep 0.1")
        await grader.exec(f"setsid {sleep} & sleep 0.1")
        assert len(find_pids(sleep)) == 2
    assert not find_pids(sleep) and not find_cgroups(os.getpid())
    await provider.close()
    assert list_children() <= children and len(os.listdir("/proc/self/fd")) == descriptors


async def test_cancelling_at_any_moment_of_creation_leaves_nothing(provider):
    before = list_children()

    async def live():
        async with provider.open(SandboxSpec()) as sandbox, sandbox.grading():
            await asyncio.Event().wait()

    for step in range(300):  # through the launcher's start, and then through a sandbox's
        task = asyncio.create_task(live())
        await asyncio.sleep(step / 20_000)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
    [launcher] = list_children() - before
    async with asyncio.timeout(10):
        while children_of(launcher):
            await asyncio.sleep(0.01)
    await provider.close()
    assert list_children() <= before and not find_cgroups(os.getpid())


async def test_a_launcher_that_was_killed_is_replaced_and_its_sandboxes_go_on(provider):
    before = list_children()
    async with provider.open(SandboxSpec()) as sandbox:
        [launcher] = list_children() - before
        os.kill(int(launcher), signal.SIGKILL)
        await asyncio.sleep(0.2)
        assert await run_in_new_sandbox(provider, "echo new") == "new\n"
        async with sandbox.grading() as grader:
            assert (await grader.exec("echo old")).output == "old\n"


def test_signals_that_the_host_ignores_or_blocks_work_in_a_sandbox(tmp_path):
    def as_a_background_job_under_nohup():
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    task = write_task(tmp_path / "t", solution="grep -E 'Sig(Blk|Ign)' /proc/self/status")
    cli("run", task, "--agent", "oracle", "--out", "run", preexec_fn=as_a_background_job_under_nohup, check=True)
    [episode] = sandgym.RunFolder.open("run").episodes()
    _, blocked, _, ignored = episode.turns[0].observation.split()
    mask = int(blocked, 16) | int(ignored, 16)
    assert [number for number in signal.valid_signals() if mask & (1 << (number - 1))] == []  # glibc keeps two


async def test_the_supervisor_is_closed_to_the_agent_and_shows_nothing_of_the_host(provider):
    command = "tr -d '\\0' </proc/1/cmdline; for f in environ mem fd/3 root/etc/hosts; do cat /proc/1/$f; done 2>&1"
    observed = await run_in_new_sandbox(provider, command + "; mount -t tmpfs none /tmp 2>&- || echo no mount")
    assert observed.startswith("sandgymcat") and observed.count("Permission denied") == 4 and "no mount" in observed


async def test_a_sandboxs_root_cannot_change_the_python_that_it_was_forked_from(provider):
    before = list_children()
    async with provider.open(SandboxSpec()) as sandbox:
        [launcher] = list_children() - before
        python = f"/proc/{launcher}/exe"
        is_another_user = inspect_host().id_map.root_ids[0] != os.geteuid()
        assert is_another_user or os.statvfs(python).f_flag & os.ST_RDONLY
        assert await sandbox.download("/proc/self/maps") is None


@pytest.mark.parametrize("env", [{"BIG": "x" * 200_000}, {"PATH": "/nowhere"}])
async def test_a_shell_that_cannot_start_is_the_providers_failure(provider, env):
    with pytest.raises(ProviderError, match="bash"):
        await run_in_new_sandbox(provider, "true", env=env)


async def test_the_agent_cannot_keep_its_supervisor_from_starting_a_shell(provider):
    async with provider.open(SandboxSpec(env={"PATH": "/app:/usr/bin:/bin"})) as sandbox:
        assert "Read-only" in (await sandbox.exec("echo 301 >/proc/sys/kernel/pid_max")).output
        await sandbox.exec("cp /bin/true bash; exit")
        assert (await sandbox.exec("false")).exit_code == 1


async def test_a_failed_change_of_user_changes_nothing(provider):
    async with provider.open(SandboxSpec()) as sandbox:
        await sandbox.exec("v=kept")
        with pytest.raises(SandboxError, match="cannot become the user nosuch"):
            await sandbox.become("nosuch")
        assert (await sandbox.exec("echo $v")).output == "kept\n"


async def test_an_upload_makes_folders_of_any_depth_and_reads_a_bashrc_that_it_brings(provider):
    deep = "a/" * 1100 + "file"
    async with provider.open(SandboxSpec()) as sandbox:
        await sandbox.upload({deep: "deep", "empty/": "", ".bashrc": "export FROM_RC=1"}, "/root/.")
        assert (await sandbox.exec(f"cat ~/{deep}; ls -A ~/empty/; echo $FROM_RC")).output == "deep1\n"


async def test_a_link_that_the_agent_leaves_shows_the_grader_nothing_of_the_inits(provider):
    async with provider.open(SandboxSpec()) as sandbox:
        await sandbox.exec("ln -s /box /peek; rm -r /logs/agent; ln -s /proc /logs/agent")
        async with sandbox.grading() as grader:
            observed = await grader.exec("ls /peek/ 2>&- || echo none; set -- /logs/agent/[0-9]*; echo $#")
    assert observed.output == "none\n2\n"


async def test_a_sandbox_does_not_depend_on_a_short_lived_thread(provider):
    loop, stack, opened = asyncio.new_event_loop(), AsyncExitStack(), []
    opening = stack.enter_async_context(provider.open(SandboxSpec()))
    thread = threading.Thread(target=lambda: opened.append(loop.run_until_complete(opening)))
    thread.start()
    thread.join()
    assert (await asyncio.to_thread(loop.run_until_complete, opened[0].exec("sleep 0.1; echo up"))).output == "up\n"
    await asyncio.to_thread(loop.run_until_complete, stack.aclose())
    loop.close()


def test_kill_9_ends_a_runs_sandboxes_and_a_sweep_spares_the_living(tmp_path):
    sleeps, runs = [unique_sleep(), unique_sleep()], []
    try:
        for index, sleep in enumerate(sleeps):
            task = write_task(tmp_path / str(index), solution=f"setsid {sleep} & {sleep}")
            runs.append(subprocess.Popen([*SANDGYM, "run", task, "--agent", "oracle", "-n", "4"]))
        assert eventually(lambda: all(len(find_pids(sleep)) == 8 for sleep in sleeps))
        alive = find_cgroups(runs[1].pid)
        runs[0].kill()
        runs[0].wait()
        assert eventually(lambda: not find_pids(sleeps[0]))
        assert eventually(lambda: (cgroups.sweep(inspect_host().cgroups), not find_cgroups(runs[0].pid))[1])
        assert len(find_pids(sleeps[1])) == 8 and find_cgroups(runs[1].pid) == alive
    finally:
        for run in runs:
            run.terminate()
            run.wait()


def test_a_run_leaves_no_zombies_where_process_1_reaps_none():
    program = """
import ctypes, glob, sandgym
assert ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0  # orphans now come to this process
assert all(episode.solved for episode in sandgym.run("hello", agent="oracle", per_task=3))
print(*(open(path).read() for path in glob.glob("/proc/self/task/*/children")))"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []


@pytest.mark.parametrize(("hard", "status", "message"), [(4096, 0, "100%"), (200, 2, "ulimit -Hn")])
def test_the_limit_on_open_files_is_raised_to_fit_or_the_run_is_refused(hard, status, message):
    run = [*SANDGYM, "run", "hello", "--agent", "oracle", "-n", "20", "retries=0"]
    result = subprocess.run(["prlimit", f"--nofile=64:{hard}", *run], capture_output=True, text=True)
    assert result.returncode == status and message in result.stdout + result.stderr
    assert "aborted after" not in result.stderr
