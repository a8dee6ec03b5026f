"""Checks that the demo's model learns by DPO, from a teacher's log-probs, and from an endpoint's tool calls.

Name some of dpo, distill and tools to run only those. Scores are on 200 held-out tasks.
"""

import asyncio
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from scripted_teacher import serve_teacher

import sandgym
from sandgym.runs.summary import wilson_interval

TASKS = 200
TARGET = 0.8
COMMON: dict[str, Any] = {"eval": {"count": TASKS}, "eval_every": 0, "checkpoint_every": 0}


def print_row(label: str, run: sandgym.RunFolder) -> None:
    """Print each evaluation's success with its 95% interval, by the training episodes that came before it."""
    cells = []
    episodes = 0
    for line in run.metrics():
        episodes += line.get("episodes", 0)
        if "eval_success" in line:
            low, high = wilson_interval(line["eval_success"] * TASKS, TASKS)
            cells.append(f"{episodes}: {line['eval_success']:.0%} ({low * 100:.0f}-{high * 100:.0f})")
    print(f"| {label} | {', '.join(cells)} |", flush=True)


def stop_at_target(metrics: dict[str, Any]) -> None:
    if metrics.get("eval_success", 0) > TARGET:
        raise sandgym.StopTraining


def measure_dpo(scratch: Path) -> None:
    sandgym.run(config="demo", split="train", count=100, per_task=8, out=scratch / "stock")
    for label, dpo in {"DPO": {}, "DPO, length-normalised": {"length_normalize": True}}.items():
        settings = {"algorithm": "dpo", "dpo": dpo, "demonstrations": scratch / "stock", "steps": 10}
        print_row(label, sandgym.train("demo", **COMMON | settings, out=scratch / label))


def measure_distillation(scratch: Path) -> None:
    teacher = sandgym.train("demo", eval={"enabled": False}, checkpoint_every=0, out=scratch / "teacher").checkpoint()
    until_target = COMMON | {"eval_every": 2, "callbacks": stop_at_target, "seed": 1}
    distill = {"algorithm": "distill", "teacher": teacher, "group_size": 1, "groups_per_step": 20}
    print_row("Distillation", sandgym.train("demo", **until_target | distill, out=scratch / "student"))
    print_row("GRPO", sandgym.train("demo", **until_target, out=scratch / "grpo"))


def measure_tools(scratch: Path) -> None:
    tools: dict[str, Any] = {"agent": "tools", "limits": {"tokens_per_turn": 64}}

    async def run_teacher() -> None:
        async with serve_teacher() as url:
            engine = {"name": "openai", "url": url, "api_key_env": "NO_KEY"}
            await sandgym.run_async(
                config="demo", **tools, engine=engine, split="train", count=100, out=scratch / "api"
            )

    os.environ["NO_PROXY"] = "127.0.0.1"
    asyncio.run(run_teacher())
    sft = {"algorithm": "sft", "demonstrations": scratch / "api", "steps": 12, "sft_batch": 10, "learner": {"lr": 1e-4}}
    print_row("SFT on tool calls", sandgym.train("demo", **COMMON | tools | sft, out=scratch / "tools"))


def main() -> None:
    measurements = {"dpo": measure_dpo, "distill": measure_distillation, "tools": measure_tools}
    for name in sys.argv[1:] or measurements:
        with tempfile.TemporaryDirectory() as scratch:
            measurements[name](Path(scratch))


if __name__ == "__main__":
    main()
