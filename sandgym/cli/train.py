"""The `sandgym train` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sandgym.loops.config import Config
    from sandgym.runs.folder import RunFolder


def train(
    config: str,
    /,
    *overrides: str,
    out: Path | None = None,
    resume: bool = False,
    dry_run: bool = False,
    json: bool = False,
) -> int:
    """Train a model on tasks.

    Parameters
    ----------
    config
        A YAML file, or a preset such as demo.
    overrides
        Settings, as key.path=value.
    out
        The run folder. By default a new one under ./runs.
    resume
        Continue the run in --out from its newest checkpoint.
    dry_run
        Check the config, with no GPU, and start nothing. With trainer=verl, write the run folder and print its command.
    json
        Print each step's metrics on stdout, as a line of JSON.
    """
    import asyncio
    from contextlib import nullcontext

    from sandgym.api import diagnose, train_policy
    from sandgym.cli.diagnose import format_findings
    from sandgym.cli.display import Display
    from sandgym.cli.tables import build_training_table
    from sandgym.errors import RunError
    from sandgym.loops.config import load_config
    from sandgym.loops.training.dry_run import check_config
    from sandgym.utils.malloc import reusing_freed_memory
    from sandgym.utils.settings import parse_overrides

    settings = load_config(config, parse_overrides(overrides))
    if dry_run and settings.trainer.name == "embedded":
        print(*asyncio.run(check_config(settings, out, resume=resume)), "The config is valid.", sep="\n")
        return 0
    allocator = reusing_freed_memory() if _trains_on_this_cpu(settings) else nullcontext()
    with allocator, Display(json_metrics=json, machine_readable=dry_run, show_steps=True) as display:
        try:
            folder = asyncio.run(train_policy(settings, out, display, resume=resume, dry_run=dry_run))
        except RunError:
            if display.folder:
                display.print_summary(*format_findings(diagnose(display.folder), display.folder.path))
            raise
        if not dry_run:
            table = build_training_table(folder, settings.sft_steps)
            display.print_summary(*filter(None, [table]), *_describe_outcome(folder, display.format_elapsed()))
            display.print_summary(*format_findings(diagnose(folder), folder.path))
    return 0


def _describe_outcome(folder: "RunFolder", elapsed: str) -> Iterator[str]:
    from sandgym.runs.checkpoints import read_manifest

    if any(line.get("groups_trained") for line in folder.metrics()):
        yield f"Trained in {elapsed}. The model is in {folder.checkpoint()}"
    else:
        yield f"No step trained anything, so the model in {folder.checkpoint()} is unchanged"
    best = folder.best_checkpoint
    if best.exists():
        yield f"The best, from step {read_manifest(best).progress.step}, is in {best}"


def _trains_on_this_cpu(config: "Config") -> bool:
    if config.trainer.name != "embedded":
        return False
    import torch

    return config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available())
