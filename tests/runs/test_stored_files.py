"""What a run stores: no secrets, and files whose damage is noticed."""

import json
import os
from pathlib import Path

import pytest
from helpers import cli, cli_in_process, write_task
from letters import tiny_config

import sandgym
from sandgym import ConfigError, RunFolder

LEAKY_AGENT = """
class Agent:
    uses_model = False

    def __init__(self, **options):
        self.options = options

    async def run(self, env, chat):
        await env.step(f"echo {self.options['accessToken']}")
        raise RuntimeError(f"refused: {self.options}")
"""
SECRETS = {
    "api_key": "hunter-number-1",
    "accessToken": "hunter-number-2",
    "client-secret": "hunter-number-3",
    "password": 987654321,
    "api_keys": ["hunter-number-4"],
    "models": [{"name": "kept", "API_KEY": "hunter-number-5"}],
    "env": {"HF_TOKEN": "hunter-number-6", "PGPASSWORD": "hunter-number-7", "AWS_SECRET_ACCESS_KEY": "hunter-number-8"},
    "database": "postgresql://me:hunter-number-9@localhost/kept",
    "headers": {"Authorization": "Bearer hunter-number-10"},
}


def test_no_secret_reaches_the_run_folder_or_stderr():
    Path("leaky.py").write_text(LEAKY_AGENT)
    agent = {"name": "leaky:Agent", "max_tokens": 7, "api_key_env": "KEPT", **SECRETS}
    Path("c.yaml").write_text(json.dumps({"tasks": "hello", "retries": 0, "agent": agent}))
    path = os.pathsep.join([".", os.environ.get("PYTHONPATH", "")])
    result = cli("run", "--config", "c.yaml", "--out", "o", env=os.environ | {"PYTHONPATH": path})
    everything = result.stdout + result.stderr + "".join(path.read_text() for path in Path("o").glob("*.*"))
    assert "refused" in result.stderr and "hunter" not in everything and "987654321" not in everything
    kept = {"max_tokens": 7, "api_key_env": "KEPT", "models": [{"name": "kept"}]}
    assert RunFolder.open("o").read_config()["agent"].items() >= kept.items()


def test_a_hosts_secret_that_a_task_prints_is_masked(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "a-token-of-the-host")
    task = write_task(
        tmp_path / "t", '[verifier.env]\nT = "${JUDGE_TOKEN}"', "echo $T; echo 1 >/logs/verifier/reward.txt"
    )
    sandgym.run(task, agent="nop", host_env="JUDGE_TOKEN", out="o")
    assert next(RunFolder.open("o").episodes()).grader_output == "***\n"


def test_an_option_that_only_sounds_like_a_secret_is_pointed_out_and_masks_nothing(caplog):
    sandgym.run("hello", agent="nop", rewards=[{"name": "test_stored_files:mentions", "key": "greet.sh"}], out="o")
    assert "rewards: options named like secrets" in caplog.text
    assert "greet.sh" in next(RunFolder.open("o").episodes()).instructions[0]


def mentions(episode, key):
    return key in episode.instructions[0]


def insert_line(name, line):
    """Make a run of two episodes, and put `line` after the first line of one of its logs."""
    sandgym.run("hello", agent="oracle", per_task=2, out="o")
    first, *rest = Path("o", name).read_bytes().splitlines(keepends=True)
    Path("o", name).write_bytes(b"".join([first, line, *rest]))


RESUME = "run", "hello", "--agent", "oracle", "-n", 2, "--out", "o", "--resume"


@pytest.mark.parametrize("name", ["episodes.jsonl", "metrics.jsonl"])
def test_an_empty_line_is_nothing(name):
    insert_line(name, b" \r\n")
    assert cli_in_process("export", "o", "--format", "sft", "--out", "sft.jsonl").returncode == 0
    assert cli_in_process("view", "o", "--html", "r.html").returncode == 0
    assert "2 of 2 episodes are done" in cli_in_process(*RESUME).stderr


@pytest.mark.parametrize("line", [b'{"id": "eval-0\n', b"\0\0\0\0\n", b"\xff\n", b"7\n"])
@pytest.mark.parametrize("name", ["episodes.jsonl", "metrics.jsonl"])
def test_a_damaged_line_is_named(name, line):
    insert_line(name, line)
    before = Path("o", name).read_bytes()
    commands = [RESUME, ("view", "o", "--html", "r.html")]
    if name == "episodes.jsonl":
        commands.append(("export", "o", "--format", "sft", "--out", "sft.jsonl"))
    for command in commands:
        assert f"{name}: line 2 is damaged" in cli_in_process(*command).stderr
    assert Path("o", name).read_bytes() == before


def test_the_index_names_a_damaged_line_each_time_it_is_opened(caplog):
    insert_line("episodes.jsonl", b"\0\n")
    for _ in range(2):
        assert "The last 2 of 2" in cli_in_process("trace", "o").stdout
    assert caplog.text.count("line 2 is damaged") == 2


@pytest.mark.slow
def test_a_changed_checkpoint_is_refused_and_the_last_whole_one_named(tiny_folder):
    config = tiny_config(tiny_folder, steps=2, group_size=2, checkpoint_every=1, eval={"count": 1})
    final = sandgym.train(config, out="o").checkpoint()
    for name in ["state/optimizer.safetensors", "model.safetensors", "sandgym.json"]:
        data = (final / name).read_bytes()
        (final / name).write_bytes(data[:-4] + b"\1\2\3\4")
        with pytest.raises(ConfigError, match="last whole checkpoint is o/checkpoints/step-000001"):
            sandgym.train(config, out="o", resume=True, steps=3)
        if name == "model.safetensors":
            with pytest.raises(ConfigError, match="SHA-256"):
                sandgym.run(config["tasks"], agent=config["agent"], model=str(final))
        (final / name).write_bytes(data)
    final.rename("damaged")
    assert [line["step"] for line in sandgym.train(config, out="o", resume=True, steps=3).metrics()] == [0, 1, 2, 3]


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_the_umask_decides_a_checkpoints_modes(tiny_folder, umask, mode):
    original = os.umask(umask)
    try:
        run = sandgym.train(tiny_config(tiny_folder, steps=1, group_size=2, eval={"count": 1}), out="o")
    finally:
        os.umask(original)
    assert {path.stat().st_mode & 0o777 for path in run.checkpoint().rglob("*.*")} == {mode}
