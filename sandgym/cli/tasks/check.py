"""The `sandgym tasks check` command."""

from collections import Counter
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from sandgym.cli.arguments import PositiveInt, build_config
from sandgym.errors import ConfigError
from sandgym.utils.terminal import escape_controls

if TYPE_CHECKING:
    from sandgym.tasktools.check.checker import Verdict


def verify_tasks(
    *tasks: str,
    provider: str | None = None,
    model: str | None = None,
    per_task: Annotated[int | None, Parameter(alias="-n")] = None,
    repeats: PositiveInt = 2,
    concurrency: int | None = None,
    keep: Path | None = None,
    keep_unverified: bool = False,
    pass_rate: tuple[float, float] | None = None,
    config: str | None = None,
    json: bool = False,
) -> int:
    """Check that each task rewards its solution, and neither doing nothing nor cheating. Exits with 1 if not.

    Parameters
    ----------
    tasks
        Folders, families' files, lists or names; then any overrides, as key.path=value.
    provider
        Where sandboxes run. Check on the one that you will train on.
    model
        Also report this model's pass rate on each task.
    per_task
        The model's episodes on each task. By default 4.
    repeats
        How many times each solution is run.
    concurrency
        Sandboxes alive at once.
    keep
        Write the tasks that pass to this .yaml file, which `run` and `train` take as tasks.
    keep_unverified
        Also keep those whose only problem is that they have no solution.
    pass_rate
        With --model and --keep: the lowest and the highest pass rate to keep, as in 0.1 0.9.
        By default, any but 0 and 1.
    config
        A YAML file or a preset, for its agent, limits and images. Its model is not tried.
    json
        Print a line of JSON for each task.
    """
    import asyncio

    from sandgym.cli.display import Display
    from sandgym.tasktools.check.run import check_tasks, select_by_pass_rate, select_by_status, write_list

    if keep and (keep.suffix not in (".yaml", ".yml") or keep.exists() or not keep.parent.is_dir()):
        raise ConfigError(f"--keep: {keep} must be a new .yaml file in a folder that exists")
    per_task = 4 if per_task is None else per_task
    flags = {"provider": provider, "model": model, "per_task": per_task, "concurrency": concurrency}
    settings = build_config(config, tasks, flags)
    model_on_command_line = model or any(argument.startswith("model=") for argument in tasks)
    if not model_on_command_line:
        settings = settings.model_copy(update={"model": None})
    if pass_rate and not (keep and model_on_command_line and 0 <= pass_rate[0] <= pass_rate[1] <= 1):
        raise ConfigError("--pass-rate takes two shares from 0 to 1, the lower first, and needs --model and --keep")
    if keep and model_on_command_line and not pass_rate and settings.per_task == 1:
        raise ConfigError("-n: with 1, each task is always or never solved, and so none is kept; or give --pass-rate")
    with Display(machine_readable=json) as display:

        def print_verdict(verdict: "Verdict") -> None:
            display.print_result(_format_as_json(verdict) if json else _format_as_text(verdict))

        display.on_phase("checking")
        verdicts = asyncio.run(check_tasks(settings, repeats, print_verdict))
        counts = Counter(verdict.status for task_verdicts in verdicts.values() for verdict in task_verdicts)
        display.print_note(", ".join(f"{count} {status}" for status, count in counts.most_common()))
        if keep:
            sound = select_by_status(verdicts, ("ok", "unverified") if keep_unverified else ("ok",))
            kept = select_by_pass_rate(sound, pass_rate) if settings.model else sound
            write_list(keep, kept)
            left_out = f", and leaves out {len(sound) - len(kept)} for their pass rates; see --pass-rate"
            display.print_note(f"{keep} lists {len(kept)}{left_out if len(kept) < len(sound) else ''}")
    return 0 if counts["ok"] == counts.total() else 1


def _format_as_json(verdict: "Verdict") -> str:
    return dumps({"task": verdict.task, "ok": verdict.status == "ok", **asdict(verdict)})


def _format_as_text(verdict: "Verdict") -> str:
    pass_rate = "" if verdict.pass_rate is None else f"  (the model solves {verdict.pass_rate:.0%})"
    return escape_controls("\n           ".join([f"{verdict.status:<10} {verdict.task}{pass_rate}", *verdict.problems]))
