"""The `sandgym run` command."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from sandgym.cli.arguments import build_config
from sandgym.errors import ConfigError, RunError


def run(
    *tasks: str,
    agent: str | None = None,
    script: Path | None = None,
    model: str | None = None,
    provider: str | None = None,
    per_task: Annotated[int | None, Parameter(alias="-n")] = None,
    concurrency: int | None = None,
    config: str | None = None,
    out: Path | None = None,
    resume: bool = False,
    json: bool = False,
) -> int:
    """Run an agent on tasks, and report the rewards.

    Parameters
    ----------
    tasks
        Task folders, folders of them, families' files or names; then any overrides, as key.path=value.
    agent
        bash (the default), tools, external, terminus-2, oracle, nop, script, or module:attr.
    script
        For the script agent: a JSON list of shell commands.
    model
        A Hugging Face name or folder.
    provider
        Where sandboxes run: local, docker, boat, harbor or module:attr. By default local where it can.
    per_task
        Episodes on each task.
    concurrency
        Sandboxes alive at once.
    config
        A YAML file or a preset.
    out
        The run folder. By default a new one under ./runs.
    resume
        Continue the run in --out, without repeating its finished episodes.
    json
        Print each episode on stdout, as a line of JSON.
    """
    import asyncio

    from sandgym.agents.scripted import read_script
    from sandgym.api import evaluate_policy
    from sandgym.cli.display import Display
    from sandgym.cli.tables import RunSummary

    if script and agent not in (None, "script"):
        raise ConfigError(f"--script is for --agent script, not {agent}")
    has_commands = script or any(argument.startswith("agent.commands=") for argument in tasks)
    if agent == "script" and not has_commands:
        raise ConfigError("--agent script needs --script FILE, a JSON list of shell commands")
    flags: dict[str, Any] = {
        "agent": {"name": "script", "commands": read_script(script)} if script else agent,
        "model": model,
        "provider": provider,
        "per_task": per_task,
        "concurrency": concurrency,
    }
    settings = build_config(config, tasks, flags)
    summary = RunSummary()
    with Display(json_episodes=json) as display:
        asyncio.run(evaluate_policy(settings, out, display, summary.add, resume=resume))
        display.print_summary(*summary.render())
    if not summary.stats.graded:
        raise RunError(f"every episode aborted; the last, {summary.stats.last_abort}")
    return 0
