"""What `trainer: verl` does around verl. `verl_suite` runs verl itself."""

import json
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from fake_boat import KEY, PLAN_20, TRIAL, FakeBoat
from helpers import cli, eventually, find_pids, make_task, play, unique_sleep
from pyarrow import parquet

import sandgym
from sandgym import ConfigError, RunError, RunFolder, SandboxSpec
from sandgym.integrations.verl import launch
from sandgym.integrations.verl.log_reader import LogReader
from sandgym.integrations.verl.shared_dir import SharedDir
from sandgym.loops.config import load_config
from sandgym.loops.reporting.callbacks import Callback
from sandgym.providers.boat.provider import BoatProvider
from sandgym.runs.folder import episode_to_json

DRY = "train", "demo", "trainer=verl", "limits.context=512", "steps=2", "--dry-run", "--out", "run"


def test_a_dry_run_prints_only_the_command_and_its_rows_are_the_embedded_draws():
    done = cli(*DRY, "trainer.overrides=[critic.optim.lr=1e-4]")
    command = shlex.split(done.stdout.replace("\\\n", ""))
    assert (done.returncode, command[1:3]) == (0, ["-m", "verl.trainer.main_ppo"]), done.stderr
    assert command[-1] == "critic.optim.lr=1e-4" and "actor_rollout_ref.rollout.n=8" in command
    tasks, rows = load_config("demo", {}).task_set(), parquet.read_table("run/verl/train.parquet").to_pylist()
    assert [row["extra_info"]["task"] for row in rows[:10]] == [tasks.draw(draw, 0).id for draw in range(10)]
    assert cli(*DRY, "--resume", "steps=3", "trainer.workers=2").returncode == 0
    for change in ("trainer=embedded", "learner.lr=1"):
        refused = cli(*(word for word in DRY if word != "--dry-run" or "lr" in change), "--resume", change)
        assert refused.returncode == 2 and "--resume cannot change" in refused.stderr


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("max_staleness=2", "max_staleness"),
        ("algorithm=sft", "algorithm"),
        ("loss.advantage=statistics:quantiles", "loss.advantage"),
        ("learner.lora.rank=4", "learner.lora"),
        ("engine={name: vllm, replicas: 2}", "engine.replicas"),
        ("learner.mini_batches=2", "must divide groups_per_step"),
        ("trainer.workers=6", "trainer.workers"),
        ("trainer.nodes=2", "address"),
        ("trainer.overrides=++actor_rollout_ref.rollout.n=2", "follows from sandgym's own settings"),
        ("keep_best=eval_success", "keep_best: leave it out"),
    ],
)
@pytest.mark.slow
def test_what_verl_cannot_honour_is_refused_before_anything_is_written(override, message):
    done = cli(*DRY, override)
    assert done.returncode == 2 and message in done.stderr and not Path("run").exists()


def test_what_other_processes_cannot_share_is_refused():
    @sandgym.family
    def only_here(draw):
        return make_task()

    with pytest.raises(ConfigError, match="only this process knows"):
        sandgym.train("demo", trainer="verl", tasks=only_here)
    with pytest.raises(ConfigError, match="quota"):
        sandgym.train("demo", trainer="verl", quota=sandgym.Quota(1))


async def test_workers_divide_boats_limits(monkeypatch):
    monkeypatch.setenv("BOAT_API_KEY", KEY)
    with FakeBoat(PLAN_20) as boat:
        provider = BoatProvider(shares=4, base_url=boat.url, max_dollars=8)
        limits = await provider._limits()
        await provider.close()
    assert (limits.max_active, limits.starts) == (25, {60: 3, 3600: 15, 86400: 50})
    assert (provider._config.max_dollars, provider._config.requests_per_minute) == (2, 135)
    with FakeBoat(TRIAL) as boat:
        provider = BoatProvider(shares=3, base_url=boat.url)
        with pytest.raises(ConfigError, match=r"3 workers cannot share the plan's VMs .* trainer\.workers"):
            await provider.check(SandboxSpec())
        await provider.close()


@pytest.fixture
def folder():
    with RunFolder.create(Path("run"), {}, "train") as folder:
        SharedDir(folder.path).clear()
        yield folder


def make_log_reader(folder):
    return LogReader(SharedDir(folder.path), folder, Callback(), load_config("demo", {}).make_algorithm())


async def test_a_log_reader_takes_up_from_a_killed_one_and_waits_for_whole_lines(folder):
    shared_dir, episode = SharedDir(folder.path), replace(await play(make_task(), ["touch done"]), split="train")
    shared_dir.add_episode(replace(episode, id="first", reward=0))
    make_log_reader(folder).catch_up()

    log_reader, [worker] = make_log_reader(folder), shared_dir.worker_files()
    for part in (episode_to_json(episode), "\n"):
        assert len(list(folder.episodes())) == 1
        with worker.open("a") as file:
            file.write(part)
        log_reader.catch_up()
    shared_dir.metrics.write_text(json.dumps({"step": 1, "data": {"actor/grad_norm": 2}}) + "\n")
    log_reader.catch_up()
    make_log_reader(folder).catch_up()
    [line] = folder.metrics()
    assert (line["episodes"], line["reward_mean"], line["grad_norm"], len(list(folder.episodes()))) == (2, 0.5, 2, 2)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("touch run/verl/live/elsewhere.1.worker; SLEEP", "workers died"),
        ("printf 'on the node n: why' >run/verl/live/failure; SLEEP", "on the node n: why"),
        (f"{sys.executable} -c 'raise ValueError(\"0 GPUs\")'", "ValueError: 0 GPUs"),
    ],
)
async def test_verl_is_stopped_where_it_would_wait_for_ever_and_the_cause_is_given(
    folder, monkeypatch, program, message
):
    monkeypatch.setattr(launch, "SILENT_SECONDS", 0.1)
    monkeypatch.setattr(launch, "EXIT_SECONDS", 0.1)
    command = ["sh", "-c", program.replace("SLEEP", sleep := unique_sleep())]
    with pytest.raises(RunError, match=message):
        await launch._supervise(command, SharedDir(folder.path), make_log_reader(folder), steps=1)
    assert eventually(lambda: not find_pids(sleep))
