"""Compares step credit with the summed reward, on tasks whose first step is a demo chore and whose second is noise.

It prints the training episodes that each run took until 80% of those of its last two steps passed the first step.
"""

import random
import statistics
import tempfile
from dataclasses import replace
from typing import Any

import sandgym

SEEDS = 1, 2, 3
TARGET = 0.8
MAX_STEPS = 30


def make_tasks(seed: int) -> list[sandgym.Task]:
    rng = random.Random(seed)

    async def toss_coin(shell: sandgym.Shell) -> float:
        return rng.random() < 0.5

    noise = sandgym.Step(instruction="List the files.", grader=toss_coin)
    chores = [task for task in sandgym.load_tasks("starter", count=250) if task.kind in ("delete", "python")]
    return [replace(task, steps=(*task.steps, noise)) for task in chores]


def stop_when_learned(metrics: dict[str, Any], run: sandgym.TrainingRun) -> None:
    recent = [episode for episode in run.folder.episodes() if episode.step >= metrics["step"] - 2]
    if metrics["step"] >= 2 and statistics.fmean(episode.step_rewards[0] >= 1 for episode in recent) >= TARGET:
        raise sandgym.StopTraining


def count_episodes(credit: str, seed: int) -> int:
    settings = {"steps": MAX_STEPS, "groups_per_step": 4, "group_size": 4, "checkpoint_every": 0, "seed": seed}
    with tempfile.TemporaryDirectory() as out:
        run = sandgym.train(
            "demo",
            tasks=make_tasks(seed),
            loss={"credit": credit},
            eval={"enabled": False},
            callbacks=stop_when_learned,
            out=out,
            **settings,
        )
        return sum(line.get("episodes", 0) for line in run.metrics())


def main() -> None:
    print(f"| `loss.credit` | {' | '.join(f'Seed {seed}' for seed in SEEDS)} |")
    for credit in ("step", "episode"):
        print(f"| `{credit}` | {' | '.join(str(count_episodes(credit, seed)) for seed in SEEDS)} |", flush=True)


if __name__ == "__main__":
    main()
