"""The `sandgym export` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from sandgym.records import Episode

# What a run must have for each format, to explain an empty export.
REQUIREMENTS = {
    "atif": "episode",
    "sft": "solved episode",
    "dpo": "group whose episodes differ in reward; run with -n 2 or more",
    "numpy": "graded episode with tokens",
    "swebench": "graded episode on a repository task",
}
TRAINING_RUN_SPLITS: dict[str, Literal["eval", "all"]] = {"atif": "all", "swebench": "eval"}


def export(
    run: Path,
    /,
    *,
    format: Literal["atif", "sft", "dpo", "numpy", "swebench"],
    out: Path,
    split: Literal["train", "eval", "all"] | None = None,
) -> int:
    """Write a run's episodes in another tool's format.

    Parameters
    ----------
    run
        A run folder.
    format
        atif for Harbor; sft or dpo for TRL; numpy for token arrays; swebench for its predictions file.
    out
        A new folder for atif and numpy, and a new .jsonl file for the others.
    split
        By default all. Of a training run, sft, dpo and numpy take the training episodes, and swebench the evaluations.
    """
    from sandgym.cli.output import staging
    from sandgym.errors import RunError
    from sandgym.runs.export import WRITERS
    from sandgym.runs.folder import RunFolder

    folder = RunFolder.open(run)
    config = folder.read_config()
    if split is None:
        split = TRAINING_RUN_SPLITS.get(format, "train") if config.get("made_by") == "train" else "all"

    def read_episodes() -> Iterator["Episode"]:
        return (episode for episode in folder.episodes() if split in ("all", episode.split))

    with staging(out) as staged:
        count = WRITERS[format](read_episodes, staged, config)
        if not count:
            raise RunError(f"nothing to export: in the split '{split}', {run} has no {REQUIREMENTS[format]}")
    print(f"Wrote {count} {'rows' if format == 'numpy' else 'records'} to {out}")
    return 0
