"""No update is lost to rounding, at the learning rates that people use."""

import copy
import json
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from batches import gradients_of_update, make_episode, make_learner, update
from helpers import SMOL
from letters import tiny_config
from safetensors.torch import load_file
from shared_prefixes import UNCLIPPED, branching_group
from tiny import plain_logprobs, tiny_model
from transformers import AutoModelForCausalLM

import sandgym
from sandgym.loops.serving.inference import Inference
from sandgym.policy.attention.interface import install_tree_attention, supports_tree_attention
from sandgym.policy.engines.embedded.engine import EmbeddedEngine
from sandgym.policy.models import load_model
from sandgym.policy.precision import dither, pick_dtype, round_stochastically
from sandgym.policy.weight_sync import Probe
from sandgym.records import Group
from sandgym.trainer import loss_scaling

CPU = torch.device("cpu")
HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", HALVES)
def test_dithering_keeps_the_model_and_then_keeps_small_changes_on_average(dtype):
    weights = (torch.randn(2_000_000, generator=torch.Generator().manual_seed(0)) / 10).to(dtype)
    weights[:4] = torch.tensor([0, 1, -0.5, 2**-14])
    assert torch.equal(dither(weights, dtype, "w").to(dtype), weights)
    moved = weights.float() + 2e-6
    kept = (round_stochastically(moved, dtype, "w").double() - weights.double()).mean() / 2e-6
    kept_plainly = (moved.to(dtype).double() - weights.double()).mean() / 2e-6
    assert kept == pytest.approx(1, abs=0.04) and kept_plainly < 0.2


def test_auto_is_float32_on_a_cpu_and_the_stored_precision_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    stored = [torch.float32, *HALVES]
    assert [pick_dtype("auto", CPU, dtype) for dtype in stored] == [torch.float32] * 3
    assert [pick_dtype("auto", torch.device("cuda"), dtype) for dtype in stored] == stored


def test_a_float32_checkpoint_keeps_its_gain_when_it_is_loaded_in_bfloat16(tmp_path):
    model = tiny_model(vocab_size=20_000).bfloat16().float().requires_grad_(False)
    before = model.lm_head.weight.clone()
    model.lm_head.weight += 2e-5
    model.save_pretrained(tmp_path)
    loaded = load_model(str(tmp_path), torch.bfloat16, CPU).lm_head.weight
    assert (loaded.double() - before).mean().item() == pytest.approx(2e-5, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"rank": 32}], ids=["full", "lora"])
def test_sampler_and_checkpoint_keep_the_gain_of_real_steps_in_bfloat16(lora, tokenizer, tmp_path):
    prompt = tokenizer.encode("<|im_start|>user\nMake a file that holds a word.<|im_end|>\n<|im_start|>assistant\n")
    reply = tokenizer.encode("```bash\necho walrus > notes/tide.txt && wc -c notes/tide.txt\n```<|im_end|>")

    @torch.no_grad()
    def score(model):
        return plain_logprobs(model, prompt + reply)[-len(reply) :].sum().item()

    def train(dtype):
        model = load_model(SMOL, dtype, CPU)
        learner = make_learner(model, dtype, algorithm="sft", learner={"lora": lora})
        group = Group((make_episode(model, 1.0, [prompt, reply]),))
        start = score(model)
        for _ in range(20 if lora else 3):
            update(learner, [group], lr=2e-5 if lora else 2e-6)
        return learner.weights, start, score(model) - start

    weights, start, trainer_gain = train(torch.bfloat16)
    float32_gain = train(torch.float32)[2]
    sampler = load_model(SMOL, torch.bfloat16, CPU)
    sampler.load_state_dict(dict(weights.tensors()), strict=False)
    weights.save(tmp_path)
    reloaded = load_model(str(tmp_path), torch.bfloat16, CPU)
    gains = [score(model) - start for model in (sampler, reloaded)]
    print(f"float32 {float32_gain:.2f}, trainer {trainer_gain:.2f}, sampler and checkpoint {gains}")
    assert trainer_gain > 0.9 * float32_gain
    assert gains[0] == gains[1] > 0.95 * trainer_gain


@pytest.mark.slow
@torch.no_grad()
def test_rounding_in_bfloat16_does_not_cost_a_trained_model_its_tree_attention():
    torch.manual_seed(0)
    model = load_model(SMOL, torch.bfloat16, CPU)
    for _ in range(8):
        for parameter in model.model.layers[0].parameters():
            parameter *= 1 + 0.01 * torch.randn(parameter.shape)
        model.config._attn_implementation = "sdpa"
        install_tree_attention(model)
        assert supports_tree_attention(model)


def test_float16_scales_a_small_gradient_and_computes_an_overflow_again(monkeypatch):
    model = tiny_model().half().float()
    group = branching_group(model, drift=0)
    settings = {"learner": UNCLIPPED, "loss": {"aggregation": "seq-mean-token-sum-norm", "norm_tokens": 10**8}}

    def run(dtype):
        metrics, [gradient] = gradients_of_update(make_learner(copy.deepcopy(model), dtype, **settings), [group])
        return metrics, gradient

    expected = run(torch.float32)[1]
    assert (run(torch.float16)[1] - expected).norm() < 0.02 * expected.norm()
    monkeypatch.setattr(loss_scaling, "MAX_SCALE", 2.0**20)
    metrics, gradient = run(torch.float16)
    assert metrics["loss_scale"] < 2**16 and not metrics["skipped_updates"]
    assert (gradient - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("float32_head", [False, True])
async def test_a_float32_head_gives_unrounded_logits_in_the_sampler_too(tiny_folder, float32_head):
    model = load_model(str(tiny_folder), torch.bfloat16, CPU, float32_head=float32_head)
    with closing(EmbeddedEngine(model, 64)), torch.no_grad():
        logits = model(torch.tensor([[3, 4]])).logits.float()
    assert torch.equal(logits, logits.bfloat16().float()) != float32_head


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
async def test_a_skipped_sync_is_told_from_rounding(dtype, lora, tmp_path):
    tiny_model().to(dtype).save_pretrained(tmp_path)
    model = load_model(str(tmp_path), dtype, CPU)
    learner = make_learner(model, dtype, learner={"lora": lora})
    group = branching_group(model, drift=0)

    async def sync(version):
        return await engine.sync(learner.weights, version, Probe.from_weights(learner.weights, range(3, 50), limit=0.2))

    with closing(EmbeddedEngine(load_model(str(tmp_path), dtype, CPU), 64)) as engine:
        for version, lr in enumerate([0, 0, 1e-12, 1e-9, 1e-7, 1e-6, 2e-5]):  # no true sync is refused
            update(learner, [group], lr)
            await sync(version)
        engine._copy_weights = lambda tensors: None
        update(learner, [group], lr=1e-4 if lora else 2e-5)
        with pytest.raises(sandgym.RunError, match="kept its weights"):
            await sync(9)


def test_a_fault_of_long_contexts_stops_a_run_whose_batches_are_all_stale(tiny_folder, monkeypatch):
    real_generate = EmbeddedEngine.generate
    real_measure = Inference.measure_gaps
    lengths = []

    async def generate(engine, request):
        """Label every reply stale, and get those of version 1 on wrong, except after the sync's short prompts."""
        reply = await real_generate(engine, request)
        shift = 0.5 if reply.versions[0] else 0
        stale = tuple(version - 1 for version in reply.versions)
        return replace(reply, logprobs=tuple(value - shift for value in reply.logprobs), versions=stale)

    async def measure(inference, weights, ids):
        lengths.append(len(ids))
        return await real_measure(inference, weights, ids)

    monkeypatch.setattr(EmbeddedEngine, "generate", generate)
    monkeypatch.setattr(Inference, "measure_gaps", measure)
    with pytest.raises(sandgym.RunError, match="have diverged"):
        sandgym.train(tiny_config(tiny_folder, steps=6, max_staleness=1, eval_every=0, max_refills=8))
    assert len(lengths) == 2 and min(lengths) > 100


def test_a_resume_in_bfloat16_keeps_the_master_weights_and_logs_what_each_sync_changed(tiny_folder):
    config = tiny_config(tiny_folder, dtype="bfloat16", learner={"lr": 2e-5}, max_refills=8, eval_every=0)
    lines = sandgym.train(config, steps=1, out="o").metrics()
    first = load_file("o/checkpoints/final/state/optimizer.safetensors")["lm_head.weight/master"].clone()
    checkpoint = sandgym.train(config, steps=2, out="o", resume=True).checkpoint()
    second = load_file(checkpoint / "state/optimizer.safetensors")["lm_head.weight/master"]
    assert 0 < (second - first).abs().max() < 3e-5
    assert 0.01 < lines[1]["sync_changed_fraction"] < 0.2
    assert json.loads((checkpoint / "config.json").read_text())["dtype"] == "bfloat16"
    assert torch.equal(AutoModelForCausalLM.from_pretrained(checkpoint).lm_head.weight, second.bfloat16())


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"dtype": "bfloat16"}, {"algorithm": "ppo"}, {"loss": {"policy": "gspo"}}])
def test_a_run_ignores_the_default_dtype_that_another_sets_while_it_loads(tiny_folder, changes):
    config = tiny_config(tiny_folder, steps=2, max_refills=8, eval={"enabled": False}, **changes)
    expected = load_file(sandgym.train(config, out="plain").checkpoint() / "model.safetensors")
    torch.set_default_dtype(torch.bfloat16)
    try:
        run = sandgym.train(config, out="disturbed")
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(load_file(run.checkpoint() / "model.safetensors"), expected, rtol=0, atol=1e-6)
