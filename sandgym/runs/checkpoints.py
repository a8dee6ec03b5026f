"""Checkpoint folders: writing them atomically, pruning old ones, and fetching them from disk or object storage."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Literal, get_args

from pydantic import TypeAdapter

from sandgym.errors import ConfigError, RunError, shorten_error

FORMAT_VERSION = 1
MANIFEST = "sandgym.json"

CheckpointPart = Literal["policy", "critic", "optimizer", "schedule", "random", "cursor", "islands"]


@dataclass(frozen=True)
class CurriculumState:
    """By task: the solved and the graded episodes since it was last judged, and why it is retired, oldest first."""

    counts: dict[str, tuple[int, int]] = field(default_factory=dict)
    retired: dict[str, Literal["easy", "hard"]] = field(default_factory=dict)


@dataclass(frozen=True)
class Cursor:
    """A run's position in its stream of task draws.

    Every draw before `next` has been consumed, except those `in_flight`. `tasks` is a digest of the settings that
    decide which task each draw gives.
    """

    tasks: str = ""
    next: int = 0
    in_flight: tuple[int, ...] = ()
    pass_rates: dict[str, float] = field(default_factory=dict)
    curriculum: CurriculumState = field(default_factory=CurriculumState)
    task_weights: dict[str, float] = field(default_factory=dict)  # which a callback set

    def has_consumed(self, draw: int) -> bool:
        """Return whether a resumed run must skip `draw`."""
        return draw < self.next and draw not in self.in_flight


@dataclass(frozen=True)
class Progress:
    """How far a run has got. `metrics` are those of the last update, which may not be in metrics.jsonl yet."""

    step: int = 0
    cursor: Cursor = field(default_factory=Cursor)
    metrics: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Manifest:
    """A checkpoint's table of contents: the size in bytes and the SHA-256 of each file, by its relative path."""

    format_version: int
    progress: Progress
    sizes: dict[str, int]
    digests: dict[str, str] = field(default_factory=dict)  # older checkpoints have none


def write(folder: Path, progress: Progress, fill: Callable[[Path], None]) -> None:
    """Write a checkpoint atomically: `fill` saves its files in a hidden folder, which is then renamed to `folder`.

    A checkpoint that is there already stays whole until then, under another name for the last moment.
    """
    partial = _partial_path(folder)
    previous = folder.with_name(f"{folder.name}-previous")
    try:
        partial.mkdir()
        fill(partial)
        files = {str(path.relative_to(partial)): path for path in partial.rglob("*") if path.is_file()}
        for path in files.values():  # safetensors writes with mode 0600, while the folder's mode follows the umask
            with suppress(OSError):  # some mounted object stores have no modes
                path.chmod(partial.stat().st_mode & 0o666)
        sizes = {name: path.stat().st_size for name, path in files.items()}
        digests = {name: hash_file(path) for name, path in files.items()}
        manifest = Manifest(FORMAT_VERSION, progress, sizes, digests)
        (partial / MANIFEST).write_text(_dump_manifest(manifest))
        for path in (*partial.rglob("*"), partial):
            fsync_path(path)
        if folder.exists():
            shutil.rmtree(previous, ignore_errors=True)
            folder.rename(previous)
        partial.rename(folder)
        fsync_path(folder.parent)
        shutil.rmtree(previous, ignore_errors=True)
    except OSError as error:
        raise RunError(f"cannot write {folder}: {error.strerror or error}. Earlier checkpoints are intact") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def replace_cursor(folder: Path, cursor: Cursor) -> None:
    """Store another cursor in a checkpoint, atomically."""
    manifest = read_manifest(folder)
    new_path = folder.with_name(f".{MANIFEST}.new")
    try:
        new_path.write_text(_dump_manifest(replace(manifest, progress=replace(manifest.progress, cursor=cursor))))
        fsync_path(new_path)
        new_path.replace(folder / MANIFEST)
    except OSError as error:
        new_path.unlink(missing_ok=True)
        raise RunError(f"cannot write {folder / MANIFEST}: {error.strerror or error}") from error


def _dump_manifest(manifest: Manifest) -> str:
    return json.dumps(asdict(manifest), indent=1) + "\n"


def fsync_path(path: Path) -> None:
    """Sync a file or folder to the disk, so that a power cut cannot leave a name without its contents."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def list_checkpoints(parent: Path) -> list[Path]:
    """List the checkpoints in `parent`, oldest first."""
    numbered = [path for path in parent.glob("step-*") if path.name.removeprefix("step-").isdecimal()]
    numbered.sort(key=lambda path: int(path.name.removeprefix("step-")))
    return [*numbered, *parent.glob("final")]


def prune(parent: Path, keep: int | None) -> None:
    """Remove whatever a killed save left behind, and if `keep` is set, all but that many newest checkpoints."""
    for partial in parent.glob(".*.partial"):
        shutil.rmtree(partial, ignore_errors=True)
    if keep:
        for folder in list_checkpoints(parent)[:-keep]:
            remove(folder)


def remove(folder: Path) -> None:
    """Delete a checkpoint. It is hidden first, so that a half-deleted one is never listed."""
    shutil.rmtree(folder.rename(_partial_path(folder)), ignore_errors=True)


def _partial_path(folder: Path) -> Path:
    """Return the hidden name that a checkpoint has while it is being written or deleted."""
    return folder.with_name(f".{folder.name}.partial")


def read_manifest(source: str | Path) -> Manifest:
    """Read the manifest of the checkpoint at `source`, which is a folder or a URL such as s3://bucket/folder."""
    import fsspec

    with _explain_read_errors(source):
        filesystem, root = fsspec.url_to_fs(str(source))
        manifest = json.loads(filesystem.cat_file(f"{root}/{MANIFEST}"))
        version = manifest["format_version"]
        if version != FORMAT_VERSION:
            raise ValueError(f"its format_version is {version}, and this sandgym reads {FORMAT_VERSION}")
        return TypeAdapter(Manifest).validate_python(manifest)


@contextmanager
def fetch(source: str | Path, manifest: Manifest, parts: Collection[CheckpointPart]) -> Iterator[Path]:
    """Yield a local folder that holds the files of `parts`, checked against `manifest`. Nothing else is downloaded."""
    import fsspec

    with tempfile.TemporaryDirectory(prefix="sandgym-restore-") as scratch:
        with _explain_read_errors(source):
            filesystem, root = fsspec.url_to_fs(str(source))
            is_local = "file" in filesystem.protocol
            folder = Path(root if is_local else scratch)
            for name in manifest.sizes:
                path = PurePosixPath(name)
                if path.is_absolute() or ".." in path.parts:
                    raise ValueError(f"{MANIFEST} names {name}, which is outside it")
                part = path.stem if path.parent.name == "state" else "policy"
                if part not in parts:
                    continue
                if not is_local:
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    filesystem.get_file(f"{root}/{name}", str(folder / name))
                _check_file(folder, name, manifest)
        yield folder


def check_model_weights(model: str) -> None:
    """If `model` is the folder of one of our checkpoints, raise a ConfigError unless its weights are as saved."""
    folder = Path(model)
    if not os.path.isfile(folder / MANIFEST):
        return
    manifest = read_manifest(folder)
    with _explain_read_errors(folder):
        for path in folder.glob("*.safetensors"):
            if path.name in manifest.digests:
                _check_file(folder, path.name, manifest)


@contextmanager
def suggesting_fallback(source: str | Path) -> Iterator[None]:
    """If the block cannot read the checkpoint `source`, add the last whole one of its run to the error."""
    try:
        yield
    except ConfigError as error:
        siblings = list_checkpoints(Path(source).parent)
        earlier = siblings[: siblings.index(Path(source))] if Path(source) in siblings else []
        whole = next(filter(_is_whole, reversed(earlier)), None)
        if not whole:
            raise
        raise ConfigError(
            f"{error}. The last whole checkpoint is {whole}; to resume from it, move the later ones away"
        ) from error


def _is_whole(folder: Path) -> bool:
    with suppress(ConfigError), fetch(folder, read_manifest(folder), get_args(CheckpointPart)):
        return True
    return False


def _check_file(folder: Path, name: str, manifest: Manifest) -> None:
    size = manifest.sizes[name]
    if (folder / name).stat().st_size != size:
        raise ValueError(f"{name} is not the {size} bytes that were saved; copy it again")
    if name in manifest.digests and hash_file(folder / name) != manifest.digests[name]:
        raise ValueError(f"{name} has changed since it was saved, as its SHA-256 digest shows; copy it again")


def hash_file(path: Path) -> str:
    """Compute a file's SHA-256 digest."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _explain_read_errors(source: str | Path) -> Iterator[None]:
    """Turn any failure to read `source` into a ConfigError that names it."""
    try:
        yield
    except ImportError:
        raise ConfigError(f"{source}: to read it, install sandgym[s3], sandgym[gcs] or fsspec's driver") from None
    except FileNotFoundError as error:
        raise ConfigError(f"{source} is not a whole checkpoint, as RUN/checkpoints/final is: {error}") from None
    except Exception as error:  # each file system has errors of its own
        raise ConfigError(f"cannot read the checkpoint {source}: {shorten_error(error)}") from error
