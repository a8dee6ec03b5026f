"""Checks that two islands learn the demo's tasks, in each mode, as well as one run with as many steps and episodes.

Name some of one-run, strict-avg and decoupled to run only those. Scores are on 200 held-out tasks.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from learning import print_row

import sandgym

STEPS = 12
GROUPS = 5  # in a step, on each island
TASKS = 200
TRAIN = [sys.executable, "-m", "sandgym", "train", "demo", f"steps={STEPS}", "eval.enabled=false", "checkpoint_every=0"]


def train_islands(sync: str, scratch: Path) -> Path:
    """Train two islands side by side, on one core each, and return the first one's model."""
    processes = []
    for index in (0, 1):
        islands = f"islands={{count: 2, index: {index}, sync: {sync}, store: {scratch / 'store'}}}"
        command = [*TRAIN, islands, f"groups_per_step={GROUPS}", "--out", str(scratch / str(index))]
        processes.append(subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}))
    assert [process.wait() for process in processes] == [0, 0]
    models = [scratch / f"{index}/checkpoints/final" for index in (0, 1)]
    assert len({(model / "model.safetensors").read_bytes() for model in models}) == 1
    return models[0]


def train_one_run(scratch: Path) -> Path:
    subprocess.run([*TRAIN, f"groups_per_step={2 * GROUPS}", "--out", str(scratch / "run")], check=True)
    return scratch / "run/checkpoints/final"


def main() -> None:
    for name in sys.argv[1:] or ("one-run", "strict-avg", "decoupled"):
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            model = train_one_run(scratch) if name == "one-run" else train_islands(name, scratch)
            print_row(name, sandgym.run(config="demo", model=str(model), count=TASKS, out=scratch / "scores"))


if __name__ == "__main__":
    main()
