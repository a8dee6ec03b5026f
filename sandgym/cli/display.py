"""Shows live progress on stderr, and results on stdout."""

import json
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Table

from sandgym.loops.reporting.callbacks import Callback
from sandgym.loops.reporting.progress import format_elapsed, format_step
from sandgym.records import Episode
from sandgym.runs.folder import RunFolder, episode_to_json


class Display(Callback):
    """The callback that draws a command's progress bar and prints its output. Use it as a context manager.

    With `machine_readable`, or either kind of JSON, everything that is meant for people goes to stderr.
    """

    def __init__(
        self,
        *,
        json_episodes: bool = False,
        json_metrics: bool = False,
        machine_readable: bool = False,
        show_steps: bool = False,
    ) -> None:
        self._machine_readable = machine_readable or json_episodes or json_metrics
        self._json_episodes = json_episodes
        self._json_metrics = json_metrics
        self._show_steps = show_steps
        # No markup: names come from tasks.
        self._notes = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._results = Console(stderr=self._machine_readable, markup=False, emoji=False, highlight=False)
        if not self._results.is_terminal:  # a file has no width to fold names into
            self._results.width = 200
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            console=self._notes,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not self._notes.is_terminal,
        )
        self._phase = self._bar.add_task("starting", total=None)
        self._stdout = sys.stdout
        self.folder: RunFolder | None = None
        self._start = time.monotonic()

    def __enter__(self) -> Self:
        if self._machine_readable:
            sys.stdout = sys.stderr  # a print in a family or an agent must not land among the JSON
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_bar()
        sys.stdout = self._stdout
        if self.folder:
            self._results.print(f"The run is in {self.folder.path}", soft_wrap=True)

    def on_run_start(self, folder: RunFolder) -> None:
        """Remember the run folder, and restart the clock."""
        self.folder = folder
        self._start = time.monotonic()

    def on_phase(self, name: str, episodes: int = 0) -> None:
        """Start a new progress bar."""
        self._bar.remove_task(self._phase)
        self._phase = self._bar.add_task(name, total=episodes or None)

    def on_command(self, argv: Sequence[str]) -> None:
        """Print a dry run's command, with each argument after the third on a line of its own."""
        self.print_result(f"{shlex.join(argv[:3])} \\\n  " + " \\\n  ".join(map(shlex.quote, argv[3:])))

    def on_episode(self, episode: Episode) -> None:
        """Advance the progress bar, and print the episode if JSON was asked for."""
        self._bar.advance(self._phase)
        if self._json_episodes:
            print(episode_to_json(episode), file=self._stdout, flush=True)

    def on_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Print a metrics line as JSON, as a progress line, or both."""
        if self._json_metrics:
            print(json.dumps(metrics), file=self._stdout, flush=True)
        if self._show_steps:
            self._notes.print(f"{self.format_elapsed():>6}  {format_step(metrics)}")

    def print_result(self, text: str) -> None:
        """Print a line of the command's output on stdout."""
        if self._stdout.isatty() and not self._bar.disable:  # above the bar, and not through it
            self._notes.print(text)
        else:
            print(text, file=self._stdout, flush=True)

    def print_note(self, text: str) -> None:
        """Print a line for people on stderr."""
        self._notes.print(text)

    def print_summary(self, *parts: Table | str) -> None:
        """Remove the progress bar, and print the closing tables and lines."""
        self._stop_bar()
        for part in parts:
            self._results.print(part, soft_wrap=isinstance(part, str))

    def _stop_bar(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def format_elapsed(self) -> str:
        """Return the time since the run started, as M:SS."""
        return format_elapsed(self._start)
