"""Local sandboxes where namespaces are forbidden. docker_suite/test_rented_container.py runs these in a container."""

import asyncio
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from helpers import SANDGYM, children_of, cli, eventually, find_pids, make_task, play, unique_sleep, write_task

from sandgym.contract import ProviderContract
from sandgym.errors import ConfigError
from sandgym.providers.base import SandboxSpec
from sandgym.providers.local.chroot.template import compute_key
from sandgym.utils.settings import cache_home

pytestmark = pytest.mark.chroot
ROOTS = cache_home() / "sandgym/chroots"


class TestChroot(ProviderContract):
    config = {"provider": {"name": "local", "isolation": "chroot"}}  # noqa: RUF012
    hung_grader_seconds = 2


async def run_python(sandbox, statement):
    """Return "ok", or the name of what the statement raised."""
    program = f"import ctypes, os, resource, socket\ntry: {statement}; print('ok')\n"
    await sandbox.upload({"try.py": program + "except Exception as error: print(type(error).__name__)"}, "/tmp")
    return (await sandbox.exec("python3 /tmp/try.py", timeout=30)).output.strip()


def list_sandbox_processes():
    uids = {}
    for path in Path("/proc").glob("[0-9]*"):
        try:
            if ") Z " not in (path / "stat").read_text():
                uids[path.name] = path.stat().st_uid
        except OSError:
            continue
    return [pid for pid, uid in uids.items() if uid > 2**30]


async def test_the_host_chooses_a_chroot_and_says_once_what_is_weaker(provider):
    assert provider.isolation == "chroot"
    result = cli("run", "hello", "--agent", "oracle", "-n", "4")
    assert result.returncode == 0 and "100%" in result.stdout and result.stderr.count("no namespaces") == 1
    report = cli("doctor").stdout
    assert "a Docker container, as root" in report and "in a chroot" in report and "provider=boat" in report
    assert "--privileged" not in report and "sysctl" not in report


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        ({"image": "debian"}, "an image"),
        ({"network": "public"}, "network_mode 'public'"),
        ({"other_networks": frozenset({"allowlist"})}, "network_mode 'allowlist'"),
        ({"other_users": True}, "a user other than root"),
        ({"keep_processes": True}, "keep_processes"),
        ({"hidden": (Path("/usr/share/task"),)}, "cannot hide its tests"),
    ],
)
async def test_a_task_that_needs_more_is_refused_by_name(provider, spec, name):
    with pytest.raises(ConfigError, match=name):
        await provider.check(SandboxSpec(**spec))


def test_an_agent_that_needs_loopback_is_refused():
    result = cli("run", "hello", "--agent", "external", "agent.command=ls", "--model", "none")
    assert result.returncode == 2 and "capability loopback" in result.stderr


def test_with_no_isolation_to_be_had_nothing_runs_and_the_remote_providers_are_named():
    result = subprocess.run(
        ["setpriv", "--bounding-set=-all", *SANDGYM, "run", "hello", "--agent", "oracle", "--provider", "local"],
        capture_output=True,
        text=True,
    )
    message = " ".join(result.stderr.split())
    assert result.returncode == 2 and "root lacks the capabilities" in message
    assert all(name in message for name in ("DOCKER_HOST=ssh://", "provider=boat", "provider=harbor"))


async def test_a_sandbox_cannot_read_anothers_files_or_processes(provider):
    sleep = unique_sleep()
    async with provider.open(SandboxSpec(env={"MINE": "private"})) as other, provider.open(SandboxSpec()) as sandbox:
        pid = (await other.exec(f"echo private >/app/file; chmod -R a+rX /app; {sleep} & echo $!")).output.strip()
        [file] = ROOTS.glob("*/*/app/file")
        paths = [file, "/app/file", "/../../../app/file", *(f"/../{root.name}/app/file" for root in file.parents)]
        paths += [f"/proc/{pid}/{name}" for name in ("environ", "cmdline", "root/app/file", "cwd/file")]
        observed = (await sandbox.exec(f"cat {' '.join(map(str, paths))}; kill {pid}; ps -e -o args")).output
        assert "private" not in observed and sleep not in observed and "Operation not permitted" in observed
        assert sleep in (await other.exec("ps -e -o args")).output and find_pids(sleep)
        assert await run_python(sandbox, "os.chroot('/tmp')") == "PermissionError"


async def test_a_sandbox_cannot_read_the_tests_or_sandgyms_environment_or_signal_it(provider, tmp_path):
    tests = write_task(tmp_path / "task") / "tests/test.sh"
    sleep = unique_sleep()
    before = set(children_of("self"))
    with subprocess.Popen(sleep.split(), env={"HOST_SECRET": "hunter2", "PATH": os.defpath}) as neighbour:
        try:
            async with provider.open(SandboxSpec()) as sandbox:
                [launcher] = set(children_of("self")) - {neighbour.pid, *before}
                [init] = children_of(launcher)
                [supervisor] = children_of(init)
                for pid in (os.getpid(), neighbour.pid, launcher, init, supervisor):
                    assert await run_python(sandbox, f"open('/proc/{pid}/environ').read()") != "ok"
                    assert await run_python(sandbox, f"os.kill({pid}, 0)") == "PermissionError"
                    assert (
                        await run_python(sandbox, f"resource.prlimit({pid}, resource.RLIMIT_CPU)") == "PermissionError"
                    )
                assert await run_python(sandbox, "open('/proc/self/environ').read()") == "ok"
                for path in (tests, __file__, "/tests/test.sh"):
                    assert await run_python(sandbox, f"open('{path}')") == "FileNotFoundError"
                await sandbox.exec("kill -9 -1")
                assert neighbour.poll() is None and (await sandbox.exec("echo alive")).output == "alive\n"
        finally:
            neighbour.kill()


async def test_a_sandbox_cannot_reach_the_hosts_sockets_or_ipc(provider):
    abstract_name = f"\0test-{os.getpid()}"
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as abstract:
        abstract.bind(abstract_name)
        abstract.listen()
        address = server.getsockname()
        socket.create_connection(address).close()
        async with provider.open(SandboxSpec()) as sandbox:
            for statement in (
                f"socket.create_connection({address})",
                f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'', {address})",
                f"socket.socket(socket.AF_UNIX).connect({abstract_name!r})",
            ):
                assert await run_python(sandbox, statement) == "PermissionError"
            assert (
                await run_python(sandbox, "assert ctypes.CDLL(None).shmget(0, 4096, 0o1666) >= 0") == "AssertionError"
            )
            assert await run_python(sandbox, "import asyncio; asyncio.run(asyncio.sleep(0))") == "ok"


async def test_a_sandbox_changes_none_of_its_tools_and_leaves_nothing_for_the_next(provider):
    damage = "echo >>/usr/bin/tar; mv /usr /u; rm /bin /etc/passwd /dev/null; touch /usr/x /etc/x /proc/x /dev/x"
    litter = "mkdir -p /a/b /dev/shm/c; chmod 0 /a/b /a /dev/shm/c; touch /.d /-e '/f g'"
    listing = "ls -A / /usr /etc /dev /dev/shm /tmp; md5sum /usr/bin/tar"
    async with provider.open(SandboxSpec()) as sandbox:
        before = (await sandbox.exec(listing)).output
    async with provider.open(SandboxSpec()) as sandbox:
        assert len((await sandbox.exec(damage)).output.splitlines()) == 9
        assert (await sandbox.exec(litter)).exit_code == 0
    async with provider.open(SandboxSpec()) as sandbox:
        assert (await sandbox.exec(listing)).output == before


async def test_locking_the_grading_folders_does_not_dodge_a_zero():
    commands = ["mkdir -p /tests/a /logs/verifier/b; chmod 0 /tests/a /tests /logs/verifier/b /logs/verifier /logs"]
    episode = await play(make_task(), commands)
    assert (episode.outcome, episode.reward, episode.broke_grading) == ("ok", 0, False)


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_sandbox_whose_init_or_supervisor_is_killed_aborts_and_leaves_no_process(provider, depth):
    sleep = unique_sleep()
    before = set(children_of("self"))
    rollout = asyncio.create_task(play(make_task(), [f"setsid {sleep} & sleep 1"], provider=provider))
    while not find_pids(sleep):
        await asyncio.sleep(0.01)
    [victim] = set(children_of("self")) - before
    for _ in range(depth):
        [victim] = children_of(victim)
    os.kill(victim, signal.SIGKILL)
    assert (await rollout).outcome == "aborted" and not find_pids(sleep)


async def test_kill_9_of_the_owner_leaves_no_process_and_a_sweep_no_file(provider, tmp_path):
    sleep = unique_sleep()
    task = write_task(tmp_path / "t", solution=f"touch /left; (trap '' TERM HUP; setsid {sleep} &); {sleep}")
    with subprocess.Popen([*SANDGYM, "run", task, "--agent", "oracle", "-n", "4"]) as owner:
        try:
            assert eventually(lambda: len(find_pids(sleep)) == 8, 120)
            assert len(list_sandbox_processes()) >= 8
            runtime = [
                *children_of(owner.pid),
                *(pid for child in children_of(owner.pid) for pid in children_of(child)),
            ]
        finally:
            owner.kill()
    assert eventually(lambda: not list_sandbox_processes())
    assert eventually(lambda: not set(runtime) & set(find_pids("sandgym")))
    assert len(list(ROOTS.glob("*/*/left"))) == 4
    (ROOTS / "outdated/template").mkdir(parents=True)
    assert len(await provider.sweep()) == 5
    assert not list(ROOTS.glob("*/*/left")) and [path.name for path in ROOTS.glob("*/")] == [compute_key()]
