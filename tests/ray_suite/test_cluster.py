"""Rollout workers and ranks on real Ray nodes."""

import asyncio
import os
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import SANDGYM, eventually, find_pids, json_lines, make_step, unique_sleep, write_task
from letters import Speaker, tiny_config
from safetensors.torch import load_file
from tiny import save_wide_model

import sandgym
from sandgym import ConfigError, RunFolder, Task
from sandgym.runs.checkpoints import read_manifest
from sandgym.trainer.audit import compare_audits

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def cluster():
    """A head, and two nodes for sandboxes."""
    from ray.cluster_utils import Cluster

    node = {"node_ip_address": "127.0.0.1", "object_store_memory": 100 * 2**20}
    cluster = Cluster(initialize_head=True, head_node_args={**node, "num_cpus": 0, "include_dashboard": False})
    cluster.add_sandbox_node = lambda: cluster.add_node(**node, num_cpus=3, resources={"sandboxes": 2, "learner": 1})
    cluster.add_sandbox_node()
    cluster.add_sandbox_node()
    yield cluster
    cluster.shutdown()


@pytest.fixture
def on_ray(cluster):
    return {"workers": 2, "ray": {"address": cluster.address, "worker_resources": {"sandboxes": 1}}}


def list_live_actors(cluster):
    import ray

    with ray.init(cluster.address):
        return [actor for actor in ray._private.state.actors().values() if actor["State"] != "DEAD"]


def test_workers_and_ranks_on_two_nodes_train_as_one_process_does(tiny_folder, on_ray):
    config = tiny_config(tiny_folder, steps=2, groups_per_step=2, learner={"lr": 0.01, "audit_steps": 1})
    alone = sandgym.train(config)
    spread = sandgym.train(config, **on_ray, **{"learner.ranks": 2, "ray.rank_resources": {"learner": 1}}, out="o")

    def first_episodes(run):
        return sorted((e.id, e.task, e.reward, e.trajectory.segments[1].ids) for e in run.episodes() if e.step == 0)

    assert first_episodes(spread) == first_episodes(alone)
    difference = compare_audits(alone.audit_path(1), spread.audit_path(1))
    assert difference.has_same_tokens and difference.relative < 1e-5
    resumed = sandgym.train(config, steps=3, out="o", resume=True)
    assert [line["step"] for line in resumed.metrics()] == [0, 1, 2, 3]
    assert not torch.equal(
        *(load_file(resumed.checkpoint(n) / "model.safetensors")["model.norm.weight"] for n in (2, 3))
    )


def test_run_samples_through_the_coordinator(tiny_folder, on_ray):
    settings = {"model": str(tiny_folder), "per_task": 3, "limits": {"turns": 2, "tokens_per_turn": 3}}
    alone, spread = (sandgym.run("hello", **settings, **more) for more in ({}, on_ray))
    assert [e.trajectory.ids(3) for e in spread] == [e.trajectory.ids(3) for e in alone]


def test_run_spreads_over_workers_within_one_cap_and_resumes(on_ray, tmp_path):
    class Timer:
        uses_model = False

        async def run(self, env, chat):
            await env.step("date +%s.%N; sleep 0.4; date +%s.%N; touch done")
            env.note(str(os.getpid()))

    for name in "abcdef":
        write_task(tmp_path / "set" / name)
    write_task(tmp_path / "set/windows", '[environment]\nos = "windows"\n')
    settings = {"agent": Timer, "concurrency": 4, "skip_broken": True, "out": "o", "resume": True, **on_ray}
    sandgym.run("set", per_task=1, **settings)
    episodes = sandgym.run("set", per_task=4, **settings)
    assert Counter(episode.task for episode in episodes) == dict.fromkeys("abcdef", 4)
    assert all(episode.solved for episode in episodes) and len({e.turns[1].observation for e in episodes}) == 4
    spans = [tuple(map(float, episode.turns[0].observation.split())) for episode in episodes]
    assert 2 < max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) <= 4


async def test_an_interrupt_ends_the_episodes_on_the_workers(on_ray, cluster):
    sleep = unique_sleep()
    run = asyncio.create_task(sandgym.run_async("hello", agent={"name": "script", "commands": [sleep]}, **on_ray))
    assert await asyncio.to_thread(eventually, lambda: find_pids(sleep), 120)
    run.cancel()
    await asyncio.wait([run])
    assert not find_pids(sleep) and not list_live_actors(cluster)


def test_a_workers_refusal_and_a_resource_that_no_node_has_are_explained(on_ray):
    with pytest.raises(ConfigError, match=r"no node had room for one with .*'tapes'"):
        sandgym.run("hello", agent="oracle", **on_ray, **{"ray.worker_resources": {"tapes": 1}, "ray.timeout": 2})
    with pytest.raises(ConfigError, match="the oracle needs"):
        sandgym.run([Task(steps=(make_step(),))], agent="oracle", **on_ray)


def test_with_no_address_ray_is_started_here_and_sigterm_leaves_a_checkpoint(tiny_folder):
    small = f"model={tiny_folder}", "steps=999", "group_size=2", "eval.enabled=false", "limits.tokens_per_turn=2"
    command = [*SANDGYM, "train", "demo", *small, "workers=1", "checkpoint_every=0", "--out", "o", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        first_lines = [process.stdout.readline() for _ in range(3)]
        process.terminate()
        lines = json_lines("".join(first_lines) + process.stdout.read())
    assert process.returncode == 130 and lines == RunFolder.open("o").metrics()
    assert RunFolder.open("o").checkpoint(lines[-1]["step"]).exists()


@pytest.mark.timeout(600)
def test_a_run_on_vllm_learns_through_the_loss_of_a_node(tiny_folder, on_ray, cluster, caplog):
    sleep = unique_sleep()
    gate = Path("gate").absolute()

    class Lingerer(Speaker):
        """Leaves a process in each sandbox, and stays in flight for as long as the gate is there."""

        async def run(self, env, chat):
            await super().run(env, chat)
            await env.step(f"{sleep} &")
            while gate.exists():
                await asyncio.sleep(0.05)

    def kill_a_node():
        try:
            assert eventually(lambda: len(find_pids(sleep)) > 8, 120)  # more than one worker's share
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
        finally:
            gate.unlink()

    background = ThreadPoolExecutor(1)  # as no batch starts while a callback runs
    kills = []

    def start_killer(metrics):
        if metrics["step"] == 6:
            gate.touch()
            kills.append(background.submit(kill_a_node))

    model = save_wide_model(tiny_folder, Path("wide").absolute())
    settings = {"steps": 14, "groups_per_step": 2, "group_size": 8, "max_staleness": 1, "concurrency": 16}
    config = tiny_config(model, engine="vllm", limits={"tokens_per_turn": 1, "context": 256}, eval_every=0, **settings)
    try:
        run = sandgym.train(config, agent=Lingerer, callbacks=start_killer, **on_ray)
    finally:
        background.shutdown()
        cluster.add_sandbox_node()

    kills[0].result()
    assert "a rollout worker was lost" in caplog.text
    lines = run.metrics()[1:]
    assert lines[0]["reward_mean"] < 0.5 and sum(line["reward_mean"] for line in lines[-3:]) / 3 > 0.8
    assert max(line["staleness_max"] for line in lines) == 1 and all(line["logprob_gap"] < 1e-3 for line in lines)
    trained = [episode for episode in run.episodes() if episode.split == "train"]
    cursor = read_manifest(run.checkpoint()).progress.cursor
    assert Counter(episode.draw for episode in trained) == dict.fromkeys(range(28), 8)
    assert (cursor.next, cursor.in_flight) == (28, ()) and len({episode.id for episode in trained}) == len(trained)
    assert all(e.outcome == "ok" and e.reward == e.trajectory.segments[1].text.isalpha() for e in trained)
    assert eventually(lambda: not find_pids(sleep)) and not list_live_actors(cluster)
