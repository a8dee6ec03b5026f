"""Callbacks: how a run reports its progress, episodes and metrics."""

from collections.abc import Mapping, Sequence
from typing import Any

from sandgym.records import Episode
from sandgym.runs.folder import RunFolder


class Callback:
    """Observes a run. Each hook does nothing until it is overridden, and an exception in one ends the run."""

    def on_run_start(self, folder: RunFolder) -> None:
        """The run folder exists, and episodes are about to start."""

    def on_phase(self, name: str, episodes: int = 0) -> None:
        """The run has moved on to other work, which takes so many `episodes` if that is known."""

    def on_command(self, argv: Sequence[str]) -> None:
        """A dry run would have started this command."""

    def on_episode(self, episode: Episode) -> None:
        """An episode has ended."""

    def on_metrics(self, metrics: Mapping[str, Any]) -> None:
        """A line of metrics is complete."""


class CallbackList(Callback):
    """Calls several callbacks, in order."""

    def __init__(self, *callbacks: Callback) -> None:
        self._callbacks = callbacks

    def on_run_start(self, folder: RunFolder) -> None:
        for callback in self._callbacks:
            callback.on_run_start(folder)

    def on_phase(self, name: str, episodes: int = 0) -> None:
        for callback in self._callbacks:
            callback.on_phase(name, episodes)

    def on_command(self, argv: Sequence[str]) -> None:
        for callback in self._callbacks:
            callback.on_command(argv)

    def on_episode(self, episode: Episode) -> None:
        for callback in self._callbacks:
            callback.on_episode(episode)

    def on_metrics(self, metrics: Mapping[str, Any]) -> None:
        for callback in self._callbacks:
            callback.on_metrics(metrics)


class RunFolderWriter(Callback):
    """Appends episodes and metrics to the run folder."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def on_episode(self, episode: Episode) -> None:
        self._folder.add_episode(episode)

    def on_metrics(self, metrics: Mapping[str, Any]) -> None:
        self._folder.add_metrics(metrics)


def start_recording(folder: RunFolder, callback: Callback) -> Callback:
    """Announce the run's start. Returns a callback that writes each record to `folder` before `callback` sees it."""
    callback.on_run_start(folder)
    return CallbackList(RunFolderWriter(folder), callback)
