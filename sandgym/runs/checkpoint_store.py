"""A run's checkpoints and records in an object store, from which another machine can resume it.

owner.json                 the id of the run that writes here, which its folder has too
step-000010/...            a checkpoint's files, also those of `final`
step-000010/records.json   the run's config and logs at that time, as lists of pieces
step-000010/sandgym.json   written last: without it, the folder counts for nothing
best-000005/...            the best checkpoint, by its step
records/SHA256             the pieces, so that a log that has grown is not sent again
"""

import hashlib
import json
import re
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from sandgym.errors import ConfigError, StoreError
from sandgym.runs.checkpoints import MANIFEST, list_checkpoints, read_manifest
from sandgym.runs.folder import TRAINING_LOG_FILES
from sandgym.runs.object_store import ObjectStore

RECORDS = "records.json"
RECORD_FILES = "config.yaml", *TRAINING_LOG_FILES
PIECE_BYTES = 16 * 2**20
BEST = "best"
OWNER = "owner.json"
RUN_ID = ".run-id"


class CheckpointStore:
    """Uploads, prunes and downloads one run's checkpoints at `url`. Its methods block, and raise StoreError."""

    def __init__(self, url: str, island: int | None) -> None:
        self._store = ObjectStore(url, "checkpoint_store")
        self.url = self._store.url
        self._island = island
        self._run_id = secrets.token_hex(8)

    def prepare_folder(self, out: Path | None, *, resume: bool) -> None:
        """Check that the store is this run's. If `out` is to be resumed and holds no run, download the newest there."""
        try:
            owner = self._read_owner()
            if owner and owner["island"] != self._island:
                raise ConfigError(f"checkpoint_store: {self.url} is another run's or island's; each needs its own")
            newest = max(self._list_whole_steps("step"), default=None)
            if newest is not None:
                self._check_resume(out if resume else None, newest, owner.get("run", ""))
            if out and (out / RUN_ID).exists():
                self._run_id = (out / RUN_ID).read_text()
            # This also shows wrong credentials before any step.
            self._store.write(OWNER, json.dumps({"run": self._run_id, "island": self._island}).encode())
        except StoreError as error:
            raise ConfigError(f"checkpoint_store: {error}") from error

    def mark_folder(self, run: Path) -> None:
        """Give the run folder the id that the store has."""
        (run / RUN_ID).write_text(self._run_id)

    def upload(self, name: str, checkpoint: Path, run: Path, record_sizes: Mapping[str, int]) -> None:
        """Store a checkpoint as `name`, with so many bytes of each of the run's records. Only changes are sent."""
        if self._read_owner().get("run") != self._run_id:
            raise StoreError(f"another run has taken {self.url}")
        manifest = read_manifest(checkpoint)
        earlier = self._store.read(f"{name}/{MANIFEST}")
        stored_digests = json.loads(earlier)["digests"] if earlier else {}
        changed = [file for file in manifest.sizes if stored_digests.get(file, "") != manifest.digests.get(file)]
        if stored_digests.keys() & set(changed):
            self._store.remove(f"{name}/{MANIFEST}")
        for file in changed:
            self._store.upload(f"{name}/{file}", checkpoint / file)
        if not name.startswith(BEST):
            stored_pieces = set(self._store.list_files("records"))
            pieces = {
                file: list(self._upload_pieces(run / file, size, stored_pieces)) for file, size in record_sizes.items()
            }
            self._store.write(f"{name}/{RECORDS}", json.dumps(pieces).encode())
        self._store.upload(f"{name}/{MANIFEST}", checkpoint / MANIFEST)
        if name.startswith(BEST):
            self._remove(lambda file: bool(re.match(rf"{BEST}-\d+/", file)) and not file.startswith(f"{name}/"))

    def prune(self, keep: int | None) -> None:
        """Remove all but the newest `keep` whole checkpoints, what broken uploads left, and pieces that none needs."""
        kept = [f"step-{step:06}" for step in sorted(self._list_whole_steps("step"))[-(keep or 0) :]]
        needed = set()
        for name in kept:
            pieces = json.loads(self._store.read(f"{name}/{RECORDS}") or b"{}")
            needed |= {piece for file_pieces in pieces.values() for piece in file_pieces}
        self._remove(lambda file: bool(re.match(r"step-\d+/", file)) and file.partition("/")[0] not in kept)
        self._remove(lambda file: bool(re.fullmatch(r"records/[0-9a-f]{64}", file)) and file not in needed)

    def _remove(self, is_unwanted: Callable[[str], bool]) -> None:
        """Remove files, manifests first, so that no checkpoint that lacks one counts as whole."""
        for file in sorted(filter(is_unwanted, self._store.list_files()), key=lambda file: not file.endswith(MANIFEST)):
            self._store.remove(file)

    def _check_resume(self, out: Path | None, newest: int, run_id: str) -> None:
        if not out:
            raise ConfigError(f"checkpoint_store: {self.url} holds a run; choose another, or give --out and --resume")
        if not (out.exists() and any(out.iterdir())):
            self._download_run(newest, run_id, out)
        if not (out / RUN_ID).exists() or (out / RUN_ID).read_text() != run_id:
            raise ConfigError(f"checkpoint_store: {self.url} holds another run than {out} does")
        saved = list_checkpoints(out / "checkpoints")
        if not saved or read_manifest(saved[-1]).progress.step < newest:
            raise ConfigError(f"checkpoint_store: {self.url} is at step {newest}, ahead of {out}; use a new --out")

    def _read_owner(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._store.read(OWNER) or b"{}"))
        except (TypeError, ValueError):
            raise StoreError(f"{self.url}/{OWNER} is damaged") from None

    def _list_whole_steps(self, prefix: str) -> list[int]:
        matches = (re.fullmatch(rf"{prefix}-(\d+)/{MANIFEST}", file) for file in self._store.list_files())
        return [int(match[1]) for match in matches if match]

    def _upload_pieces(self, path: Path, size: int, stored_pieces: set[str]) -> Iterator[str]:
        with path.open("rb") as file:
            for start in range(0, size, PIECE_BYTES):
                data = file.read(min(PIECE_BYTES, size - start))
                name = f"records/{hashlib.sha256(data).hexdigest()}"
                if name not in stored_pieces:
                    self._store.write(name, data)
                yield name

    def _download_run(self, step: int, run_id: str, out: Path) -> None:
        """Make the run folder `out`, whole or not at all. A checkpoint's files are checked as they load."""
        name = f"step-{step:06}"
        try:
            out.absolute().parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".download-", dir=out.absolute().parent) as scratch:
                staged = Path(scratch, "run")
                self._download_checkpoint(name, staged / "checkpoints" / name)
                for best_step in sorted(self._list_whole_steps(BEST))[-1:]:
                    self._download_checkpoint(f"{BEST}-{best_step:06}", staged / "checkpoints" / BEST)
                (staged / RUN_ID).write_text(run_id)
                pieces = json.loads(self._store.read(f"{name}/{RECORDS}") or b"{}")
                for file in RECORD_FILES:
                    with (staged / file).open("wb") as record:
                        record.writelines(map(self._read_piece, pieces[file]))
                staged.rename(out)
        except OSError as error:
            raise ConfigError(f"--out: cannot make {out}: {error.strerror}") from None
        except (LookupError, TypeError, ValueError) as error:
            raise StoreError(f"{self.url}/{name} is damaged: {error}") from None

    def _download_checkpoint(self, name: str, target: Path) -> None:
        manifest = json.loads(self._store.read(f"{name}/{MANIFEST}") or b"")
        for file in [*manifest["sizes"], MANIFEST]:
            if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
                raise ValueError(f"its manifest names {file}, which is outside it")
            self._store.download(f"{name}/{file}", target / file)

    def _read_piece(self, name: str) -> bytes:
        data = self._store.read(name)
        if data is None or f"records/{hashlib.sha256(data).hexdigest()}" != name:
            raise ValueError(f"{name} is missing, or has changed")
        return data
