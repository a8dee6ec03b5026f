"""`make test-gpu`: check the CUDA code against plain float32, learn a small task, and time long updates.

It needs only torch and transformers, and downloads nothing. `--rehearse` runs all of it on the CPU, at a toy size.
"""

import argparse
import asyncio
import copy
import gc
import random
import statistics
import sys
import time
from contextlib import closing
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM

# The package's own __init__ needs one more library, for Gymnasium's sake.
sys.modules["sandgym"] = ModuleType("sandgym")
sys.modules["sandgym"].__path__ = [str(Path(__file__).parents[2] / "sandgym")]

from sandgym.policy.attention.interface import install_tree_attention
from sandgym.policy.engine import Request
from sandgym.policy.engines.embedded.engine import EmbeddedEngine
from sandgym.policy.precision import set_linear_precision
from sandgym.records import Row
from sandgym.trainer.forward import logprobs
from sandgym.trainer.forward.activation_checkpointing import wrap_layers
from sandgym.trainer.forward.logprobs import LogprobForward
from sandgym.trainer.forward.packing import Sample
from sandgym.trainer.weights.model import PolicyModel

SMALL = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 512,
    "initializer_range": 0.05,
    "tie_word_embeddings": True,
    "max_position_embeddings": 16384,
}
QWEN3_4B = SMALL | {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "initializer_range": 0.02,
}
SLIDING = {"sliding_window": 200, "layer_types": ["sliding_attention", "full_attention"]}
# Every token goes to both experts, so that rounding cannot change the routing.
CASES = [
    ("qwen3", {}, torch.float32, 2e-3),
    ("qwen3", {}, torch.bfloat16, 0.06),
    ("qwen3", {"head_dim": 512}, torch.bfloat16, 0.06),  # as in Gemma 4
    ("gemma2", SLIDING | {"attn_logit_softcapping": 1.0}, torch.bfloat16, 0.06),
    (
        "gpt_oss",
        SLIDING | {"max_position_embeddings": 131072, "num_local_experts": 2, "num_experts_per_tok": 2},
        torch.bfloat16,
        0.06,
    ),
]
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}  # dense bfloat16


def make_model(kind, shape, device, dtype, **options):
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape), dtype=dtype, **options).eval()


def make_samples(count, shared, own, vocab_size):
    """Rows with a prefix in common, in which three of each four of their own tokens are trained."""
    rng = random.Random(0)
    prefix = rng.choices(range(3, vocab_size), k=shared)
    positions = tuple(position for position in range(shared, shared + own) if position % 400 >= 100)
    rows = [Row((*prefix, *rng.choices(range(3, vocab_size), k=own)), positions, (), ()) for _ in range(count)]
    return [Sample(row, number * len(positions)) for number, row in enumerate(rows)]


def compute_plain_logprobs(model, row):
    ids = torch.tensor([row.ids], device=model.device)
    positions = torch.tensor(row.positions, device=model.device)
    logits = model(input_ids=ids, logits_to_keep=positions - 1, use_cache=False).logits[0].float()
    return logits.log_softmax(-1).gather(1, ids[0, positions, None])[:, 0]


def check_against_float32(kind, changes, dtype, tolerance, device):
    """Compare log-probs and gradients, through prefix packs, branches and a chunked float32 output layer."""
    model = make_model(kind, SMALL | changes, device, dtype)
    reference = make_model(kind, SMALL | changes, device, torch.float32, attn_implementation="eager")
    reference.load_state_dict(model.state_dict())
    set_linear_precision(model, float32_head=True)
    weights = PolicyModel(model)
    forward = LogprobForward(model, budget=700)
    assert forward.shares_prefixes, f"{kind} did not take tree attention"

    samples = make_samples(3, shared=600, own=300, vocab_size=512)
    expected = torch.cat([compute_plain_logprobs(reference, sample.row) for sample in samples])
    token_weights = torch.randn_like(expected)
    (expected * token_weights).sum().backward()
    found = torch.zeros_like(expected)
    for micro_batch in forward.micro_batches(samples, temperature=1):
        (micro_batch.logprobs * token_weights[micro_batch.index]).sum().backward()
        found[micro_batch.index] = micro_batch.logprobs.detach()

    masters = weights.masters.parameters
    gradient = torch.cat([master.grad.flatten() for master in masters.values()])
    expected_gradient = torch.cat([reference.get_parameter(name).grad.flatten() for name in masters])
    gap = (found - expected).abs().mean().item()
    error = ((gradient - expected_gradient).norm() / expected_gradient.norm()).item()
    print(f"{kind} in {dtype}: log-prob gap {gap:.1e}, gradient error {error:.1e}", flush=True)
    assert gap < tolerance and error < tolerance


async def learn_in_bfloat16(device):
    """Teach a model by policy gradient to answer each of two prompts from its own half of a small vocabulary."""
    model = make_model("qwen3", SMALL | {"vocab_size": 16}, device, torch.bfloat16)
    set_linear_precision(model, float32_head=True)
    with closing(EmbeddedEngine(copy.deepcopy(model), context=64, cache_mb=16)) as engine:
        weights = PolicyModel(model)
        forward = LogprobForward(model, budget=1024)
        optimizer = torch.optim.AdamW(weights.masters.parameters.values(), lr=1e-3, weight_decay=0)
        successes = []
        for step in range(40):
            await engine.load_weights(weights.tensors(), step)
            prompts = [(7, 8, 10 + number % 2) for number in range(64)]
            requests = [
                Request(prompt=prompt, max_tokens=1, stop=frozenset(), temperature=1, seed=64 * step + number)
                for number, prompt in enumerate(prompts)
            ]
            replies = await asyncio.gather(*map(engine.generate, requests))
            rows = [
                Row(prompt + reply.ids, (3,), reply.logprobs, ())
                for prompt, reply in zip(prompts, replies, strict=True)
            ]
            rewards = torch.tensor([float(row.ids[2] % 2 == row.ids[3] % 2) for row in rows], device=device)
            advantages = (rewards.view(-1, 2) - rewards.view(-1, 2).mean(0)).flatten()  # within each prompt
            sampler_logprobs = torch.tensor([row.logprobs[0] for row in rows], device=device)
            for micro_batch in forward.micro_batches([Sample(row, n) for n, row in enumerate(rows)], temperature=1):
                assert (micro_batch.logprobs - sampler_logprobs[micro_batch.index]).abs().mean() < 0.1
                (-advantages[micro_batch.index] * micro_batch.logprobs).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            weights.masters.copy_to_model()
            successes.append(rewards.mean().item())
    print(f"bfloat16 learning: success from {successes[0]:.0%} to {successes[-1]:.0%}", flush=True)
    assert statistics.fmean(successes[-3:]) > 0.85


def time_updates(shape, tokens, device):
    """Print the time and memory of an update on four episodes. Both sides checkpoint, and keep AdamW in bfloat16."""
    samples = make_samples(4, shared=tokens // 4, own=tokens - tokens // 4, vocab_size=shape["vocab_size"])
    model = make_model("qwen3", shape, device, torch.bfloat16)
    set_linear_precision(model, float32_head=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    flops = len(samples) * count_flops(model, tokens, len(samples[0].row.positions))

    def run_plainly():
        for sample in samples:
            compute_plain_logprobs(model, sample.row).mean().backward()

    def run_packed():
        for micro_batch in forward.micro_batches(samples, temperature=1):
            micro_batch.logprobs.mean().backward()

    model.gradient_checkpointing_enable()
    model.train()
    plain_seconds = report_update("transformers", run_plainly, optimizer, flops, device)
    model.gradient_checkpointing_disable()
    model.eval()
    install_tree_attention(model)
    wrap_layers(model)
    forward = LogprobForward(model, budget=8192, always_checkpoint=True)
    seconds = report_update("sandgym", run_packed, optimizer, flops, device)
    if plain_seconds and seconds:
        print(f"sandgym is {plain_seconds / seconds:.2f} times as fast, on rows of {tokens} tokens, a quarter shared")
    assert seconds, "sandgym's update did not fit this GPU"


def count_flops(model, tokens, trained):
    """Count the arithmetic of one plain row's forward and backward pass, with nothing computed twice."""
    config = model.config
    head = model.get_output_embeddings().weight.numel()
    attention = 2 * config.num_hidden_layers * config.num_attention_heads * config.head_dim * tokens**2
    return 3 * (2 * (model.num_parameters() - head) * tokens + 2 * head * trained + attention)


def report_update(label, compute_gradient, optimizer, flops, device):
    """Run two updates, and print the cost of the second. Returns its seconds, or None if it does not fit."""
    on_gpu = device == "cuda"
    try:
        for _ in range(2):
            optimizer.zero_grad()
            gc.collect()
            if on_gpu:
                torch.cuda.synchronize()
                torch.cuda.reset_peak_memory_stats()
            start = time.monotonic()
            compute_gradient()
            optimizer.step()
            if on_gpu:
                torch.cuda.synchronize()
            seconds = time.monotonic() - start
    except torch.OutOfMemoryError:
        print(f"{label}: out of memory", flush=True)
        return None
    tflops = flops / seconds / 1e12
    line = f"{label}: {seconds:.2f} s an update, worth {tflops:.3g} TFLOPS on plain rows"
    if on_gpu:
        peak = next((peak for name, peak in PEAK_TFLOPS.items() if name in torch.cuda.get_device_name()), None)
        line += f" ({tflops / peak:.0%} of the GPU's peak)" if peak else " (this GPU's peak is not listed)"
        line += f", {torch.cuda.max_memory_allocated() / 2**30:.1f} GB at most"
    print(line, flush=True)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    device = "cpu" if parser.parse_args().rehearse else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("THE GPU SUITE CANNOT RUN: torch sees no GPU.")
    with patch.dict(logprobs.LOGITS_PER_CHUNK, {device: 100 * 512}):
        for case in CASES:
            check_against_float32(*case, device)
    asyncio.run(learn_in_bfloat16(device))
    if device == "cuda":
        time_updates(QWEN3_4B, 16_000, device)
    else:
        time_updates(SMALL, 800, device)
    print("passed" if device == "cuda" else "rehearsed on the CPU, which ran no CUDA code")


if __name__ == "__main__":
    main()
