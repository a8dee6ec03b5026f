"""Servers that sandgym starts, and ones that were started wrongly."""

import asyncio
import os
import shutil
import signal
import subprocess
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import AsyncMock

import httpx
import pytest
import torch
import yaml
from batches import make_learner, update
from helpers import SANDGYM, eventually, json_lines
from letters import tiny_config
from servers import server
from shared_prefixes import branching_group
from transformers import AutoModelForCausalLM, GenerationConfig

import sandgym
from sandgym import ConfigError, RunError
from sandgym.loops.config import load_config
from sandgym.loops.serving.inference import serve
from sandgym.policy.engine import Request
from sandgym.policy.engines.vllm.replica import Replica
from sandgym.policy.models import load_model

pytestmark = pytest.mark.vllm


def find_server_groups(model):
    """The process groups of our vLLM servers, which are recognised by their model's folder."""
    pids = subprocess.run(["pgrep", "-f", f"^sh -c .* serve {model} "], capture_output=True, text=True).stdout
    return sorted({os.getpgid(int(pid)) for pid in pids.split()})


def is_gone(group):
    states = subprocess.run(["ps", "-o", "stat=", "-g", str(group)], capture_output=True, text=True).stdout.split()
    return all(state.startswith("Z") for state in states)


@contextmanager
def training(config, tmp_path):
    """Run `sandgym train`, and yield its process and a function that waits for a step."""
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    metrics, env = tmp_path / "o/metrics.jsonl", os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}

    def reaches(step):
        return eventually(lambda: metrics.exists() and len(metrics.read_text().splitlines()) > step, 200)

    command = [*SANDGYM, "train", "c.yaml", "--out", "o"]
    with open(tmp_path / "stderr", "w") as stderr, subprocess.Popen(command, env=env, stderr=stderr) as run:
        try:
            yield run, reaches
        finally:
            run.kill()


def test_training_continues_when_a_replica_dies_and_the_other_dies_with_the_run(wide_tiny, tmp_path):
    engine = {"name": "vllm", "replicas": 2, "retries": 1, "max_restarts": 0, "weights_dir": str(tmp_path / "weights")}
    config = tiny_config(wide_tiny, engine=engine, steps=999, max_staleness=1, learner={"lr": 0.003}, eval_every=0)
    with training(config, tmp_path) as (_, reaches):
        assert reaches(3)
        doomed, survivor = find_server_groups(wide_tiny)
        os.killpg(doomed, signal.SIGKILL)
        assert reaches(20)
    assert "continuing without a replica" in (tmp_path / "stderr").read_text()
    assert eventually(lambda: is_gone(survivor), 10)
    lines = json_lines((tmp_path / "o/metrics.jsonl").read_text())[1:]
    assert all(line["logprob_gap"] < 1e-4 and line["staleness_max"] <= 1 and not line["aborted"] for line in lines)
    assert sum(line["reward_mean"] for line in lines[-3:]) / 3 > 0.8


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("fault", "staleness"), [(signal.SIGKILL, 1), (signal.SIGSTOP, 0)], ids=["dies", "hangs"])
def test_a_run_whose_only_server_fails_finishes_with_each_draw_once(wide_tiny, tmp_path, fault, staleness):
    engine = {"name": "vllm", "stall_seconds": 10, "sleep": not staleness}
    config = tiny_config(wide_tiny, engine=engine, steps=15, max_staleness=staleness, learner={"lr": 0.003})
    with training(config, tmp_path) as (run, reaches):
        assert reaches(3)
        [doomed] = find_server_groups(wide_tiny)
        os.killpg(doomed, fault)
        assert run.wait(400) == 0, (tmp_path / "stderr").read_text()
    assert (tmp_path / "stderr").read_text().count("restarting a vLLM server") == 1
    assert is_gone(doomed) and not find_server_groups(wide_tiny)

    folder = sandgym.RunFolder.open(tmp_path / "o")
    draws = Counter(episode.draw for episode in folder.episodes() if episode.split == "train")
    assert draws == dict.fromkeys(range(15), 12)
    lines = folder.metrics()[1:]
    assert sum(line["episodes"] for line in lines) == 15 * 12
    assert all(line["logprob_gap"] < 1e-4 and not line["aborted"] for line in lines)


async def test_in_bfloat16_small_lora_steps_arrive_and_a_skipped_sync_is_noticed(wide_tiny):
    engine = {"name": "vllm", "max_restarts": 0}
    config = tiny_config(wide_tiny, engine=engine, dtype="bfloat16", float32_head=True, learner={"lora": {}})
    model = load_model(str(wide_tiny), torch.bfloat16, torch.device("cpu"), float32_head=True)
    learner = make_learner(model, torch.bfloat16, learner={"lora": {}})
    group = branching_group(model, drift=0)
    async with serve(load_config(config, {}), str(wide_tiny), training=True) as served:
        for version, lr in enumerate([0, 0, 1e-6, 2e-5]):
            update(learner, [group], lr)
            assert (await served.sync(learner.weights, version)).probe_gap < 0.05
        served.sampler.replicas[0].reload = AsyncMock()
        update(learner, [group], lr=2e-5)
        await served.sync(learner.weights, 9)  # which loses the server, so that nothing samples from it
        with pytest.raises(RunError, match="it kept its weights"):
            await served.sampler.generate(Request(prompt=(5,), max_tokens=1, stop=frozenset(), temperature=1, seed=0))


def test_stock_vllm_prompts_and_samples_a_checkpoint_as_training_did(wide_tiny, tmp_path):
    base = shutil.copytree(wide_tiny, tmp_path / "base")
    template = base / "chat_template.jinja"
    template.write_text("{{ mood | default('calm') }}" + template.read_text())
    GenerationConfig(do_sample=True, top_k=2, repetition_penalty=1.5).save_pretrained(base)
    settings = {"dtype": "bfloat16", "template_options": {"mood": "eager"}, "sampling": {"temperature": 0.5}}
    run = sandgym.train(tiny_config(base, learner={"lr": 0.003, "lora": {}}, **settings), steps=3)
    [row] = list(run.episodes())[-1].trajectory.rows()

    with server(
        run.checkpoint(), tmp_path / "log", without=["--dtype", "float32", "--generation-config", "vllm"]
    ) as url:
        body = {"messages": [{"role": "user", "content": "Speak."}], "max_tokens": 1, "return_token_ids": True}
        body |= {"logprobs": True, "top_logprobs": 10, "return_tokens_as_token_ids": True}
        response = httpx.post(f"{url}/v1/chat/completions", json=body, trust_env=False, timeout=60).json()
    assert tuple(response["prompt_token_ids"]) == row.ids[:-1]
    logits = AutoModelForCausalLM.from_pretrained(run.checkpoint())(torch.tensor([row.ids[:-1]])).logits[0, -1]
    expected = torch.log_softmax(logits.float() / 0.5, -1)
    top = response["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    assert len(top) == 10
    assert all(abs(entry["logprob"] - expected[int(entry["token"].removeprefix("token_id:"))]) < 0.15 for entry in top)


async def test_an_episode_sticks_to_a_replica_and_moves_when_that_dies(wide_tiny, monkeypatch):
    urls_by_episode = defaultdict(set)
    real_generate = Replica.generate

    async def recording_generate(replica, request, **overrides):
        urls_by_episode[request.episode].add(replica.url)
        return await real_generate(replica, request, **overrides)

    monkeypatch.setattr(Replica, "generate", recording_generate)
    config = load_config(
        tiny_config(wide_tiny, engine={"name": "vllm", "replicas": 2, "retries": 0, "max_restarts": 0}), {}
    )

    async def ask(episode, turn=0):
        request = Request(prompt=(5, 6), max_tokens=2, stop=frozenset(), temperature=1, seed=turn, episode=episode)
        return bool(await served.sampler.generate(request))

    async with serve(config, str(wide_tiny)) as served:
        long = [Request(prompt=(n,) * 900, max_tokens=1, stop=frozenset(), temperature=1, seed=n) for n in range(20)]
        await asyncio.gather(*map(served.sampler.generate, long))  # more than one pass holds
        urls_by_episode.clear()
        assert all([await ask(episode, turn) for episode in range(24) for turn in range(2)])
        assert {len(urls) for urls in urls_by_episode.values()} == {1}
        assert len(set.union(*urls_by_episode.values())) == 2
        groups = find_server_groups(wide_tiny)
        os.killpg(groups[0], signal.SIGKILL)
        assert all([await ask(episode) for episode in range(24)])
    assert eventually(lambda: is_gone(groups[1]), 10)


def test_missing_flags_are_named(wide_tiny, tmp_path):
    def config(url):
        return tiny_config(wide_tiny, engine={"name": "vllm", "urls": url}, limits={"context": 512})

    with server(wide_tiny, tmp_path / "log", without=["VLLM_SERVER_DEV_MODE", "--enable-scale-out"]) as url:
        with pytest.raises(ConfigError, match="VLLM_SERVER_DEV_MODE=1"):
            sandgym.train(config(url))
        with pytest.raises(ConfigError, match="--enable-scale-out"):
            sandgym.run(config=config(url))
    with pytest.raises(ConfigError, match=url):
        sandgym.train(config(url))
    with server(wide_tiny, tmp_path / "log", without=["--logprobs-mode", "processed_logprobs"]) as url:  # noqa: SIM117
        with pytest.raises(ConfigError, match="--logprobs-mode processed_logprobs"):
            sandgym.train(config(url))
    assert not (tmp_path / "runs").exists()


def test_a_server_that_does_not_start_says_why(wide_tiny):
    with pytest.raises(RunError, match=r"did not start[\s\S]*--no-such-flag"):
        sandgym.train(tiny_config(wide_tiny, engine={"name": "vllm", "args": ["--no-such-flag"]}))
