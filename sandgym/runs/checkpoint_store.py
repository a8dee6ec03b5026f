"""A run's checkpoints and records in an object store, from which another machine can resume it.

step-000010/...            a checkpoint's files, also those of `final`
step-000010/records.json   the run's config and logs at that time, as lists of pieces
step-000010/sandgym.json   written last: without it, the folder counts for nothing
best/...
records/SHA256             the pieces, so that a log that has grown is not sent again
"""

import hashlib
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from sandgym.errors import ConfigError, StoreError
from sandgym.runs.checkpoints import MANIFEST, list_checkpoints, read_manifest
from sandgym.runs.folder import LOG_FILES
from sandgym.runs.object_store import ObjectStore

RECORDS = "records.json"
RECORD_FILES = "config.yaml", *LOG_FILES
PIECE_BYTES = 16 * 2**20
BEST = "best"


class CheckpointStore:
    """Its methods block, and raise StoreError."""

    def __init__(self, url: str) -> None:
        self._store = ObjectStore(url, "checkpoint_store")
        self.url = self._store.url

    def prepare_folder(self, out: Path | None, *, resume: bool) -> None:
        """Check that the store is this run's. If `out` is to be resumed and holds no run, download the newest there."""
        try:
            newest = max(self._list_whole_steps(), default=None)
            self._store.write("records/.writable", b"")  # so that wrong credentials show before any step
            if newest is None:
                return
            if not (resume and out):
                raise ConfigError(
                    f"checkpoint_store: {self.url} holds a run; choose another, or give --out and --resume"
                )
            if not (out.exists() and any(out.iterdir())):
                self._download_run(newest, out)
            saved = list_checkpoints(out / "checkpoints")
            if not saved or read_manifest(saved[-1]).progress.step < newest:
                raise ConfigError(f"checkpoint_store: {self.url} is at step {newest}, ahead of {out}; use a new --out")
        except StoreError as error:
            raise ConfigError(f"checkpoint_store: {error}") from error

    def upload(self, name: str, checkpoint: Path, run: Path, record_sizes: Mapping[str, int]) -> None:
        """Store a checkpoint as `name`, with so many bytes of each of the run's records. Only changes are sent."""
        digests = read_manifest(checkpoint).digests
        earlier = self._store.read(f"{name}/{MANIFEST}")
        stored_digests = json.loads(earlier)["digests"] if earlier else {}
        changed = [
            file for file in read_manifest(checkpoint).sizes if stored_digests.get(file, "") != digests.get(file)
        ]
        if stored_digests.keys() & set(changed):
            self._store.remove(f"{name}/{MANIFEST}")
        for file in changed:
            self._store.upload(f"{name}/{file}", checkpoint / file)
        if name != BEST:
            stored_pieces = set(self._store.list_files("records"))
            pieces = {
                file: list(self._upload_pieces(run / file, size, stored_pieces)) for file, size in record_sizes.items()
            }
            self._store.write(f"{name}/{RECORDS}", json.dumps(pieces).encode())
        self._store.upload(f"{name}/{MANIFEST}", checkpoint / MANIFEST)

    def prune(self, keep: int | None) -> None:
        """Remove all but the newest `keep` whole checkpoints, what broken uploads left, and pieces that none needs."""
        kept = [f"step-{step:06}" for step in sorted(self._list_whole_steps())[-(keep or 0) :]]
        needed = set()
        for name in kept:
            pieces = json.loads(self._store.read(f"{name}/{RECORDS}") or b"{}")
            needed |= {piece for file_pieces in pieces.values() for piece in file_pieces}
        for file in sorted(self._store.list_files(), key=lambda file: not file.endswith(f"/{MANIFEST}")):
            folder = file.partition("/")[0]
            is_old_checkpoint = re.fullmatch(r"step-\d+", folder) and folder not in kept
            if is_old_checkpoint or (re.fullmatch(r"records/[0-9a-f]{64}", file) and file not in needed):
                self._store.remove(file)

    def _list_whole_steps(self) -> list[int]:
        matches = (re.fullmatch(rf"step-(\d+)/{MANIFEST}", file) for file in self._store.list_files())
        return [int(match[1]) for match in matches if match]

    def _upload_pieces(self, path: Path, size: int, stored_pieces: set[str]) -> Iterator[str]:
        with path.open("rb") as file:
            for start in range(0, size, PIECE_BYTES):
                data = file.read(min(PIECE_BYTES, size - start))
                name = f"records/{hashlib.sha256(data).hexdigest()}"
                if name not in stored_pieces:
                    self._store.write(name, data)
                yield name

    def _download_run(self, step: int, out: Path) -> None:
        """Make the run folder `out`, whole or not at all. A checkpoint's files are checked as they load."""
        name = f"step-{step:06}"
        try:
            out.absolute().parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".download-", dir=out.absolute().parent) as scratch:
                staged = Path(scratch, "run")
                for checkpoint in (name, BEST):
                    self._download_checkpoint(checkpoint, staged / "checkpoints" / checkpoint)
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
        manifest = self._store.read(f"{name}/{MANIFEST}")
        for file in [*json.loads(manifest)["sizes"], MANIFEST] if manifest else ():
            if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
                raise ValueError(f"its manifest names {file}, which is outside it")
            self._store.download(f"{name}/{file}", target / file)

    def _read_piece(self, name: str) -> bytes:
        data = self._store.read(name)
        if data is None or f"records/{hashlib.sha256(data).hexdigest()}" != name:
            raise ValueError(f"{name} is missing, or has changed")
        return data
