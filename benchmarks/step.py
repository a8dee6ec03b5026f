"""Times a whole GRPO step against TRL's. Ours also runs each episode in a sandbox, and verifies its weight sync."""

from collections.abc import Iterator
from functools import partial

from measure import MODEL, TRAINING_ALLOCATOR, Comparison, Metrics, measure_medians, pick_cpu_dtype, run_in_subprocess
from prompts import REQUESTS, make_prompt

import sandgym
from sandgym import Chat, Draw, Env, Message, Shell, Step, Task

GROUP_SIZE = 8
REPLY_TOKENS = 32
PROMPT_TOKENS = 204
STEPS = 3  # only the last is timed: the first two also allocate


class Writer:
    """An agent that samples one reply, and writes its length to a file."""

    async def run(self, env: Env, chat: Chat) -> None:
        reply = await chat.complete([Message("user", env.instruction)])
        await env.step(f"echo {len(reply.text)} >length")


async def grade_length(shell: Shell) -> float:
    """Reward the reply's length, so that a group's rewards differ."""
    return int(await shell.download("length") or 0) / 1000


def time_sandgym(model: str, dtype: str, text: str, samples: int, tokens: int, count: int) -> Metrics:
    """Train for `count` steps, and return the last one's timings."""

    @sandgym.family
    def stories(draw: Draw) -> Task:
        return Task(steps=(Step(instruction=text, grader=grade_length),), files={"salt": str(draw.rng.random())})

    config = {"model": model, "dtype": dtype, "device": "cpu", "agent": "step:Writer", "eval": {"count": 1}}
    config |= {"groups_per_step": 1, "group_size": samples, "limits": {"tokens_per_turn": tokens}}
    lines = sandgym.train(config, tasks=stories, steps=count).metrics()[1:]
    assert all(line["grad_norm"] > 0 and line["groups_dropped"] == 0 for line in lines)
    names = "seconds", "rollout_seconds", "update_seconds", "sync_seconds", "trained_tokens"
    return {name: lines[-1][name] for name in names}


def run_benchmark() -> Iterator[Comparison]:
    """Yield TRL's time and peak memory over sandgym's."""
    workload = MODEL, pick_cpu_dtype(), make_prompt(REQUESTS[0], PROMPT_TOKENS), GROUP_SIZE, REPLY_TOKENS, STEPS
    trl, ours = measure_medians(
        partial(run_in_subprocess, "peers.trl_step:time_steps", *workload, peer="trl", env=TRAINING_ALLOCATOR),
        partial(run_in_subprocess, "step:time_sandgym", *workload, env=TRAINING_ALLOCATOR),
    )
    assert ours["trained_tokens"] == GROUP_SIZE * REPLY_TOKENS >= trl["tokens"], (ours, trl)
    parts = ", ".join(f"{part} {ours[f'{part}_seconds']:.2f}" for part in ("rollout", "update", "sync"))
    detail = f"TRL {trl['seconds']:.1f} s, ours {ours['seconds']:.2f} s ({parts}), in {pick_cpu_dtype()}"
    yield Comparison("step_vs_trl", trl["seconds"] / ours["seconds"], detail)
    yield Comparison("memory_vs_trl", trl["mb"] / ours["mb"], f"TRL {trl['mb']:.0f} MB, ours {ours['mb']:.0f} MB")
