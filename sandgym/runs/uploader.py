"""Uploading a run's checkpoints on a thread, while training goes on."""

import asyncio
import logging
import os
import shutil
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from sandgym.errors import RunError, error_message
from sandgym.runs.checkpoint_store import BEST, RECORD_FILES, CheckpointStore
from sandgym.runs.checkpoints import read_manifest
from sandgym.runs.folder import RunFolder
from sandgym.utils.aio import run_shielded

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Upload:
    name: str
    step: int
    snapshot: Path  # hard links to the checkpoint's files, which may be pruned or replaced meanwhile
    record_sizes: dict[str, int]


class CheckpointUploader:
    """Uploads one checkpoint at a time. If they come faster than that, those in between are skipped."""

    def __init__(self, store: CheckpointStore, run: RunFolder, keep: int | None) -> None:
        self.stored_step = -1
        """The step of the last checkpoint to resume from that this has uploaded."""
        self._store = store
        self._run = run
        self._keep = keep
        self._snapshots = run.path / ".uploads"
        shutil.rmtree(self._snapshots, ignore_errors=True)  # what a killed run left
        self._numbers = count()
        self._changed = threading.Condition()
        self._waiting: dict[bool, _Upload] = {}  # by whether it is the best
        self._failures: dict[bool, str] = {}  # of the last upload of each kind
        self._is_closing = False
        self._thread = threading.Thread(target=self._work, name="sandgym-upload", daemon=True)
        self._thread.start()
        store.mark_folder(run.path)
        if run.best_checkpoint.exists():  # in case an earlier run ended before it was uploaded
            self.add(run.best_checkpoint, read_manifest(run.best_checkpoint).progress.step)

    def add(self, checkpoint: Path, step: int) -> None:
        """Queue a checkpoint that has just been saved, with the run's records as they are now."""
        is_best = checkpoint == self._run.best_checkpoint
        snapshot = self._snapshots / str(next(self._numbers))
        try:
            shutil.copytree(checkpoint, snapshot, copy_function=os.link)
        except OSError as error:
            raise RunError(
                f"checkpoint_store: it needs a run folder in which hard links work: {error!s:.300}"
            ) from None
        sizes = {name: (self._run.path / name).stat().st_size for name in RECORD_FILES}
        with self._changed:
            skipped = self._waiting.get(is_best)
            self._waiting[is_best] = _Upload(f"{BEST if is_best else 'step'}-{step:06}", step, snapshot, sizes)
            self._changed.notify()
        if skipped:
            shutil.rmtree(skipped.snapshot)

    def close(self) -> str:
        """Wait for the uploads that are left. Returns why the store lacks the newest checkpoints, or ""."""
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._thread.join()
        shutil.rmtree(self._snapshots, ignore_errors=True)
        return "; ".join(self._failures.values())

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closing)
                if not self._waiting:
                    return
                is_best = min(self._waiting)  # the one to resume from is the more urgent
                upload = self._waiting.pop(is_best)
            try:
                self._store.upload(upload.name, upload.snapshot, self._run.path, upload.record_sizes)
                self._failures.pop(is_best, None)
                if not is_best:
                    self.stored_step = upload.step
                self._store.prune(self._keep)
            except Exception as error:  # training goes on, and the next checkpoint may have more luck
                self._failures[is_best] = f"{upload.name} was not uploaded: {error_message(error)}"
                log.warning("checkpoint_store: %s", self._failures[is_best])
            shutil.rmtree(upload.snapshot, ignore_errors=True)


@asynccontextmanager
async def uploading(store: CheckpointStore, run: RunFolder, keep: int | None) -> AsyncIterator[CheckpointUploader]:
    """Run an uploader, and wait for it at the block's end. Raises RunError if the store then lacks a checkpoint."""
    uploader = CheckpointUploader(store, run, keep)
    try:
        yield uploader
    finally:
        failure = await run_shielded(asyncio.to_thread(uploader.close))
    if failure:
        raise RunError(f"checkpoint_store: {failure}. The run is whole in {run.path}, and --resume tries again")
