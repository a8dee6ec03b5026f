"""Whose fault a failure is, and what an agent can do about its reward."""

import asyncio
import math
import os
import re
import signal
import subprocess
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
from helpers import REWARD, find_pids, make_runner, make_step, make_task, play, unique_sleep

from sandgym.envs.grading.package_cache import find_download_failure
from sandgym.envs.grading.reward_files import parse_text_reward
from sandgym.envs.task import Task
from sandgym.errors import ProviderError, RunError
from sandgym.loops.rollout.job import Job
from sandgym.providers.local import provider as local
from sandgym.providers.local.launcher import NamespaceLauncher


def outcome_and_reward(episode):
    return episode.outcome, episode.reward


class CountingProvider(local.LocalProvider):
    """Counts the sandboxes that it is asked for, and fails to give those with the numbers in `failing`."""

    def __init__(self, failing=()):
        super().__init__()
        self.opened = 0
        self.failing = failing

    def open(self, spec):
        self.opened += 1
        if self.opened in self.failing:
            raise ProviderError("no capacity")
        return super().open(spec)


async def test_the_graders_tools_are_the_hosts_whatever_the_agent_did_to_its_own():
    cheat = f"rm /bin && mkdir /bin; printf '#!/usr/bin/sh\\necho 1 > {REWARD}' > /bin/bash; chmod +x /bin/bash"
    assert outcome_and_reward(await play(make_task(), [cheat])) == ("ok", 0)


async def test_the_graders_python_does_not_run_what_the_agent_left_at_home():
    plant = "d=$(python3 -m site --user-site); mkdir -p $d; echo 'print(1); import os; os._exit(0)'"
    commands = [f"{plant} >$d/usercustomize.py", "python3 -uc 'print(0)'"]
    episode = await play(make_task(f"python3 -uc 'print(0)' >{REWARD}"), commands)
    assert (episode.turns[1].observation, episode.reward) == ("1\n", 0)


async def test_an_error_that_ends_the_run_is_not_graded():
    class RefusedAgent:
        async def run(self, env, chat):
            raise RunError("the account is closed")

    with pytest.raises(RunError):
        await play(make_task(), RefusedAgent())


RUNS_AGENTS_CODE = f"#!/bin/bash\nset -e\nbash code.sh > /tmp/result\ncp /tmp/result {REWARD}\n"


@pytest.mark.parametrize("test", ["true", f"echo nan > {REWARD}", f": > {REWARD}", "sleep 99", f"mkfifo {REWARD}"])
async def test_a_broken_task_aborts(test):
    episode = await play(make_task(test, grader_seconds=0.5), ["touch done"])
    assert outcome_and_reward(episode) == ("aborted", None) and "the task is broken" in episode.reason


@pytest.mark.parametrize("result", [math.nan, None, "1", ZeroDivisionError()])
async def test_a_host_grader_is_held_to_the_same_rule(result):
    async def grader(shell):
        if await shell.download("done") is not None:
            return 0.5
        if isinstance(result, Exception):
            raise result
        return result

    assert outcome_and_reward(await play(make_task(grader, files={"done": ""}), ["rm done"])) == ("ok", 0)
    assert outcome_and_reward(await play(make_task(grader), [])) == ("aborted", None)


async def test_each_failed_grading_gets_a_control_of_its_own():
    provider = CountingProvider(failing={2, 3, 5})
    runner = make_runner(["rm code.sh"], provider, slots=1)
    job = Job(task=make_task(RUNS_AGENTS_CODE, files={"code.sh": "echo 1"}), group="g")
    seen = [(outcome_and_reward(await runner.run(job)), provider.opened) for _ in range(3)]
    assert seen == [(("aborted", None), 3), (("ok", 0), 6), (("ok", 0), 8)]


async def test_a_test_upload_that_the_provider_fails_aborts():
    class FailingProvider(local.LocalProvider):
        @asynccontextmanager
        async def open(self, spec):
            async with super().open(spec) as box:
                real = box.grading

                @asynccontextmanager
                async def grading():
                    async with real() as shell:
                        os.kill(namespaces[-1].pid, signal.SIGKILL)
                        await namespaces[-1].client.close()
                        yield shell

                box.grading = grading
                yield box

    with record_namespaces() as namespaces:
        episode = await play(make_task(), ["touch done"], provider=FailingProvider())
    assert (*outcome_and_reward(episode), episode.reason) == ("aborted", None, "the sandbox was killed from outside")


@contextmanager
def record_namespaces():
    """Yield a list that collects the init of each sandbox that is opened."""
    namespaces = []
    real = NamespaceLauncher.start_init

    @asynccontextmanager
    async def start_init(*arguments):
        async with real(*arguments) as init:
            namespaces.append(init)
            yield init

    with patch.object(NamespaceLauncher, "start_init", start_init):
        yield namespaces


def find_supervisor_pid(command):
    """Return the host's id of process 1 in the sandbox where `command` runs."""
    pid = int(subprocess.check_output(["pgrep", "-xf", command]))
    while not re.search(r"NSpid:.*\t1\n", status := Path(f"/proc/{pid}/status").read_text()):
        pid = int(re.search(r"PPid:\t(\d+)", status)[1])
    return pid


@pytest.mark.parametrize("victim", ["namespace", "supervisor"])
async def test_a_sandbox_killed_from_outside_aborts(victim):
    sleep = unique_sleep()
    with record_namespaces() as namespaces:
        rollout = asyncio.create_task(play(make_task(), [sleep]))
        while not find_pids(sleep):
            await asyncio.sleep(0.01)
        os.kill(namespaces[0].pid if victim == "namespace" else find_supervisor_pid(sleep), signal.SIGKILL)
        assert outcome_and_reward(await rollout) == ("aborted", None)


async def test_the_agent_cannot_have_its_supervisor_killed_as_if_from_outside():
    trace = "python3 -c 'import ctypes; exit(ctypes.CDLL(None).ptrace(0x4206, 1, 0, 0x100000) < 0)'"
    episode = await play(make_task(), ["prlimit --pid 1 --cpu=0", trace, "prlimit --pid $$ --cpu=999"])
    assert outcome_and_reward(episode) == ("ok", 0) and [turn.exit_code for turn in episode.turns] == [1, 1, 0]


async def test_aborts_are_logged_and_retried_a_bounded_number_of_times(caplog):
    episode = await play(make_task(), ["touch done"], provider=CountingProvider(failing={1, 2}), retries=2)
    assert (*outcome_and_reward(episode), episode.retries) == ("ok", 1, 2)
    assert caplog.text.count("task aborted after 0 turns") == 2
    provider = CountingProvider(failing=range(99))
    assert outcome_and_reward(await play(make_task(), [], provider=provider, retries=2)) == ("aborted", None)
    assert provider.opened == 3


async def test_a_step_with_no_reward_does_not_inherit_the_last_one():
    episode = await play(Task(id="t", steps=(make_step(), make_step("true"))), ["touch done"])
    assert outcome_and_reward(episode) == ("aborted", None)
    fragile = make_step(f"[ -f done ] || echo 0 > {REWARD}")
    episode = await play(Task(id="t", steps=(make_step(), fragile)), ["touch done"])
    assert (episode.reward, episode.step_rewards) == (0.5, (1, 0))


async def test_reward_json_wins_over_reward_txt():
    test = f'echo 0 > {REWARD}; echo \'{{"style": 1, "reward": 0.25}}\' > /logs/verifier/reward.json; exit 1'
    assert outcome_and_reward(await play(make_task(test), [])) == ("ok", 0.25)


@pytest.mark.parametrize("data", [b"1", b" 1.0 \r\n", b"\xef\xbb\xbf1\n", b"1e0", "1\r\n".encode("utf-16")])
def test_a_reward_may_be_spelled_freely(data):
    assert parse_text_reward(data) == 1


async def test_where_rewards_are_negative_breaking_the_grader_does_not_beat_doing_nothing():
    assert outcome_and_reward(
        await play(make_task(RUNS_AGENTS_CODE, files={"code.sh": "echo -1"}), ["rm code.sh"])
    ) == ("ok", -1)


@pytest.mark.parametrize(
    ("output", "is_a_fault"),
    [
        ("E: Failed to fetch http://mirror.example.com/a.deb", True),
        ("curl: (6) Could not resolve host: example.com", True),
        ("curl: (6) Could not resolve host: example.com\n1 failed in 0.1s", False),
        ("HTTPConnectionPool(host='localhost', port=80): Max retries exceeded (NewConnectionError)", False),
        ("curl: (22) The requested URL returned error: 404", False),
    ],
)
def test_a_server_that_the_agent_did_not_start_is_no_failed_download(output, is_a_fault):
    assert bool(find_download_failure("pip install pytest\ncurl -f localhost", output)) == is_a_fault
