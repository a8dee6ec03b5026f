"""A run's progress as plain text, for Python programs and notebooks."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from sandgym.loops.reporting.callbacks import Callback
from sandgym.records import Episode
from sandgym.runs.folder import RunFolder

REDRAW_SECONDS = 0.25
# The metrics in each training step's progress line.
STEP_FORMATS = {
    "reward_mean": "reward {:.2f}",
    "grad_norm": "gradient {:5.2f}",
    "value_loss": "value loss {:.3f}",
    "dpo_margin": "margin {:.2f}",
    "dpo_accuracy": "accuracy {:.0%}",
    "teacher_kl": "KL to teacher {:.3f}",
    "logprob_gap": "log-prob gap {:.0e}",
    "eval_success": "eval success {:.0%}",
}


class ProgressPrinter(Callback):
    """Prints a line on stderr for each step, and under those a status line that it rewrites."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._phase = ""
        self._episodes_done = 0
        self._episodes_due = 0
        self._status_width = 0
        self._last_redraw = 0.0

    def on_run_start(self, folder: RunFolder) -> None:
        self._print_line(f"The run is in {folder.path}")

    def on_phase(self, name: str, episodes: int = 0) -> None:
        self._phase = name
        self._episodes_done = 0
        self._episodes_due = episodes
        self._draw_status(name)

    def on_episode(self, episode: Episode) -> None:
        self._episodes_done += 1
        if self._episodes_due and time.monotonic() - self._last_redraw > REDRAW_SECONDS:
            self._draw_status(f"{self._phase}, {self._episodes_done} of {self._episodes_due} episodes")

    def on_metrics(self, metrics: Mapping[str, Any]) -> None:
        self._print_line(f"{format_elapsed(self._started):>6}  {format_step(metrics)}")

    def _print_line(self, text: str) -> None:
        print(text.ljust(self._status_width), file=sys.stderr, flush=True)
        self._status_width = 0

    def _draw_status(self, text: str) -> None:
        """Write `text` and go back to the line's start, so that what comes next, even a warning, replaces it."""
        print(text.ljust(self._status_width), end="\r", file=sys.stderr, flush=True)
        self._status_width = len(text)
        self._last_redraw = time.monotonic()


def is_interactive() -> bool:
    """Return whether someone is watching: in a notebook's kernel, or at a terminal."""
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


def format_elapsed(started: float) -> str:
    """Return the time since `started`, on the monotonic clock, as M:SS."""
    minutes, seconds = divmod(round(time.monotonic() - started), 60)
    return f"{minutes}:{seconds:02}"


def format_step(metrics: Mapping[str, Any]) -> str:
    """Write the main figures of a line of metrics."""
    parts = [template.format(metrics[key]) for key, template in STEP_FORMATS.items() if key in metrics]
    if "task_reward_mean" in metrics and metrics["task_reward_mean"] != metrics["reward_mean"]:
        parts.insert(1, f"task reward {metrics['task_reward_mean']:.2f}")
    if metrics.get("tampering_rate"):
        parts.append(f"tampering {metrics['tampering_rate']:.0%}")
    if metrics.get("broke_grading"):
        parts.append(f"{metrics['broke_grading']} broke the grading")
    if metrics.get("staleness_max"):
        parts.append(f"staleness {metrics['staleness_max']}")
    if retired := metrics.get("retired_easy", 0) + metrics.get("retired_hard", 0):
        parts.append(f"{retired} retired")
    if metrics.get("aborted"):
        parts.append(f"{metrics['aborted']} aborted")
    return f"step {metrics['step']:>3}  {'  '.join(parts)}"
