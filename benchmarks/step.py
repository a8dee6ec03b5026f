"""A whole GRPO step beside TRL's. Ours also runs each episode in a sandbox, and verifies its weight sync."""

from collections.abc import Iterator
from functools import partial

from measure import MODEL, Figure, Numbers, apart, fast_dtype, medians
from prompts import REQUESTS, prompt

import sandgym
from sandgym import Chat, Draw, Env, Message, Shell, Step, Task

SAMPLES, TOKENS, PROMPT_TOKENS = 8, 32, 204
STEPS = 3  # only the last is timed: the first two also allocate


class Writer:
    async def run(self, env: Env, chat: Chat) -> None:
        reply = await chat.complete([Message("user", env.instruction)])
        await env.step(f"echo {len(reply.text)} >length")


async def length(shell: Shell) -> float:
    return int(await shell.download("length") or 0) / 1000


def ours(model: str, dtype: str, text: str, samples: int, tokens: int, count: int) -> Numbers:
    @sandgym.family
    def stories(draw: Draw) -> Task:
        return Task(steps=(Step(instruction=text, grader=length),), files={"salt": str(draw.rng.random())})

    config = {"model": model, "dtype": dtype, "device": "cpu", "agent": "step:Writer", "eval": {"count": 1}}
    config |= {"groups_per_step": 1, "group_size": samples, "limits": {"tokens_per_turn": tokens}}
    lines = sandgym.train(config, tasks=stories, steps=count).metrics()[1:]
    assert all(line["grad_norm"] > 0 and line["groups_dropped"] == 0 for line in lines)
    names = "seconds", "rollout_seconds", "update_seconds", "sync_seconds", "trained_tokens"
    return {name: lines[-1][name] for name in names}


def figures() -> Iterator[Figure]:
    work = MODEL, fast_dtype(), prompt(REQUESTS[0], PROMPT_TOKENS), SAMPLES, TOKENS, STEPS
    trl, own = medians(partial(apart, "peers.trl_step:steps", *work, peer="trl"), partial(apart, "step:ours", *work))
    assert own["trained_tokens"] == SAMPLES * TOKENS >= trl["tokens"], (own, trl)
    parts = ", ".join(f"{part} {own[f'{part}_seconds']:.2f}" for part in ("rollout", "update", "sync"))
    detail = f"TRL {trl['seconds']:.1f} s, ours {own['seconds']:.2f} s ({parts}), in {fast_dtype()}"
    yield Figure("step_vs_trl", trl["seconds"] / own["seconds"], detail)
    yield Figure("memory_vs_trl", trl["mb"] / own["mb"], f"TRL {trl['mb']:.0f} MB, ours {own['mb']:.0f} MB")
