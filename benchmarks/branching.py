"""Compares branched and flat groups with the same number of leaves on a two-turn task."""

import runpy
import tempfile
from pathlib import Path

import sandgym
from sandgym import Draw, Shell, Step, Task
from sandgym.envs.datasets.sources import BUNDLED

SEEDS = 1, 2, 3
STEPS = 6
GROUPS = {"flat": [], "branched": [4, 2]}
WORDS = runpy.run_path(str(BUNDLED / "starter.py"))["WORDS"]


@sandgym.family
def notes(draw: Draw) -> Task:
    """The demo's look-first kind without its partial credit, which reads file times that a snapshot does not keep."""
    note, target, *others = (f"{word}.txt" for word in draw.rng.sample(WORDS[draw.split].split(), 4))

    async def grade(shell: Shell) -> float:
        return [await shell.download(name) for name in (target, *others)] == [None, b"", b""]

    step = Step(instruction=f"Read {note}, then delete the file that it names.", grader=grade)
    return Task(steps=(step,), files={note: f"{target}\n", **dict.fromkeys(sorted([target, *others]), "")}, turns=2)


def train(out: Path, seed: int, branching: list[int]) -> list[float]:
    """Train once, and return the numbers of its row in the table."""
    settings = {"steps": STEPS, "eval_every": 0, "checkpoint_every": 0, "learner": {"warmup_steps": 0}}
    run = sandgym.train("demo", out=out, tasks=notes, seed=seed, branching=branching, **settings)
    first, *lines = run.metrics()
    trained = [episode for episode in run.episodes() if episode.split == "train"]
    sandbox_seconds = sum(episode.timings[phase] for episode in trained for phase in ("sandbox", "agent", "grading"))
    minutes = sum(line["seconds"] for line in lines) / 60
    before = first["eval_success"]
    after = lines[-1]["eval_success"]
    tokens = sum(line["sampled_tokens"] for line in lines)
    return [tokens, sandbox_seconds, minutes * 60, 100 * before, 100 * after, 100 * (after - before) / minutes]


def main() -> None:
    print("| Groups | Seed | Tokens sampled | Sandbox seconds | Seconds | Before, % | After, % | Points a minute |")
    with tempfile.TemporaryDirectory() as scratch:
        for seed in SEEDS:
            for name, branching in GROUPS.items():
                row = train(Path(scratch, f"{name}-{seed}"), seed, branching)
                print(f"| {name} | {seed} | {' | '.join(f'{value:.0f}' for value in row)} |", flush=True)


if __name__ == "__main__":
    main()
