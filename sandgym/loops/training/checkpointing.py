"""Saving where a training run stands, and starting from there: from its own checkpoint, or parts of another's.

A run that is killed has records from after its last checkpoint. A resume rewinds them, so that each step and each
task draw appears once. With a checkpoint at step 2, whose cursor has consumed draws 0 to 3:

    metrics.jsonl    steps 0 1 2 | 3
    episodes.jsonl   draws 0 1 2 3 | 4 5

What is right of the bars moves to undone/, and the run goes on with step 3, on draws 4 and 5.
"""

import shutil
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from sandgym.envs.datasets.sources import list_amounts
from sandgym.errors import ConfigError
from sandgym.loops.config import Config
from sandgym.loops.resume import load_stored_config
from sandgym.loops.training.data import TrainingData
from sandgym.runs import checkpoints
from sandgym.runs.checkpoints import CheckpointPart, Cursor, Manifest, Progress
from sandgym.runs.folder import TRAINING_LOG_FILES, RunFolder
from sandgym.trainer.learner import Learner

if TYPE_CHECKING:
    from sandgym.policy.rendering.template import Template

RESTORE_HINT = "to start anew from its weights, set restore.path to it and restore.parts=[policy]"


@dataclass(frozen=True)
class StartingCheckpoint:
    """The parts of a checkpoint that a run begins with."""

    source: str | Path
    manifest: Manifest
    parts: Collection[CheckpointPart]

    @property
    def progress(self) -> Progress:
        """The stored step and cursor, as far as they are among `parts`."""
        stored = self.manifest.progress
        cursor = stored.cursor if "cursor" in self.parts else Cursor()
        return Progress(stored.step, cursor, stored.metrics) if "schedule" in self.parts else Progress(0, cursor)

    def load_into(self, learner: Learner) -> None:
        with ExitStack() as stack:
            with checkpoints.suggesting_fallback(self.source):
                folder = stack.enter_context(checkpoints.fetch(self.source, self.manifest, self.parts))
            learner.load(folder, self.parts)


@dataclass(frozen=True)
class CheckpointWriter:
    """Writes a run's checkpoints. Under LoRA, only `final` and `best` hold the whole model, unless the config asks."""

    run: RunFolder
    config: Config
    learner: Learner
    template: "Template"
    on_saved: Sequence[Callable[[Path, int], None]] = ()
    """Each gets the folder and the step of every checkpoint, also when it is only renewed."""

    def save(self, progress: Progress, *, is_final: bool) -> None:
        """Write the checkpoint of `progress.step`, and prune old ones. If it exists, only its cursor is renewed."""
        self._save(progress, is_final=is_final)
        for notify in self.on_saved:
            notify(self.run.checkpoint(progress.step), progress.step)

    def save_best(self, progress: Progress) -> None:
        """Replace the best checkpoint."""
        self._write(self.run.best_checkpoint, progress, merge_adapter=True)
        for notify in self.on_saved:
            notify(self.run.best_checkpoint, progress.step)

    def _save(self, progress: Progress, *, is_final: bool) -> None:
        existing = self.run.checkpoint(progress.step)
        final = self.run.checkpoint()
        is_whole_model = (existing / "config.json").exists()
        if existing.exists() and (is_whole_model or not is_final):
            checkpoints.replace_cursor(existing, progress.cursor)
            if is_final:
                existing.rename(final)
            return
        lora = self.config.learner.lora
        merges = is_final or bool(lora and lora.merge_checkpoints)
        self._write(final if is_final else existing, progress, merge_adapter=merges)
        if is_final and existing.exists():
            checkpoints.remove(existing)
        checkpoints.prune(final.parent, self.config.keep_checkpoints)

    def _write(self, target: Path, progress: Progress, *, merge_adapter: bool) -> None:
        from sandgym.policy.chat_files import save_chat_files  # it loads torch

        def write_files(folder: Path) -> None:
            for name in TRAINING_LOG_FILES:  # they must hold all that the checkpoint says has happened
                checkpoints.fsync_path(self.run.path / name)
            self.learner.save(folder, merge_adapter=merge_adapter)
            for model_folder in (folder, *folder.glob("adapter")):
                save_chat_files(self.template, self.config.sampling.temperature, model_folder)

        checkpoints.write(target, progress, write_files)


def find_starting_checkpoint(
    config: Config, resumed: RunFolder | None, data: TrainingData
) -> StartingCheckpoint | None:
    """Find the newest checkpoint of `resumed`, or else what `restore` names, and check that this run can follow it."""
    saved = checkpoints.list_checkpoints(resumed.path / "checkpoints") if resumed else []
    source: str | Path
    if saved:
        source = saved[-1]
        parts: Collection[CheckpointPart] = ()
        last_step = config.steps  # a finished run may be resumed
    elif config.restore and config.restore.path:
        source = config.restore.path
        parts = config.restore.parts
        last_step = config.steps - 1  # a new run needs a step to do
    else:
        return None

    with checkpoints.suggesting_fallback(source):
        manifest = checkpoints.read_manifest(source)
    has_critic = "values" in config.make_algorithm().required_scores and "state/critic.safetensors" in manifest.sizes
    is_left_out = {"critic": not has_critic, "islands": not saved}  # another run's merges are not this one's
    all_parts = [part for part in get_args(CheckpointPart) if not is_left_out.get(part)]
    start = StartingCheckpoint(source, manifest, parts or all_parts)
    stored_digest = start.progress.cursor.tasks
    if "cursor" in start.parts and stored_digest != data.digest:
        earlier_config = load_stored_config(resumed, config) if resumed else config
        if stored_digest != data.compute_digest(list_amounts(earlier_config.tasks)):
            raise ConfigError(f"tasks: they or the seed differ from those behind {source}; {RESTORE_HINT}")
    if start.progress.step > last_step:
        raise ConfigError(f"steps: {source} is at step {start.progress.step} already; raise steps, or {RESTORE_HINT}")
    return start


def continue_cursor(cursor: Cursor, data: TrainingData) -> Cursor:
    """Return the cursor that a run starts with, given its checkpoint's.

    Under other weights a draw's number stands for another task, so the run goes on from draws that cannot repeat any.
    """
    digest = data.digest
    if cursor.tasks in ("", digest):
        return replace(cursor, tasks=digest)
    return replace(cursor, tasks=digest, next=data.splits.train.skip_past(cursor.next), in_flight=())


def reopen_run(folder: RunFolder, config: Config, step: int) -> None:
    """Get a run folder ready to go on from `step`: store the new config, keep the old, and unmark `final`."""
    stored = folder.config_path
    if load_stored_config(folder, config) != config:
        (folder.path / "undone").mkdir(exist_ok=True)
        backups = (folder.path / f"undone/config-{number}.yaml" for number in count(1))
        shutil.copy(stored, next(backup for backup in backups if not backup.exists()))
    folder.write_config(config.dump_for_run_folder(), "train")
    checkpoints.prune(folder.path / "checkpoints", keep=None)
    final = folder.checkpoint()
    if final.exists() and step < config.steps:
        numbered = final.with_name(f"step-{step:06}")
        if numbered.exists():  # a kill came as `final` took its place
            checkpoints.remove(numbered)
        final.rename(numbered)


def rewind_run(folder: RunFolder, config: Config, progress: Progress, new_cursor: Cursor) -> bool:
    """Move the records from after `progress` to undone/, to go on from `new_cursor`. It is safe to interrupt.

    Returns whether the metrics of `progress.step` are complete. If they lack an evaluation that is due, they go too.
    """
    step = progress.step
    line = next((line for line in folder.metrics() if line["step"] == step), None)
    was_evaluated = line is not None and "eval_success" in line
    is_complete = was_evaluated or (line is not None and not config.should_evaluate(step))
    last_kept_line = step if is_complete else step - 1
    last_kept_evaluation = step if was_evaluated else step - 1

    def keeps_episode(episode: dict[str, Any]) -> bool:
        if episode["split"] == "train":
            return progress.cursor.has_consumed(episode["draw"])
        return bool(episode["step"] <= last_kept_evaluation)

    folder.archive_lines("metrics.jsonl", lambda line: line["step"] <= last_kept_line)
    folder.archive_lines("batches.jsonl", lambda batch: batch["step"] <= step)
    folder.archive_lines("episodes.jsonl", keeps_episode)
    # In this order: until the checkpoint has a cursor for new task weights, only the old config explains its own.
    if new_cursor != progress.cursor and folder.checkpoint(step).exists():
        checkpoints.replace_cursor(folder.checkpoint(step), new_cursor)
    reopen_run(folder, config, step)
    return is_complete
