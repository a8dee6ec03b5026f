"""Weight sync of the real 135M model into real vLLM."""

import asyncio
import json
import random
import statistics
from contextlib import asynccontextmanager
from unittest.mock import AsyncMock

import pytest
import torch
import wire
from batches import TEMPERATURE, make_episode, make_learner, update
from helpers import SMOL
from servers import get, server
from tiny import plain_logprobs

import sandgym
from sandgym import ConfigError, RunError
from sandgym.errors import EngineError
from sandgym.loops.config import load_config
from sandgym.loops.serving.inference import serve
from sandgym.policy.engine import Request
from sandgym.policy.engines.http import ServerError
from sandgym.policy.engines.vllm import nccl
from sandgym.policy.models import load_model
from sandgym.records import Group

pytestmark = pytest.mark.vllm
PROMPT = tuple(random.Random(0).choices(range(100, 9000), k=200))  # longer than a block of the prefix cache


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    args = [
        "--weight-transfer-config",
        json.dumps({"backend": "nccl"}),
        "--worker-extension-cls",
        "wire_worker.Extension",
    ]
    with server(SMOL, tmp_path_factory.mktemp("log") / "log", args=[*args, "--enable-prompt-tokens-details"]) as url:
        yield url


@pytest.fixture(scope="module")
def stock():
    return make_learner(load_model(SMOL, torch.float32, torch.device("cpu"))).weights


@pytest.fixture(scope="module")
def trained():
    return after_a_step(lr=1e-4)


def after_a_step(lr, **settings):
    learner = make_learner(load_model(SMOL, torch.float32, torch.device("cpu")), learner=settings)
    replies = (1.0, PROMPT[20:28]), (0.0, PROMPT[30:38])
    update(
        learner, [Group(tuple(make_episode(learner.weights.module, r, [PROMPT[:12], ids]) for r, ids in replies))], lr
    )
    return learner.weights


@asynccontextmanager
async def serving(url, sync=None, **settings):
    engine = {"name": "vllm", "urls": url, "sync": sync}
    settings = {"engine": engine, "dtype": "float32", "limits.context": 1024, **settings}
    async with serve(load_config("demo", settings), SMOL, training=True) as served:
        served.sampler.replicas[0]._sends_seeds = True  # so that these tests repeat; the server has the flag for it
        yield served


async def sample(served, seed=0):
    request = Request(prompt=PROMPT, max_tokens=8, stop=frozenset(), temperature=TEMPERATURE, seed=seed)
    return await served.sampler.generate(request)


@torch.no_grad()
def gap(weights, reply):
    expected = plain_logprobs(weights.module, PROMPT + reply.ids, TEMPERATURE)[len(PROMPT) - 1 :].tolist()
    return statistics.fmean(abs(ours - theirs) for ours, theirs in zip(expected, reply.logprobs, strict=True))


@pytest.fixture
def socket_for_nccl(monkeypatch):
    monkeypatch.setattr(nccl, "check_host", lambda _: None)
    monkeypatch.setattr(nccl, "NcclGroup", lambda rendezvous, _: wire.accept(rendezvous))


@pytest.mark.parametrize("transport", ["folder", "nccl"])
async def test_a_cached_prompt_follows_the_new_weights_and_not_without_a_sync(
    url, stock, trained, transport, socket_for_nccl
):
    async with serving(url, transport) as served:
        await served.sync(stock, 0)
        await sample(served)
        before = await sample(served)
        await served.sync(trained, 1)
        after = await sample(served)
    print(f"{transport}: {gap(trained, after):.1e} after the sync, {gap(trained, before):.2f} without it")
    assert gap(stock, before) < 1e-4 and gap(trained, before) > 0.05 and gap(trained, after) < 1e-4
    assert (set(before.versions), set(after.versions), get(url, "/weight_info")["weight_version"]) == ({0}, {1}, "1")


async def test_the_prompt_is_cached_so_that_a_sync_which_keeps_the_cache_is_wrong(url, stock, trained, tmp_path):
    async with serving(url) as served:
        await served.sync(stock, 0)
        await sample(served)
        trained.save(tmp_path)
        await served.sampler.replicas[0].reload(str(tmp_path))
        assert gap(trained, await sample(served)) > 0.01


class PartialLoad:
    """Makes the server load the incomplete weights in `folder`, the first `times` that it is sent new ones."""

    def __init__(self, served, folder, times):
        self.replica = served.sampler.replicas[0]
        self.folder = folder
        self.times = times
        self.real_reload = self.replica.reload
        self.replica.reload = self.reload

    async def reload(self, path):
        if path != self.replica.original_model_path and self.times:
            path = str(self.folder)
            self.times -= 1
        await self.real_reload(path)


@pytest.fixture(params=["some tensors, which answers 200", "no tensors, which answers 500"])
def half_written(request, trained, tmp_path):
    from safetensors.torch import save_file

    trained.module.config.save_pretrained(tmp_path)
    if request.param.startswith("some"):
        save_file(dict(list(trained.tensors())[:60]), tmp_path / "model.safetensors")
    return tmp_path


async def test_after_a_load_that_fails_half_way_nothing_samples_until_it_is_fixed(url, stock, trained, half_written):
    async with serving(url) as served:
        await served.sync(stock, 0)
        fault = PartialLoad(served, half_written, times=1)
        syncing, replies = asyncio.create_task(served.sync(trained, 1)), []
        while not syncing.done():
            replies.append(await sample(served, len(replies)))
        assert (await syncing).probe_gap < 1e-4 and not fault.times
    assert [reply.versions[0] for reply in (replies[0], replies[-1])] == [0, 1]
    assert all(gap([stock, trained][reply.versions[0]], reply) < 1e-4 for reply in replies)


async def test_a_server_that_never_takes_the_weights_is_restored_and_retired(url, stock, trained, half_written):
    async with serving(url) as served:
        await served.sync(stock, 0)
        PartialLoad(served, half_written, times=2)
        with pytest.raises(RunError, match=r"no vLLM server is left.*did not take version 1"):
            await served.sync(trained, 1)
        with pytest.raises(RunError):
            await sample(served)
    assert (get(url, "/is_paused")["is_paused"], get(url, "/weight_info")["weight_version"]) == (False, "default")
    async with serving(url) as served:
        assert gap(stock, await sample(served)) < 1e-4


async def test_an_nccl_send_that_breaks_off_is_aborted_and_tried_again(url, trained, socket_for_nccl, monkeypatch):
    def breaking(rendezvous, _):
        monkeypatch.setattr(nccl, "NcclGroup", lambda rendezvous, _: wire.accept(rendezvous))
        link = wire.accept(rendezvous)
        links.append(link)  # so that only `destroy` can close it, and free the server that waits on it

        def send(tensors):
            wire.Wire.send(link, [next(iter(tensors))])
            raise OSError("the link went down")

        link.send = send
        return link

    links = []
    monkeypatch.setattr(nccl, "NcclGroup", breaking)
    async with serving(url, "nccl") as served, asyncio.timeout(60):
        await served.sync(trained, 1)
        assert gap(trained, await sample(served)) < 1e-4


async def test_a_server_that_loses_its_weights_gets_the_current_ones_and_rejoins(url, trained):
    async with serving(url) as served:
        await served.sync(trained, 3)
        [replica] = served.sampler.replicas
        await replica.reload(SMOL)
        await replica.set_version_label("default")
        reply = await sample(served)
    assert set(reply.versions) == {3} and gap(trained, reply) < 1e-4


async def test_a_request_that_times_out_costs_only_its_episode(url):
    async with serving(url) as served:
        [replica] = served.sampler.replicas
        replica.generate = AsyncMock(side_effect=ServerError("ReadTimeout", None, retryable=False))
        with pytest.raises(EngineError, match="ReadTimeout"):
            await sample(served)
        assert replica.state == "live" and await replica.count_computed_tokens() > 0


async def test_a_server_that_a_killed_run_left_paused_is_resumed(url, stock):
    async with serving(url) as served:
        await served.sampler.replicas[0].call_once("/pause", {})
    async with serving(url) as served:
        assert gap(stock, await sample(served)) < 1e-4


async def test_what_a_server_lacks_is_named(url, wide_tiny):
    for settings, message in (
        ({"limits.context": 2048}, "--max-model-len 2048"),
        ({"learner.lora.rank": 8}, "--enable-lora"),
    ):
        with pytest.raises(ConfigError, match=message):
            async with serving(url, **settings):
                pass
    for address, message in ((url, "tokenizer"), (f"{url}/v1", "no /v1")):
        with pytest.raises(ConfigError, match=message):
            await sandgym.run_async(
                "hello", model=str(wide_tiny), engine={"name": "vllm", "urls": address}, limits={"context": 512}
            )


@pytest.mark.parametrize("engine", ["vllm", "openai"])
def test_run_evaluates_on_it(url, engine):
    where = {"urls": url} if engine == "vllm" else {"url": f"{url}/v1"}
    context = {"limits.context": 1024} if engine == "vllm" else {}
    episodes = sandgym.run(
        config="demo", engine={"name": engine, **where}, count=5, sampling={"temperature": 0}, **context
    )
    assert {episode.reward for episode in episodes} == {0, 1}


async def test_a_lora_step_reaches_the_sampler(stock, tmp_path):
    adapted = after_a_step(lr=1e-2, lora={"rank": 8})
    with server(SMOL, tmp_path / "log", sync="lora", lora_rank=8, args=["--block-size", "32"]) as url:
        async with serving(url, **{"learner.lora.rank": 8}) as served:
            await sample(served)
            before = await sample(served)
            await served.sync(adapted, 1)
            await served.sync(adapted, 2)
            after = await sample(served)
            assert len(get(url, "/v1/models")["data"]) == 2
        assert len(get(url, "/v1/models")["data"]) == 1
    print(f"lora: {gap(adapted, after):.3f} synced, {gap(adapted, before):.2f} not, floor {gap(stock, before):.3f}")
    assert gap(adapted, after) < 0.15 and gap(adapted, before) > 0.25
