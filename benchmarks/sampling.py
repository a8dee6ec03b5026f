"""Times two groups of three-turn episodes against `generate` and vLLM. No sandbox runs: the outputs are fixed."""

import asyncio
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from measure import MODEL, Comparison, Metrics, measure_medians, pick_cpu_dtype, run_in_subprocess
from prompts import REQUESTS, make_prompt

from sandgym.envs.clock import Clock
from sandgym.envs.limits import Limits
from sandgym.loops.config import load_config
from sandgym.policy.chat import Policy
from sandgym.policy.engine import Completion, Engine, Request
from sandgym.policy.engines.vllm.engine import VllmEngine
from sandgym.records import Message

GROUP_SIZE = 8
REPLY_TOKENS = 32
PROMPT_TOKENS = 204
OUTPUTS = ["Go on, and tell what he found in the cellar.", "Now tell how the night ended for the fishing boat."]


class FullLengthEngine:
    """An engine wrapper that ignores stop tokens, so that both sides sample the same number of tokens."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def generate(self, request: Request) -> Completion:
        request = replace(request, stop=frozenset())
        if isinstance(self._engine, VllmEngine):  # the server adds a stop token of its own
            return await self._engine.replicas[0].generate(request, ignore_eos=True)
        return await self._engine.generate(request)


def time_sandgym(
    name: str, dtype: str, prompts: list[str], outputs: list[str], size: int, tokens: int, engine: str
) -> Metrics:
    """Time `size` episodes of each prompt on `engine`, and report the longest one's length."""
    from sandgym.loops.serving.inference import serve

    async def run_episode(policy: Policy, text: str, seed: int) -> int:
        chat = policy.chat(Limits(tokens_per_turn=tokens), Clock(), seed)
        messages = []
        for user_text in (text, *outputs):
            messages.append(Message("user", user_text))
            reply = await chat.complete(messages)
            messages.append(reply.message)
        return reply.prompt_tokens + reply.tokens

    async def run() -> Metrics:
        settings = {"dtype": dtype, "device": "cpu", "engine": engine, "limits.context": 1024}
        if engine == "vllm":
            settings["engine.command"] = f"{os.environ['SANDGYM_PEERS']}/vllm/bin/vllm"
        async with serve(load_config({"tasks": "hello"}, settings), name) as inference:
            policy = replace(inference.policy, engine=FullLengthEngine(inference.sampler))
            await run_episode(policy, "Warm up.", seed=0)
            start = time.monotonic()
            lengths = await asyncio.gather(*(run_episode(policy, text, n) for n, text in enumerate(prompts * size)))
            return {"seconds": time.monotonic() - start, "length": max(lengths)}

    return asyncio.run(run())


def run_benchmark() -> Iterator[Comparison]:
    """Yield the peers' times over the embedded engine's: `generate`, without and with its cache kept, and vLLM."""
    # The request comes first, so that the groups share no more than two tasks would.
    prompts = [" ".join(make_prompt(request, PROMPT_TOKENS).split("\n\n")[::-1]) for request in REQUESTS]
    workload = MODEL, pick_cpu_dtype(), prompts, OUTPUTS, GROUP_SIZE, REPLY_TOKENS
    plain, cached, vllm, ours = measure_medians(
        partial(run_in_subprocess, "peers.generate_turns:time_episodes", *workload, False, peer="trl"),
        partial(run_in_subprocess, "peers.generate_turns:time_episodes", *workload, True, peer="trl"),
        partial(run_in_subprocess, "sampling:time_sandgym", *workload, "vllm"),
        partial(run_in_subprocess, "sampling:time_sandgym", *workload, "embedded"),
    )
    assert ours["length"] == plain["length"] == cached["length"] == vllm["length"], (ours, plain, cached, vllm)
    for key, peer in (
        ("sampling_vs_generate", plain),
        ("sampling_vs_cached_generate", cached),
        ("sampling_vs_vllm", vllm),
    ):
        detail = f"theirs {peer['seconds']:.1f} s, ours {ours['seconds']:.2f} s, in {pick_cpu_dtype()}"
        yield Comparison(key, peer["seconds"] / ours["seconds"], detail)
