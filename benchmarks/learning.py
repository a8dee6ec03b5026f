"""Does the demo learn? Three seeds and a control with shuffled rewards, on 400 fixed held-out tasks."""

import tempfile
from collections import Counter
from pathlib import Path

import sandgym
from sandgym.runs.summary import wilson_interval

TASKS = 400
RUNS = {"seed 1": {"seed": 1}, "seed 2": {"seed": 2}, "seed 3": {"seed": 3}}
RUNS["shuffled rewards"] = {"seed": 1, "shuffle_rewards": True}


def row(label: str, episodes: list[sandgym.Episode]) -> None:
    graded = Counter(episode.kind for episode in episodes if episode.reward is not None)
    solved = Counter(episode.kind for episode in episodes if episode.solved)
    cells = []
    for wins, total in [(solved.total(), graded.total()), *((solved[kind], graded[kind]) for kind in sorted(graded))]:
        low, high = wilson_interval(wins, total)
        cells.append(f"{wins / total * 100:.0f} ({low * 100:.0f}-{high * 100:.0f})")
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:

        def held_out(**settings: object) -> list[sandgym.Episode]:
            return sandgym.run(config="demo", count=TASKS, out=tempfile.mkdtemp(dir=scratch), **settings)

        stock = held_out()
        print(f"| Success, % | all | {' | '.join(sorted({episode.kind for episode in stock}))} |")
        row("stock", stock)
        for label, settings in RUNS.items():
            brief = {"eval": {"count": 1}, "eval_every": 0, "checkpoint_every": 0}
            run = sandgym.train("demo", out=Path(scratch, label), **brief, **settings)
            row(label, held_out(model=str(run.checkpoint())))
        # This shows how much of the gain is more than a sharper distribution.
        row("stock, greedy", held_out(sampling={"temperature": 0}))


if __name__ == "__main__":
    main()
