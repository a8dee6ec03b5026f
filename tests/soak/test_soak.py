"""A long training run on real sandboxes, Docker, vLLM and a judge, while all of them fail and the disk fills."""

import gc
import itertools
import logging
import os
import shutil
import signal
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import faults
import pytest
from helpers import REWARD, eventually, make_step
from judge_server import FAULTS, JudgeServer
from lab import REGISTRY, things_of
from tiny import save_wide_model

import sandgym
from sandgym import Message, RunError, SandboxSpec, Task
from sandgym.providers.local.host import inspect_host
from sandgym.utils.owner import owner_label
from sandgym.utils.settings import cache_home

pytestmark = pytest.mark.soak
EPISODES = int(os.environ.get("SOAK_EPISODES", 10_000))
GROUPS, SIZE, CONCURRENCY = 10, 10, 24
JUDGE_SCORE = 0.5
STEPS = EPISODES // (GROUPS * SIZE)
PLACES = [SandboxSpec(provider="docker", image=f"{REGISTRY}/base")]
PLACES += [SandboxSpec(provider="local", image=f"{REGISTRY}/base")] * 2 + [SandboxSpec(provider="local")] * 7


def earned(text):
    """Never 0, which is what a fault would score."""
    return 1 + text.isalpha()


class Speaker:
    """Appends, so a command that is lost or runs twice changes the reward."""

    async def run(self, env, chat):
        reply = await chat.complete([Message("user", "Speak.")])
        await env.step(f"printf {earned(reply.text)} >>said")


async def on_the_host(shell):
    return float(await shell.download("said") or 0)


@sandgym.family
def chatter(draw):
    grader = on_the_host if draw.rng.random() < 0.5 else f"#!/bin/bash\ncat said >{REWARD} || echo 0 >{REWARD}\n"
    return Task(steps=(make_step(grader),), files={"salt": str(draw.rng.random())}, sandbox=PLACES[draw.index % 10])


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", disk], check=True)
    yield disk
    subprocess.run(["umount", disk], check=True)


def held():
    """All that a run could leak but processes."""
    gc.collect()
    groups = {parent.path for parent in inspect_host().cgroups.values()}
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "containers": things_of(os.getpid()),
        "mounts": sorted(line for line in Path("/proc/self/mounts").read_text().splitlines() if " overlay " in line),
        "cgroups": [path for group in groups for path in group.glob(f"sandgym-{owner_label()}-*")],
        "scratch folders": list(cache_home().glob("sandgym/scratch/*")),
    }


class Storm:
    """Sandboxes are killed all the time, and the other faults come one by one as the run goes on."""

    def __init__(self, out, replicas, judge):
        self.out, self.replicas, self.judge = out, replicas, judge
        self.counts, self.over, self.most_descriptors = Counter(), threading.Event(), 0

    def kill_sandboxes(self):
        for kind in itertools.cycle(["init", "supervisor", "launcher", "container"]):
            if self.over.wait(0.4):
                break
            self.most_descriptors = max(self.most_descriptors, len(os.listdir("/proc/self/fd")))
            try:
                self.counts[f"{kind} killed"] += faults.kill_a_sandbox(kind)
            except subprocess.CalledProcessError:  # the engine is restarting
                continue

    def break_judge(self):
        """Each stretch outlasts a request's retries, so that whole episodes fail."""
        for fault in itertools.cycle(FAULTS):
            if self.over.wait(12):
                break
            self.judge.fault = fault
            self.over.wait(3)
            self.judge.fault = None

    def break_services(self):
        plan = [
            (0.1, "vLLM restarted", self._restart_replica),
            (0.25, "Docker restarted", lambda: faults.restart_docker(signal.SIGTERM)),
            (0.45, "disk filled", self._fill_disk),
            (0.6, "Docker restarted", lambda: faults.restart_docker(signal.SIGKILL)),
            (0.8, "disk filled", self._fill_disk),
        ]
        for share, name, fault in plan:
            while self._lines() <= share * STEPS + 1:
                if self.over.wait(0.5):
                    return
            fault()
            self.counts[name] += 1

    def _lines(self):
        log = self.out / "metrics.jsonl"
        return log.read_text().count("\n") if log.exists() else 0

    def _restart_replica(self):
        self.replicas[0].kill()
        self.replicas[0].start()
        assert eventually(self.replicas[0].answers, 600)

    def _fill_disk(self):
        faults.fill(self.out.parent)
        assert eventually(lambda: not (self.out.parent / "ballast").exists(), 300)


@pytest.mark.timeout(3600)
def test_no_fault_becomes_a_reward_a_lost_record_or_a_leak(tiny_folder, tmp_path, small_disk, caplog):
    caplog.set_level(logging.INFO, "sandgym")
    faults.adopt_orphans()
    model, out = save_wide_model(tiny_folder, tmp_path / "model"), small_disk / "run"
    replicas = [faults.Replica(model, tmp_path / f"vllm-{number}.log") for number in range(2)]
    config = {"model": str(model), "dtype": "float32", "tasks": chatter, "agent": "test_soak:Speaker"}
    config |= {"engine": {"name": "vllm", "urls": [replica.url for replica in replicas]}, "concurrency": CONCURRENCY}
    config |= {"steps": STEPS, "groups_per_step": GROUPS, "group_size": SIZE, "max_refills": 0, "max_staleness": 1}
    config |= {"limits": {"tokens_per_turn": 1, "context": 256}, "eval": {"count": 10}, "checkpoint_every": 3}
    judge = JudgeServer({"1": JUDGE_SCORE})
    config |= {"rewards": [judge.config(criteria="It is polite.", retries=1, timeout=1)], "max_aborts": 100}
    storm, stops = Storm(out, replicas, judge), 0
    try:
        assert eventually(lambda: all(replica.answers() for replica in replicas), 600)
        # Unpacking an image takes longer than any sandbox lives in the storm, so it would never finish.
        sandgym.run([Task(steps=(make_step(on_the_host),), sandbox=PLACES[1])], agent="nop")
        before, start = held(), time.monotonic()
        with ThreadPoolExecutor() as threads:
            jobs = [threads.submit(job) for job in (storm.kill_sandboxes, storm.break_services, storm.break_judge)]
            try:
                while True:
                    try:
                        run = sandgym.train(config, out=out, resume=True)
                        break
                    except RunError as error:
                        assert "No space left" in str(error) and shutil.disk_usage(small_disk).free < 2**21, error
                        (small_disk / "ballast").unlink()
                        stops += 1
            finally:
                storm.over.set()
        for job in jobs:
            job.result()
        assert eventually(lambda: not judge.connections)
        after, minutes = held(), (time.monotonic() - start) / 60
    finally:
        judge.close()
        for replica in replicas:
            replica.kill()

    episodes = list(run.episodes())
    trained, graded = [e for e in episodes if e.split == "train"], [e for e in episodes if e.outcome != "aborted"]
    wrong = [e for e in graded if (e.outcome, e.task_reward) != ("ok", earned(e.trajectory.segments[-1].text))]
    wrong += [e for e in graded if e.reward != e.task_reward + JUDGE_SCORE]
    slowest = max(episode.timings["total"] for episode in episodes)
    print(f"{len(trained)} training episodes in {minutes:.1f} minutes, under {dict(storm.counts)}")
    print(f"{sum(e.retries for e in trained)} retries, {dict(Counter(e.outcome for e in trained))}, {len(wrong)} wrong")
    print(f"{stops} stops, the slowest episode {slowest:.0f} s, at most {storm.most_descriptors} descriptors; {after}")
    print(
        f"the judge's faults: {dict(judge.faults_served)}; {caplog.text.count('the reward judge failed')} tries aborted"
    )
    assert judge.faults_served.keys() == set(FAULTS) and "the reward judge failed" in caplog.text
    assert not [(e.id, e.outcome, e.reward, e.reason, e.turns, e.grader_output) for e in wrong]
    assert len(graded) > 0.95 * len(episodes) and all(e.reward is None for e in episodes if e.outcome == "aborted")
    assert Counter(episode.draw for episode in trained) == dict.fromkeys(range(STEPS * GROUPS), SIZE)
    assert len({episode.id for episode in episodes}) == len(episodes)
    assert [line["step"] for line in run.metrics()] == list(range(STEPS + 1))
    assert max(line["rho_gap"] for line in run.metrics() if "rho_gap" in line) < 0.01 and slowest < 180
    assert after == before and storm.most_descriptors < before["descriptors"] + 16 * CONCURRENCY + 100
    assert eventually(lambda: not any(faults.descendants().values())), faults.descendants()
    # Nothing reaps here. Killing a launcher orphans its inits, and each vLLM has a few.
    assert len(faults.descendants()) <= 2 * CONCURRENCY * storm.counts["launcher killed"] + 30
    assert min(storm.counts.values()) > 0 and len(storm.counts) == 7 and stops == storm.counts["disk filled"] == 2
    assert f"{replicas[0].url} is back" in caplog.text
