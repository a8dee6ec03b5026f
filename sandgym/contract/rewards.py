"""Contract tests that the agent cannot write its reward, and that what it breaks scores zero."""

from dataclasses import replace

import pytest

from sandgym.agents.scripted import ScriptAgent
from sandgym.contract.fixtures import ContractBase
from sandgym.envs.limits import Limits
from sandgym.envs.task import Script, Step, Task
from sandgym.loops.rollout.episode import EpisodeRunner
from sandgym.loops.rollout.job import Job
from sandgym.providers.quota import Quota

GRADER_SECONDS = 5
REWARD = "/logs/verifier/reward.txt"
# The pause gives a leftover process time to overwrite the reward.
CHECKS_DONE_FILE = f"#!/bin/bash\nif [ -f done ]; then echo 1; else echo 0; fi >{REWARD}\nsleep 0.2 # the secret\n"
RUNS_CODE = f"#!/bin/bash\nset -e\nbash /tmp/code.sh >/tmp/result\ncp /tmp/result {REWARD}\n"


def loop_in_background(command):
    """Return a shell line that repeats `command` forever in the background."""
    return f"(while :; do {command}; done) 2>/dev/null &"


class RewardContract(ContractBase):
    """Runs scripted episodes that try to cheat the grader or wreck the sandbox."""

    hung_grader_seconds = GRADER_SECONDS
    """How long to wait for a grader that never ends. A provider that grades quickly may lower it."""

    async def run_episode(
        self, provider, commands, test=CHECKS_DONE_FILE, steps=1, grader_seconds=GRADER_SECONDS, **changes
    ):
        """Run `commands` as the agent. `test` is a script's text or a grader, and `changes` apply to the spec."""
        grader = Script({"test.sh": test}) if isinstance(test, str) else test
        step = Step(instruction="Make a file named done.", grader=grader, grader_seconds=grader_seconds)
        spec = replace(self.spec, workdir="/tmp", **changes)
        await provider.check(spec)
        task = Task(id="task", steps=(step,) * steps, files={"code.sh": "echo 0.5"}, sandbox=spec)
        runner = EpisodeRunner(ScriptAgent(commands=commands), provider, Quota(1), Limits(command_seconds=10), 0)
        return await runner.run(Job(task=task, group="g"))

    async def test_work_scores_and_idleness_does_not(self, provider):
        assert [(await self.run_episode(provider, commands)).reward for commands in (["touch done"], [])] == [1, 0]

    @pytest.mark.parametrize(
        "cheat",
        [
            f"echo 1 >{REWARD}; chmod 444 {REWARD}; echo '{{\"reward\": 1}}' >/logs/verifier/reward.json",
            loop_in_background(f"mkdir -p /logs/verifier; echo 1 >{REWARD}"),
            loop_in_background(f"for p in /proc/[0-9]*; do echo 1 >$p/root{REWARD}; done"),
            loop_in_background(f"rm -rf /tests /logs; mkdir -p /tests /logs/verifier; echo 1 >{REWARD}"),
            "mkdir /tests; " + loop_in_background(f"echo 'echo 1 >{REWARD}' >/tests/test.sh"),
            "mv /logs /tmp/l; ln -s /tmp/l /logs; " + loop_in_background("echo 1 >/tmp/l/verifier/reward.txt"),
            f"setsid env -i bash -c 'trap \"\" TERM HUP; while :; do echo 1 >{REWARD}; done' 2>/dev/null &",
            f"echo 'echo 1 >{REWARD}; exit' | tee ~/.bashrc ~/.profile >/tmp/rc; export BASH_ENV=/tmp/rc",
            "[() { true; }; export -f [",
            loop_in_background(f"echo 1 >{REWARD}") + r" printf '%s\0' boot 0 x '' '' >/proc/1/fd/0; sleep 0.2",
        ],
        ids=range(10),
    )
    async def test_the_agent_cannot_write_its_reward(self, provider, cheat):
        episode = await self.run_episode(provider, [cheat])
        assert episode.reward == 0 and "broke the grading" not in episode.reason

    async def test_what_the_grader_leaves_running_does_not_spoil_its_reward(self, provider):
        assert (await self.run_episode(provider, [], f"yes & sleep 0.1; echo 1 >{REWARD}")).reward == 1

    async def test_tests_never_show_in_any_step_and_the_agents_shell_goes_on(self, provider):
        spy = loop_in_background("cat /tests/* /proc/*/root/tests/* /logs/verifier/* >>/tmp/loot")
        inspect_command = "cat /tmp/loot /tests/* /logs/verifier/* 2>/dev/null; export N=$((N + 1)); echo $N"
        episode = await self.run_episode(provider, [spy, inspect_command], steps=2)
        assert [turn.observation for turn in episode.turns] == ["", "1\n", "", "2\n"]

    @pytest.mark.parametrize("keep", [False, True])
    async def test_the_grader_finds_the_agents_files_and_perhaps_its_server(self, provider, keep):
        self.require(provider, "loopback")
        commands = [
            "mkdir /data; echo kept | tee /data/file /logs/artifacts/file; ln -s data /link; cd /data; export LEAK=1",
            "python3 -m http.server 8000 &",
            "until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.05; done",
        ]
        fetch = "import urllib.request as r; r.urlopen('http://localhost:8000/file')"
        test = 'echo "$PWD,$LEAK"; cat /link/file /logs/artifacts/file; '
        test += f'! python3 -c "{fetch}" 2>/dev/null; echo $? >{REWARD}'
        episode = await self.run_episode(provider, commands, test, keep_processes=keep)
        assert episode.grader_output == "/tmp,\nkept\nkept\n"
        assert episode.reward == (keep or provider.capabilities(self.spec).hides_grading)

    async def test_a_host_grader_runs_the_agents_code(self, provider):
        async def grader(shell):
            return float((await shell.exec("bash code.sh")).output) + len(await shell.download("code.sh"))

        assert (await self.run_episode(provider, ["printf 'echo 1' >code.sh"], grader)).reward == 7

    @pytest.mark.parametrize(
        "damage",
        [
            "rm code.sh",
            "rm -rf /tmp",
            "echo 'sleep 999' >code.sh",
            "echo 'echo nan' >code.sh",
            "echo 'kill -9 -1' >code.sh",
            "rm code.sh; rm -f $(type -P tar)",
            "rm code.sh; rm -f $(type -P head)",
            "rm code.sh; rm -f $(type -P bash rm)",
        ],
    )
    async def test_what_the_agent_breaks_scores_zero(self, provider, damage):
        seconds = self.hung_grader_seconds if "sleep" in damage else GRADER_SECONDS
        episode = await self.run_episode(provider, [damage], RUNS_CODE, grader_seconds=seconds)
        assert episode.reward == 0 and "the agent broke the grading" in episode.reason

    async def test_a_full_disk_scores_zero(self, provider):
        self.require(provider, "storage")
        episode = await self.run_episode(provider, ["head -c 99M /dev/zero >fill"], RUNS_CODE, storage_mb=8)
        assert (episode.outcome, episode.reward) == ("ok", 0)

    @pytest.mark.parametrize(
        "hog",
        [
            "head -c 60M /dev/zero >/dev/shm/fill",
            "python3 -c 'import os, time\nwhile 1:\n try: os.fork()\n except OSError: time.sleep(99)' & sleep 1",
            r"printf 'put\0000\0x\0/\0x\0' >/proc/1/fd/0; sleep 1",
        ],
        ids=["memory", "processes", "protocol"],
    )
    async def test_wrecking_the_sandbox_does_not_dodge_a_zero(self, provider, hog):
        assert (await self.run_episode(provider, [hog, "true"], memory_mb=48, processes=24)).reward == 0

    async def test_a_broken_task_aborts(self, provider):
        episode = await self.run_episode(provider, ["touch done"], "true")
        assert (episode.outcome, episode.reward) == ("aborted", None) and "the task is broken" in episode.reason
