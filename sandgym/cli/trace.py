"""The `sandgym trace` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sandgym.errors import ConfigError, RunError
from sandgym.utils.terminal import escape_controls

if TYPE_CHECKING:
    from sandgym.envs.env import Env
    from sandgym.records import Episode
    from sandgym.runs.folder import RunFolder

EPISODES_LISTED = 10
STYLES = {
    "attempt": "bold reverse",
    "task": "bold",
    "reply": "bold magenta",
    "action": "bold cyan",
    "grader": "bold green",
}


def trace(run: Path, episode: str | None = None, /, *overrides: str, replay: bool = False, shell: bool = False) -> int:
    """Show an episode turn by turn, or replay its commands.

    Parameters
    ----------
    run
        A run folder.
    episode
        An episode's id. By default the newest, after a list of those before it.
    overrides
        Settings for the replay, as key.path=value.
    replay
        Run its commands in a fresh sandbox, and compare the reward.
    shell
        The same, and then take your own commands there, before the grading.
    """
    from sandgym.runs.analysis.indexed_run import IndexedRun

    if overrides and not (replay or shell):
        raise ConfigError("settings are for --replay and --shell")
    with IndexedRun(run) as indexed:
        indexed.warn_of_damage()
        total, newest = indexed.index.search({}, skip=0, count=EPISODES_LISTED)
        newest_id = newest[0]["id"] if newest else ""
        matches = indexed.index.read_episodes("id", episode or newest_id)
    if not matches:
        detail = f"'{episode}'; `sandgym view` lists them" if episode else "yet"
        raise ConfigError(f"{run} has no episode {detail}")
    recorded_row, recorded = matches[-1]
    if not episode:
        print(f"The last {len(newest)} of {total} episodes:")
        for row in reversed(newest):
            reward = _format_reward(row["reward"])
            print(escape_controls(f"  {row['id']:<18} {row['result']:<8} {reward:<6} {row['task']}"))
        print()
    _print_transcript(recorded, recorded_row["step"])
    if replay or shell:
        return _replay_and_compare(indexed.folder, recorded, overrides, shell=shell)
    return 0


def _format_reward(reward: float | None) -> str:
    return "none" if reward is None else f"{reward:g}"


def _print_transcript(episode: "Episode", step: int | None) -> None:
    from rich.console import Console

    from sandgym.runs.transcript import build_transcript

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    when = "in no step" if step is None else f"at step {step}"
    console.print(escape_controls(f"{episode.id}: {episode.task}, {when}"), style="bold")

    def print_section(heading: str, text: str, style: str) -> None:
        console.print(escape_controls(heading).replace("\n", " "), style=style)
        if text:
            lines = escape_controls(text.rstrip("\n").expandtabs()).split("\n")
            console.print("\n".join(f"  | {line}" for line in lines))  # so that no output can pass for a heading

    for entry in build_transcript(episode):
        style = STYLES.get(entry.kind, "dim")
        if entry.kind == "attempt":
            print_section(entry.text, "", style)
        else:
            print_section("  ".join(filter(None, [entry.kind, entry.label])), entry.text, style)
    for heading, text in _format_review_sections(episode).items():
        if text:
            print_section(heading, text, "bold")


def _format_review_sections(episode: "Episode") -> dict[str, str]:
    """Return the sections that follow a transcript, by their headings."""
    from sandgym.runs.review import list_reward_parts

    parts = [
        f"{name}: {score:zg} ({reason})" if reason else f"{name}: {score:zg}"
        for name, score, reason in list_reward_parts(episode)
    ]
    return {
        "rewards": "\n".join(parts),
        "tampering": "\n".join(episode.tampering),
        "refused by the allowlist": ", ".join(episode.refused_hosts),
        "changes": episode.patch or episode.diff or "",
    }


def _replay_and_compare(folder: "RunFolder", recorded: "Episode", overrides: Sequence[str], *, shell: bool) -> int:
    """Replay an episode, print how it differed, and return the exit status."""
    import asyncio

    from sandgym.loops.config import load_config
    from sandgym.tasktools.replay import replay
    from sandgym.utils.settings import parse_overrides

    config = load_config(folder.config_path, parse_overrides(overrides))
    replayed = asyncio.run(replay(config, recorded, _run_user_commands if shell else None))
    if replayed.reward is None:
        raise RunError(f"the replay aborted: {replayed.reason}")
    recorded_results = _list_command_results(recorded)
    changed = sum(old != new for old, new in zip(recorded_results, _list_command_results(replayed), strict=False))
    print(
        f"\nReplayed: reward {_format_reward(replayed.reward)}, and it was {_format_reward(recorded.task_reward)}. "
        f"{changed} of {len(recorded_results)} commands gave another result."
    )
    return 0 if shell or replayed.reward == recorded.task_reward else 1


def _list_command_results(episode: "Episode") -> list[tuple[str, int]]:
    """List the output and exit code of each command that an episode ran."""
    return [(turn.observation, turn.exit_code) for turn in episode.turns if turn.exit_code is not None]


async def _run_user_commands(env: "Env") -> None:
    """Run each line of stdin in the sandbox, until `exit` or the end of the input."""
    import asyncio
    import os
    import threading

    loop = asyncio.get_running_loop()
    lines = asyncio.Queue[str]()

    def read_stdin() -> None:
        for line in open(os.dup(0), errors="replace"):  # noqa: SIM115
            loop.call_soon_threadsafe(lines.put_nowait, line)
        loop.call_soon_threadsafe(lines.put_nowait, "exit")

    threading.Thread(target=read_stdin, daemon=True).start()  # a daemon, so that it cannot keep us from exiting
    print("\nYou are in the sandbox's shell, a line at a time. `exit` or Ctrl-D grades it and leaves.")
    while True:
        print("sandbox$ ", end="", flush=True)
        command = (await lines.get()).strip()
        if command == "exit":
            return
        result = await env.sandbox.exec(command, timeout=env.limits.command_seconds)
        if result.output:
            print(escape_controls(result.output.expandtabs()).removesuffix("\n"))
        if result.exit_code:
            print(f"[exit code {result.exit_code}]")
