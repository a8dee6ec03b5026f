"""`sandgym run` and `sandgym doctor`, as a user starts them."""

import json
import os
import signal
import subprocess
import sys

import pytest
from helpers import SANDGYM, cli, cli_in_process, eventually, find_pids, json_lines, unique_sleep, write_task

import sandgym


def test_json_has_an_episode_a_line_and_matches_the_run_folder(tmp_path):
    (tmp_path / "script.json").write_text(json.dumps(["echo hi", "touch done; exit 4"]))
    task = write_task(tmp_path / "t")
    result = cli("run", task, "--agent", "script", "--script", "script.json", "-n", 3, "--json", "--out", "o")
    episodes = json_lines(result.stdout)
    assert result.returncode == 0 and len({episode["id"] for episode in episodes}) == 3
    assert {key: episodes[0][key] for key in ("task", "outcome", "reward")} == {
        "task": "t",
        "outcome": "ok",
        "reward": 1,
    }
    position = {"attempt": 0, "step": 0, "reply": None}
    assert episodes[0]["turns"] == [
        {"action": "echo hi", "observation": "hi\n", "exit_code": 0, **position},
        {"action": "touch done; exit 4", "observation": "", "exit_code": 4, **position},
    ]
    assert json_lines((tmp_path / "o/episodes.jsonl").read_text()) == episodes
    again = cli_in_process("run", "--config", "o/config.yaml", "--json", "per_task=1")
    assert [episode["turns"] for episode in json_lines(again.stdout)] == [episodes[0]["turns"]]


def test_a_reward_of_zero_is_not_a_failure():
    result = cli("run", "hello", "--agent", "nop")
    assert result.returncode == 0 and "0.000" in result.stdout and "The run is in runs/" in result.stdout


def test_a_run_of_aborts_fails_and_says_why(tmp_path):
    task = write_task(tmp_path / "t", test=r"printf '\033[2Jbroken'")
    result = cli("run", task, "--agent", "nop", "--json")
    assert result.returncode == 1 and json_lines(result.stdout)[0]["reward"] is None
    assert "every episode aborted" in result.stderr and "\033" not in result.stderr
    overrides = "max_aborts=3", "retries=0"
    result = cli_in_process("run", task, "--agent", "nop", "--json", "-n", 500, "--concurrency", 2, *overrides)
    assert result.returncode == 1 and len(json_lines(result.stdout)) < 6
    assert "in a row aborted" in result.stderr and "wrote no /logs/verifier/reward.txt" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("run", "tasks"),
        ("run nowhere --agent nop", "nowhere"),
        ("run hello", "--model"),
        ("run hello --agent script", "--script"),
        ("run hello --agent script --script none.json", "none.json"),
        ("run hello --agent nop -n 0", "per_task"),
        ("run hello --agent nop --colour", "--colour"),
        ("run hello --agent nop --provider cloud", "cloud"),
        ("train nothing.yaml", "nothing.yaml"),
        ("train demo stpes=1", "stpes"),
        ("train demo agent=oracle", "agent"),
        ("train demo sampling.temperature=0", "sampling.temperature"),
        ("fly", "fly"),
    ],
)
def test_bad_usage_is_a_short_error_and_starts_nothing(tmp_path, arguments, named):
    result = cli_in_process(*arguments.split())
    assert result.returncode == 2 and named in result.stderr and len(result.stderr.splitlines()) <= 2
    assert not list(tmp_path.iterdir())


def test_a_run_never_overwrites(tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert cli("run", "hello", "--agent", "nop", "--out", tmp_path).returncode == 2
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


def test_an_oracle_run_does_not_load_torch():
    program = "import sys, sandgym, sandgym.cli.main\n"
    program += "print(sandgym.run('hello', agent='oracle')[0].reward, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1.0 False\n"


def test_help_loads_no_heavy_library():
    program = "import sys; from sandgym.cli.main import run_command; run_command(['--help'])\n"
    program += "print(sorted({'pydantic', 'yaml', 'numpy', 'torch'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("\n[]\n")


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_finished_episodes_and_ends_the_rest(tmp_path, interrupt):
    sleep = unique_sleep()
    write_task(tmp_path / "set/a")
    write_task(tmp_path / "set/b", solution=sleep)
    command = [*SANDGYM, "run", "set", "--agent", "oracle", "--concurrency", "1", "--out", "o"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        started = eventually(lambda: find_pids(sleep))
        os.killpg(process.pid, interrupt)
        lines = [line for line in process.stderr if not line.startswith("swept up")]  # after other tests' runs
        assert started and (lines, process.wait()) == (
            ["using the local provider (the default)\n", "interrupted\n"],
            130,
        )
    assert [episode.task for episode in sandgym.RunFolder.open("o").episodes()] == ["a"] and not find_pids(sleep)


def test_a_users_agent_is_found_by_module(tmp_path):
    (tmp_path / "mine.py").write_text(
        "class Toucher:\n    uses_model = False\n    def __init__(self, file): self.file = file\n"
        "    async def run(self, env, chat): await env.step(f'touch {self.file}')\n"
    )
    result = cli("run", write_task(tmp_path / "t"), "--agent", "mine:Toucher", "agent.file=done", "--json")
    assert json_lines(result.stdout)[0]["reward"] == 1


async def test_the_python_api_works_inside_a_running_loop():
    assert [episode.reward for episode in await sandgym.run_async("hello", agent="oracle", per_task=2)] == [1, 1]
    assert [episode.reward for episode in sandgym.run("hello", agent="nop")] == [0]


def test_every_public_name_resolves():
    assert [getattr(sandgym, name).__name__ for name in sandgym.__all__] == sandgym.__all__


def test_doctor_finds_a_working_sandbox_or_says_how_to_get_one(tmp_path):
    result = cli_in_process("doctor")
    assert result.returncode == 0 and "a local sandbox started" in result.stdout and "gpu" in result.stdout
    result = cli("doctor", env={**os.environ, "PATH": str(tmp_path)})
    assert result.returncode == 0 and "started, in namespaces" in result.stdout and "docker.io" in result.stdout


def test_a_plugins_prints_and_secrets_stay_out_of_the_records(tmp_path):
    (tmp_path / "loud.py").write_text(
        "class Agent:\n    uses_model = False\n    def __init__(self, api_key): print('made')\n"
        "    async def run(self, env, chat): print('running')\n"
    )
    result = cli("run", "hello", "--agent", "loud:Agent", "agent.api_key=hunter2", "--json", "--out", "o")
    assert len(json_lines(result.stdout)) == 1 and "running" in result.stderr
    assert "hunter2" not in (tmp_path / "o/config.yaml").read_text()
