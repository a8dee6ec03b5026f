"""The embedded engine, against ordinary forward passes."""

import asyncio
import itertools
import threading
from collections import Counter
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from engine_requests import gap, random_ids, request
from tiny import ROWS, TREES, tiny_model

from sandgym.errors import ConfigError, EngineError
from sandgym.policy.attention.interface import install_tree_attention, supports_tree_attention
from sandgym.policy.attention.kernels import AttentionOptions, BlockedMask
from sandgym.policy.engines.embedded import engine as embedded
from sandgym.policy.engines.embedded import padded
from sandgym.policy.engines.embedded.engine import EmbeddedEngine
from sandgym.policy.engines.embedded.onednn import PackedLinear, pack_linear_layers
from sandgym.policy.engines.embedded.query_blocks import split_into_blocks
from sandgym.policy.engines.embedded.sequence import Distribution


@torch.no_grad()
async def episode(engine, reference, prompt, seed, turns=3, temperature=1.0):
    """Sample several turns, checking their log-probs against the `reference` model. Returns all the tokens."""
    for turn in range(turns):
        req = request(prompt, 3 + seed % 4, seed * 10 + turn, temperature)
        completion = await engine.generate(req)
        assert gap(reference, req, completion) < 1e-4
        prompt = [*prompt, *completion.ids, *random_ids(4, seed)]
    return prompt


class ComputedTokens:
    """Counts the tokens that go through a model from now on. Create it after the engine, which probes the model."""

    def __init__(self, model):
        self.count = 0
        model.get_input_embeddings().register_forward_hook(self._add)

    def _add(self, module, inputs, output):
        self.count += inputs[0].numel()


@pytest.fixture
def model():
    return tiny_model()


@pytest.fixture
def engine(model):
    with closing(EmbeddedEngine(model, 2048)) as engine:
        yield engine


@pytest.fixture
def computed(model, engine):
    return ComputedTokens(model)


@pytest.mark.parametrize("kind", [*TREES, *ROWS])
async def test_logprobs_match_a_plain_forward_pass(kind):
    reference = tiny_model(kind)
    model = tiny_model(kind)
    with closing(EmbeddedEngine(model, 256)) as engine:
        assert supports_tree_attention(model) == (kind in TREES)
        await asyncio.gather(
            *(episode(engine, reference, random_ids(9 + s % 2), s, temperature=(1, 0.6, 0)[s % 3]) for s in range(6))
        )


@pytest.mark.parametrize("kind", ["mistral", "gpt_oss", "qwen3_5_text", "lfm2"])
async def test_sliding_window_and_hybrid_models_decode_in_batches(kind, caplog):
    model = tiny_model(kind)
    requests = [request(random_ids(5 + seed, seed), 20 + seed, seed) for seed in range(6)]
    with closing(EmbeddedEngine(model, 64)) as engine:
        passes = []
        model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
        completions = await asyncio.gather(*map(engine.generate, requests))
    assert len(passes) < 40 and "one sequence at a time" not in caplog.text  # alone, they would take 135
    assert max(gap(tiny_model(kind), *pair) for pair in zip(requests, completions, strict=True)) < 1e-4


async def test_caches_that_cannot_be_stacked_decode_alone_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(padded, "stack_caches", Mock(side_effect=RuntimeError("sizes differ")))
    with closing(EmbeddedEngine(tiny_model("lfm2"), 64)) as engine:
        await asyncio.gather(*(episode(engine, tiny_model("lfm2"), [3, 4], seed) for seed in range(2)))
    assert caplog.text.count("one sequence at a time") == 1


OUT_OF_MEMORY_ERRORS = torch.OutOfMemoryError("no memory"), RuntimeError("CUDA error: out of memory")


@pytest.mark.parametrize("error", OUT_OF_MEMORY_ERRORS)
def test_running_out_of_memory_is_not_taken_for_caches_that_cannot_be_stacked(monkeypatch, error):
    monkeypatch.setattr(padded, "stack_caches", Mock(side_effect=error))
    with pytest.raises(type(error)):
        padded.PaddedDecoder(tiny_model("lfm2"), 64)


@pytest.mark.parametrize("error", OUT_OF_MEMORY_ERRORS)
def test_running_out_of_memory_is_not_taken_for_a_lack_of_tree_masks(model, error):
    model.forward = Mock(side_effect=error)
    with pytest.raises(type(error)):
        install_tree_attention(model)
    model.forward = Mock(side_effect=RuntimeError("the mask has the wrong shape"))
    install_tree_attention(model)
    assert not supports_tree_attention(model)


@pytest.mark.parametrize("missing", ["_reorder_linear_weight", "_linear_pointwise"])
async def test_the_engine_works_on_a_torch_without_the_private_onednn_operators(model, missing, monkeypatch):
    names = {"_reorder_linear_weight", "_linear_pointwise"} - {missing}
    operators = SimpleNamespace(**{name: getattr(torch.ops.mkldnn, name, None) for name in names})
    monkeypatch.setattr(torch.ops, "mkldnn", operators)
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported", raising=False)
    assert pack_linear_layers(tiny_model().to(torch.bfloat16)) == {}
    with closing(EmbeddedEngine(model, 64)) as engine:
        await engine.load_weights(tiny_model(seed=1).named_parameters(), 1)
        await episode(engine, tiny_model(seed=1), [3, 4], 0)
    assert not any(isinstance(layer, PackedLinear) for layer in model.modules())


def test_the_onednn_operators_are_not_called_for_a_model_on_another_device(model, monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", Mock())
    assert pack_linear_layers(model.to("meta")) == {}
    assert not torch.ops.mkldnn.mock_calls


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}}),
        ("qwen3", {"head_dim": 16}),
    ],
)
async def test_the_llama_decode_step_uses_every_weight_that_is_loaded(kind, changes):
    trained = tiny_model(kind, **changes).requires_grad_(False)
    for parameter in trained.parameters():  # biases start at 0 and norms at 1, where leaving one out would not show
        parameter += 0.2 * torch.randn_like(parameter)
    with closing(EmbeddedEngine(tiny_model(kind, **changes), 1024)) as engine:
        await engine.load_weights(trained.named_parameters(), 1)
        await asyncio.gather(*(episode(engine, trained, random_ids(200, s % 2), s, turns=2) for s in range(4)))


def test_attention_in_blocks_gives_the_whole_masks_values_and_gradients():
    torch.manual_seed(0)
    index = torch.arange(300)
    visible = (index[:, None] >= index) & ((index < 40) | (index[:, None] // 50 == index // 50))
    qkv = [torch.randn(1, heads, 300, 8, requires_grad=True) for heads in (4, 2, 2)]
    actual = BlockedMask(visible.split(128), torch.float32).attend(*qkv, AttentionOptions())
    expected = torch.nn.functional.scaled_dot_product_attention(*qkv, visible, enable_gqa=True)
    gradients = (torch.autograd.grad(output.sin().sum(), qkv) for output in (actual, expected))
    torch.testing.assert_close((actual, next(gradients)), (expected, next(gradients)))


def test_a_group_shares_a_block_and_no_block_grows_with_the_batch():
    def make_paths(groups, size):
        slots = itertools.count()
        prompts = [list(itertools.islice(slots, 1000)) for _ in range(groups)]
        return [np.array([*prompt, *itertools.islice(slots, 20)]) for prompt in prompts for _ in range(size)]

    assert list(split_into_blocks(make_paths(3, 8), 2**16, "cpu")) == [slice(0, 8), slice(8, 16), slice(16, 24)]
    assert max(block.stop - block.start for block in split_into_blocks(make_paths(60, 1), 2**16, "cpu")) <= 2
    assert list(split_into_blocks(make_paths(60, 1), 2**16, "cuda")) == [slice(0, 60)]


async def test_a_prompt_longer_than_one_step_is_prefilled_in_pieces(engine):
    await asyncio.gather(
        *(episode(engine, tiny_model(), random_ids(700 + 500 * (s % 2)), s, turns=2) for s in range(4))
    )


async def test_a_shared_prompt_is_computed_once(engine, computed):
    await asyncio.gather(*(engine.generate(request(random_ids(200), 5, seed)) for seed in range(8)))
    assert computed.count <= 200 + 8 * 4


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3_5_text"])
async def test_an_episodes_cache_is_kept_between_turns(kind):
    model = tiny_model(kind)
    with closing(EmbeddedEngine(model, 256)) as engine:
        computed = ComputedTokens(model)
        ids = await episode(engine, tiny_model(kind), random_ids(50), seed=1, turns=10)
        assert computed.count == len(ids) - 5


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3_5_text"])
async def test_a_small_cache_evicts_and_stays_right(kind, monkeypatch):
    monkeypatch.setattr(embedded, "MAX_CACHE_TOKENS", 120)
    reference = tiny_model(kind)
    model = tiny_model(kind)
    with closing(EmbeddedEngine(model, 120)) as engine:
        computed = ComputedTokens(model)
        episodes = await asyncio.gather(
            *(episode(engine, reference, random_ids(12, s % 3), s, turns=4) for s in range(24))
        )
        assert computed.count > sum(map(len, episodes))


def test_a_cache_too_small_for_one_context_is_refused():
    with pytest.raises(ConfigError, match=r"engine\.cache_mb"):
        EmbeddedEngine(tiny_model(), 100_000, cache_mb=1)


async def test_a_late_short_request_overtakes_a_long_one_which_can_be_cancelled(engine, computed):
    long = asyncio.create_task(engine.generate(request([3, 4], 2000)))
    while not computed.count:
        await asyncio.sleep(0.001)
    await engine.generate(request([5, 6], 2))
    assert not long.done()
    long.cancel()
    await engine.load_weights(tiny_model().named_parameters(), 1)  # waits for whatever still runs
    assert computed.count < 2000


async def test_the_event_loop_runs_while_the_model_does():
    model, entered, proceed = tiny_model(), threading.Event(), threading.Event()
    with closing(EmbeddedEngine(model, 64)) as engine:
        model.get_input_embeddings().register_forward_pre_hook(lambda *_: (entered.set(), proceed.wait(20), None)[-1])
        task = asyncio.create_task(engine.generate(request([3], 1)))
        while not entered.is_set():
            await asyncio.sleep(0.001)
        assert not task.done()
        proceed.set()
        assert len((await task).ids) == 1


async def test_a_seed_gives_the_same_tokens_in_any_batch(engine):
    requests = [request(random_ids(10), 12, seed) for seed in range(6)]
    together = [completion.ids for completion in await asyncio.gather(*map(engine.generate, requests))]
    await engine.load_weights(tiny_model().named_parameters(), 1)
    assert [(await engine.generate(req)).ids for req in requests] == together
    assert len(set(together)) == 6


async def test_tokens_are_drawn_by_their_probabilities(engine):
    completions = await asyncio.gather(*(engine.generate(request([3, 4], 1, seed, 0.6)) for seed in range(3000)))
    counts = Counter(completion.ids[0] for completion in completions)
    expected = torch.softmax(tiny_model()(torch.tensor([[3, 4]])).logits[0, -1] / 0.6, -1)
    assert max(abs(counts[token] / 3000 - share) for token, share in enumerate(expected.tolist())) < 0.03


def test_a_large_vocabulary_is_drawn_by_its_probabilities_and_rounding_changes_no_draw():
    logits = torch.randn(5000, generator=torch.Generator().manual_seed(0))
    logits[[3, 700, 4999]] = torch.tensor([7.0, 8.0, 7.5])
    exact, rounded = (Distribution.from_logits(values, 1.0) for values in (logits, logits + 1e-5 * logits.sin()))
    first, second = ([each.sample(np.random.default_rng(seed))[0] for seed in range(4000)] for each in (exact, rounded))
    assert first == second
    assert all(abs(first.count(token) / 4000 - logits.softmax(0)[token]) < 0.02 for token in (3, 700, 4999))


async def test_the_stop_token_ends_a_reply_and_is_kept(engine):
    whole = await engine.generate(request([3, 4], 8))
    stopped = await engine.generate(request([3, 4], 8, stop=[whole.ids[3]]))
    assert (whole.finish, len(whole.ids)) == ("length", 8)
    assert (stopped.finish, stopped.ids) == ("stop", whole.ids[: whole.ids.index(whole.ids[3]) + 1])


async def test_new_weights_leave_nothing_stale(engine):
    req, new = request(random_ids(200)), tiny_model(seed=1)
    before = await engine.generate(req)
    await engine.load_weights(new.named_parameters(), 1)
    after = await engine.generate(req)
    assert gap(new, req, after) < 1e-4 < gap(new, req, before)
    assert (set(before.versions), set(after.versions)) == ({0}, {1})


async def test_nothing_samples_from_half_loaded_weights(engine):
    state = tiny_model(seed=1).state_dict()
    with pytest.raises(EngineError):
        await engine.load_weights(list(state.items())[:3], 1)
    with pytest.raises(EngineError, match="did not load"):
        await engine.generate(request([3]))
    await engine.load_weights(state.items(), 1)
    await episode(engine, tiny_model(seed=1), [3], 0)


async def test_the_engine_outlives_a_failed_step(engine):
    with pytest.raises(EngineError):
        await engine.generate(request([3, 4, 999]))
    await episode(engine, tiny_model(), [3, 4], 0)
