"""Trains the `repair` preset with two seeds and two controls, and scores each model on the held-out tasks.

`python benchmarks/repair.py FOLDER [KEY=VALUE ...]` keeps its runs there, and gives each of them those settings.
Two go at a time, on one thread each. After an interruption, the same command resumes them.
"""

import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sandgym.loops.config import load_config
from sandgym.utils.settings import parse_overrides

SANDGYM = sys.executable, "-m", "sandgym"
SETTINGS = sys.argv[2:]
WARM_STEPS = load_config("repair", parse_overrides(SETTINGS)).sft_steps
WARM = f"checkpoints/step-{WARM_STEPS:06}"
FINAL = "checkpoints/final"
GREEDY = "sampling.temperature=0"
TRAIN = "train", "repair", "eval.enabled=false", f"checkpoint_every={WARM_STEPS}", *SETTINGS
EVALUATE = "run", "--config", "repair", "tasks=sandgym.repair:HELD_OUT", *SETTINGS

EVALUATIONS = {
    "stock": ["seed=1"],
    "warm-1": [f"model=seed-1/{WARM}", "seed=1"],
    "rl-1": [f"model=seed-1/{FINAL}", "seed=1"],
    "warm-2": [f"model=seed-2/{WARM}", "seed=2"],
    "rl-2": [f"model=seed-2/{FINAL}", "seed=2"],
    "shuffled-1": [f"model=shuffled/{FINAL}", "seed=1"],
    "sft-1": [f"model=more-sft/{FINAL}", "seed=1"],
    "warm-1-greedy": [f"model=seed-1/{WARM}", GREEDY],
    "rl-1-greedy": [f"model=seed-1/{FINAL}", GREEDY],
}
COMPARISONS = [
    ("stock", "warm-1"),
    ("warm-1", "rl-1"),
    ("warm-2", "rl-2"),
    ("warm-1", "shuffled-1"),
    ("warm-1", "sft-1"),
    ("sft-1", "rl-1"),
    ("warm-1-greedy", "rl-1-greedy"),
]


def run_all(command: tuple[str, ...], overrides_by_run: dict[str, list[str]]) -> None:
    """Run a command of sandgym's once for each entry, into the folder of its name."""

    def run(name: str) -> None:
        with open(f"{name}.log", "a") as log:
            arguments = [*SANDGYM, *command, *overrides_by_run[name], "--out", name, "--resume"]
            subprocess.run(arguments, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=log, stderr=log, check=True)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, overrides_by_run))


def count_sft_steps(run: str) -> int:
    """Count the steps of SFT that would take as long as all of `run`'s steps did."""
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    seconds = [line["seconds"] for line in lines if "update_seconds" in line]
    return round(sum(seconds) / statistics.median(seconds[:WARM_STEPS]))


def print_comparison(a: str, b: str) -> None:
    result = json.loads(subprocess.check_output([*SANDGYM, "compare", a, b, "--json"]))
    shares = f"{result['a']:.1%} | {result['b']:.1%}"
    change = "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * result[key] for key in ("difference", "low", "high")))
    print(f"| {a} | {b} | {result['tasks']} | {shares} | {change} |")


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    run_all(TRAIN, {"seed-1": ["seed=1"], "seed-2": ["seed=2"]})
    steps = count_sft_steps("seed-1")
    controls = {
        "shuffled": ["shuffle_rewards=true"],
        "more-sft": [f"steps={steps}", f"sft_steps={steps}", "keep_checkpoints=1"],
    }
    run_all((*TRAIN, "seed=1", f"restore=seed-1/{WARM}"), controls)
    run_all(EVALUATE, EVALUATIONS)
    print("| A | B | Tasks | Success of A | Of B | B - A, in points |")
    for pair in COMPARISONS:
        print_comparison(*pair)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
