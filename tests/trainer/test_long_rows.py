"""Packing, attention and memory for long episodes."""

import copy
import gc
import random
import weakref

import pytest
import torch
from batches import gradients_of_update, make_episode, make_learner, update
from hypothesis import given
from hypothesis import strategies as st
from tiny import tiny_model
from torch.utils._python_dispatch import TorchDispatchMode

from sandgym import ConfigError
from sandgym.policy.attention.kernels import AttentionOptions, additive_mask, attend
from sandgym.records import Group, Row
from sandgym.trainer.attention import flex
from sandgym.trainer.attention.tree_mask import TreeMask
from sandgym.trainer.forward import logprobs, packing
from sandgym.trainer.forward.packing import Sample, pack

CPU = torch.device("cpu")


@st.composite
def rows(draw):
    ids = draw(st.lists(st.integers(0, 1), min_size=2, max_size=12))
    positions = tuple(sorted(draw(st.sets(st.integers(1, len(ids) - 1), min_size=1))))
    return Row(tuple(ids), positions, positions, positions)


def sample(ids, trained, offset=0):
    return Sample(Row(tuple(ids), tuple(range(len(ids) - trained, len(ids))), (), ()), offset)


@pytest.mark.parametrize("min_prefix", [1, 3])
@given(batch=st.lists(rows(), max_size=8), budget=st.integers(1, 20), tree=st.booleans())
def test_packing_keeps_every_term_in_its_own_context_and_adds_no_work(min_prefix, batch, budget, tree):
    samples = [Sample(row, 20 * number) for number, row in enumerate(batch)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "MIN_PREFIX_TOKENS", min_prefix)
        packs = list(pack(samples, budget, tree=tree))
    found = []
    prefix = []
    for packed in packs:
        assert len(prefix) >= packed.start
        del prefix[packed.start :]
        is_chain = set(packed.ends) == {len(packed.ids)}
        assert is_chain or (tree and len(packed.ids) <= budget)
        for term in packed.loss_tokens:
            seen = [index for index in range(term.pack_index + 1) if term.pack_index < packed.ends[index]]
            assert [packed.positions[index] - packed.start for index in seen] == list(range(len(seen)))
            found.append((term.batch_index, (*prefix, *(packed.ids[index] for index in seen), term.token_id)))
        if packed.is_prefix:
            prefix += packed.ids
    wanted = [(n, s.row.ids[: position + 1]) for s in samples for n, position in enumerate(s.row.positions, s.offset)]
    assert sorted(found) == wanted

    computed = sum(len(packed.ids) for packed in packs)
    assert computed <= sum(len(s.inputs) for s in samples)
    if tree and min_prefix == 1:
        assert computed == len({s.inputs[:length] for s in samples for length in range(1, len(s.inputs) + 1)})


def test_a_row_of_15000_tokens_is_computed_once_and_long_rows_share_their_prefix():
    def count_computed(samples):
        return sum(len(packed.ids) for packed in pack(samples, 1024, tree=True))

    assert count_computed([sample(range(15_000), trained=12_000)]) == 14_999
    group = [sample([*range(9000), *[number] * 6000], trained=5000) for number in range(8)]
    assert count_computed(group) == 9000 + 8 * 5999


def long_group(model, shared=150, own=200):
    rng = random.Random(0)
    prompt = rng.choices(range(50), k=shared)
    return Group(tuple(make_episode(model, float(n), [prompt, rng.choices(range(50), k=own)]) for n in range(3)))


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_prefix_pack_gives_the_gradient_of_plain_rows(kind, lora):
    model = tiny_model(kind, tie_word_embeddings=True)
    group = long_group(model)
    shared = make_learner(copy.deepcopy(model), learner={"micro_batch_tokens": 120, "lora": lora})
    plain = make_learner(model, learner={"lora": lora})
    plain.forward.shares_prefixes = False
    (metrics, [found]), (_, [expected]) = (gradients_of_update(learner, [group]) for learner in (shared, plain))
    assert (found - expected).norm() < 1e-4 * expected.norm()
    assert metrics["packed_tokens"] == 150 + 3 * 199


class LargestTensor(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_sparse:
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize("kind", ["llama", "granite"])
def test_no_tensor_grows_with_the_vocabulary_times_the_tokens(kind, monkeypatch):
    monkeypatch.setitem(logprobs.LOGITS_PER_CHUNK, "cpu", 40 * 4000)
    model = tiny_model(kind, vocab_size=4000)
    group = long_group(model)
    learner = make_learner(model)
    with LargestTensor() as largest:
        assert update(learner, [group])["trained_tokens"] == 600
    assert largest.size == 40 * 4000


@pytest.mark.parametrize("kind", ["gpt_oss", "mistral"])
def test_scoring_the_end_of_a_long_row_makes_no_dense_mask(kind):
    ids = random.Random(0).choices(range(50), k=1500)
    expected = tiny_model(kind)(torch.tensor([ids])).logits[:, -3:]
    weights = make_learner(tiny_model(kind)).weights
    with LargestTensor() as largest:
        found = weights.logits([ids], count=3)
    assert largest.size < 1500**2 / 2 and (found - expected).abs().max() < 1e-3


def test_a_prefixs_keys_are_freed_without_the_garbage_collector(monkeypatch):
    alive = weakref.WeakSet()

    class Tracked(logprobs.PackAttention):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            alive.add(self)

    monkeypatch.setattr(logprobs, "PackAttention", Tracked)
    model = tiny_model()
    learner = make_learner(model, learner={"micro_batch_tokens": 120})
    update(learner, [long_group(model)])  # torch's first checkpoint imports modules, whose frames it keeps
    gc.collect()
    gc.disable()
    try:
        update(learner, [long_group(model)])
        assert not alive
    finally:
        gc.enable()


def test_the_worst_case_is_tried_without_changing_anything():
    model = tiny_model()
    before = copy.deepcopy(model.state_dict())
    learner = make_learner(model, learner={"micro_batch_tokens": 64})
    lengths = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    learner.check_memory(context=300)
    assert max(lengths) == 299
    assert not learner.optimizer.state and all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    def run_out(_, inputs):
        if inputs[0].shape[1] > 200:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(run_out)
    with pytest.raises(ConfigError, match=r"300 tokens would not fit.*limits\.context"):
        learner.check_memory(context=300)


def branching_mask(window, scale=1):
    """The mask of a pack with several branches, after a prefix pack, and the same as a matrix."""
    samples = [sample([*range(300 * scale), *[n] * (170 * scale + 60 * n)], trained=9) for n in range(4)]
    prefix, packed, *_ = pack(samples, 700 * scale, tree=True)
    assert prefix.is_prefix and len(set(packed.ends)) > 1
    mask = TreeMask.from_pack(packed, window, CPU)
    return mask, mask.is_visible(torch.arange(len(packed.ids))[:, None], torch.arange(mask.key_count))


@pytest.mark.parametrize("window", [None, 4, 500])
def test_flex_attention_lists_every_visible_block_and_skips_others(window):
    mask, visible = branching_mask(window, scale=2)
    blocks = flex.FlexMask(mask).block_mask
    padded = torch.nn.functional.pad(visible, (0, -visible.shape[1] % 128, 0, -visible.shape[0] % 128))
    tiles = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    listed = blocks.to_dense()[0, 0].bool()
    assert (listed >= tiles.any(3).any(1)).all() and listed.float().mean() < 0.7
    for row, (count, indices) in enumerate(
        zip(blocks.full_kv_num_blocks[0, 0], blocks.full_kv_indices[0, 0], strict=True)
    ):
        assert tiles[row, :, indices[:count].long()].all()
    assert window == 4 or blocks.full_kv_num_blocks.any()


def flex_error(window, options, scale=1):
    mask, visible = branching_mask(window, scale)
    query = torch.randn(1, 4, len(visible), 16)
    key, value = torch.randn(2, 1, 2, mask.key_count, 16)
    expected = attend(query, key, value, additive_mask(visible, torch.float32), options)
    return (flex.FlexMask(mask).attend(query, key, value, options) - expected).abs().max()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_with_sinks_and_a_soft_cap(monkeypatch):
    """Uncompiled, as the CPU's kernel gives no log-sum-exp."""
    monkeypatch.setattr(flex, "_compile_kernel", lambda: flex._run_kernel)
    assert flex_error(50, AttentionOptions(scale=0.3, softcap=1.0, sinks=torch.randn(4))) < 1e-5


@pytest.mark.slow
def test_the_compiled_flex_kernel_matches_a_dense_mask():
    assert flex_error(None, AttentionOptions()) < 1e-5
    assert flex_error(300, AttentionOptions()) < 1e-5
