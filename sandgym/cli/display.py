"""Live progress on stderr, and results on stdout."""

import json
import shlex
import sys
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Self, get_args

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Table

from sandgym.cli.terminal import printable
from sandgym.loops.watcher import Watcher
from sandgym.records import Episode, Outcome
from sandgym.runs.folder import RunFolder, episode_json
from sandgym.runs.summary import Tally, wilson_interval

KINDS_SHOWN = 40


class Display(Watcher):
    def __init__(self, *, json_episodes: bool = False, json_metrics: bool = False, show_steps: bool = False) -> None:
        self._json_episodes, self._json_metrics, self._show_steps = json_episodes, json_metrics, show_steps
        # No markup: names come from tasks.
        self._notes = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._results = Console(stderr=json_episodes or json_metrics, markup=False, highlight=False)
        if not self._results.is_terminal:  # a file has no width to fold names into
            self._results.width = 200
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn()
        self._bar = Progress(
            *columns,
            console=self._notes,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not self._notes.is_terminal,
        )
        self._phase = self._bar.add_task("starting", total=None)
        self._stdout = sys.stdout
        self._folder: RunFolder | None = None
        self._start = time.monotonic()
        self.tally, self._kinds = Tally(), defaultdict[str, Tally](Tally)

    def __enter__(self) -> Self:
        if self._json_episodes or self._json_metrics:
            sys.stdout = sys.stderr  # a print in a family or an agent must not land among the JSON
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_bar()
        sys.stdout = self._stdout
        if self._folder:
            self._results.print(f"The run is in {self._folder.path}", soft_wrap=True)

    def started(self, folder: RunFolder) -> None:
        self._folder, self._start = folder, time.monotonic()

    def phase(self, name: str, episodes: int = 0) -> None:
        self._bar.remove_task(self._phase)
        self._phase = self._bar.add_task(name, total=episodes or None)

    def command(self, argv: Sequence[str]) -> None:
        self.result(f"{shlex.join(argv[:3])} \\\n  " + " \\\n  ".join(map(shlex.quote, argv[3:])))

    def episode(self, episode: Episode) -> None:
        self._bar.advance(self._phase)
        if self._json_episodes:
            print(episode_json(episode), file=self._stdout, flush=True)

    def metrics(self, metrics: Mapping[str, Any]) -> None:
        if self._json_metrics:
            print(json.dumps(metrics), file=self._stdout, flush=True)
        if self._show_steps:
            shown = {
                "reward_mean": "reward {:.2f}",
                "grad_norm": "gradient {:5.2f}",
                "value_loss": "value loss {:.3f}",
                "logprob_gap": "log-prob gap {:.0e}",
                "eval_success": "eval success {:.0%}",
            }
            parts = [form.format(metrics[key]) for key, form in shown.items() if key in metrics]
            parts += [f"staleness {metrics['staleness_max']}"] if metrics.get("staleness_max") else []
            parts += [f"{metrics['aborted']} aborted"] if metrics.get("aborted") else []
            self._notes.print(f"{self._elapsed():>6}  step {metrics['step']:>3}  {'  '.join(parts)}")

    def result(self, text: str) -> None:
        if self._stdout.isatty() and not self._bar.disable:  # above the bar, and not through it
            self._notes.print(text)
        else:
            print(text, file=self._stdout, flush=True)

    def note(self, text: str) -> None:
        self._notes.print(text)

    def count(self, episode: Episode) -> None:
        """Towards `run_summary`."""
        self.tally.add(episode)
        if len(self._kinds) <= KINDS_SHOWN:
            self._kinds[episode.kind].add(episode)

    def run_summary(self) -> None:
        rows = sorted(self._kinds.items()) if len(self._kinds) <= KINDS_SHOWN else []
        ks = sorted({1, max(self.tally.played.values())})
        table = _table("tasks", "mean reward", *(f"pass@{k} (95%)" for k in ks), "ok", "limit", "aborted", "tokens")
        for name, tally in [*rows, *([("all", self.tally)] if len(self._kinds) > 1 else [])]:
            counts = *(tally.outcomes[outcome] for outcome in get_args(Outcome)), tally.sampled_tokens
            reward = f"{tally.metrics()['reward_mean']:.3f}" if tally.graded else "-"
            table.add_row(printable(name), reward, *(_interval(tally.pass_at(k)) for k in ks), *map(str, counts))
        self._stop_bar()
        self._results.print(table)
        if rates := self.tally.metrics().get("attempt_success"):
            self._results.print(f"Solved, by attempt: {' '.join(f'{rate:.0%}' for rate in rates)}")

    def training_summary(self, folder: RunFolder, sft_steps: int) -> None:
        kinds = {line["step"]: line["eval_kinds"] for line in folder.metrics() if "eval_kinds" in line}
        steps = {"before": min(kinds), "after SFT": sft_steps, "after": max(kinds)}
        columns = {
            name: kinds[step] for name, step in steps.items() if name != "after SFT" or min(kinds) < step < max(kinds)
        }
        table = _table("eval success (95% interval)", *columns)
        for kind in columns["before"] if len(columns["before"]) <= KINDS_SHOWN else ():
            table.add_row(
                printable(kind), *(_rate([column[kind]] if kind in column else []) for column in columns.values())
            )
        table.add_row("all", *(_rate(list(column.values())) for column in columns.values()), style="bold")
        self._stop_bar()
        self._results.print(table)
        self._results.print(f"Trained in {self._elapsed()}. The model is in {folder.checkpoint()}", soft_wrap=True)

    def _stop_bar(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def _elapsed(self) -> str:
        minutes, seconds = divmod(round(time.monotonic() - self._start), 60)
        return f"{minutes}:{seconds:02}"


def _table(first: str, *others: str) -> Table:
    table = Table(box=None, collapse_padding=True, pad_edge=False)
    table.add_column(first, overflow="fold")
    for name in others:
        table.add_column(name, justify="right", no_wrap=True)
    return table


def _rate(kinds: Sequence[Mapping[str, int]]) -> str:
    solved, graded = sum(kind["solved"] for kind in kinds), sum(kind["graded"] for kind in kinds)
    return _interval((solved / graded, *wilson_interval(solved, graded)) if graded else None)


def _interval(figures: tuple[float, float, float] | None) -> str:
    return f"{figures[0]:.0%} {f'({figures[1] * 100:.0f}-{figures[2] * 100:.0f})':>8}" if figures else "-"
