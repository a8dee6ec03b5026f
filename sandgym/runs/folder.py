"""The run folder: config.yaml, episodes.jsonl, metrics.jsonl, batches.jsonl and checkpoints/."""

import fcntl
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter

from sandgym.errors import ConfigError, RunError
from sandgym.records import BatchRecord, Episode
from sandgym.runs import checkpoints
from sandgym.utils.redaction import known_secrets, redact, strip_secrets
from sandgym.utils.text import MAX_TEXT_BYTES
from sandgym.utils.yaml import MAX_VALUES, count_values, read_yaml

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
LOG_FILES = "episodes.jsonl", "metrics.jsonl"
TRAINING_LOG_FILES = *LOG_FILES, "batches.jsonl"
# Matches an escaped backslash, a surrogate pair, or as group 1 a lone surrogate, which strict JSON readers refuse.
SURROGATE_ESCAPE = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)")
PLUGIN_KEYS = "agent", "provider", "rewards", "callbacks"  # they take any options, and so may hold secrets
# Most records lack these, and they are then left out.
OPTIONAL_FIELDS = "extra", "usage", "cut", "teacher_logprobs", "step_starts", "turn_rewards"
IDENTIFYING_FIELDS = "id", "task", "kind", "group"

T = TypeVar("T")


def episode_to_json(episode: Episode) -> str:
    """Serialise an episode as one line of JSON, with known secrets masked, and U+FFFD for each lone surrogate."""
    line = json.dumps(episode, default=_list_fields)
    if any(json.dumps(secret)[1:-1] in line for secret in known_secrets()):
        fields = json.loads(line)
        line = json.dumps(redact(fields) | {name: fields[name] for name in IDENTIFYING_FIELDS})
    if "\\ud" not in line:
        return line
    return SURROGATE_ESCAPE.sub(lambda match: r"\ufffd" if match[1] else match[0], line)


def episode_from_json(line: bytes) -> Episode:
    """Parse a line that `episode_to_json` wrote. Raises pydantic's ValidationError if it is damaged."""
    return _make_episode_parser().validate_json(line)


@cache
def _make_episode_parser() -> TypeAdapter[Episode]:
    return TypeAdapter(Episode)


def _list_fields(record: Any) -> dict[str, Any]:
    """Return a record's fields, without the deep copy that `asdict` would make of every token."""
    fields = {name: getattr(record, name) for name in record.__slots__}
    return {name: value for name, value in fields.items() if value or name not in OPTIONAL_FIELDS}


def append_line(path: Path, line: str) -> None:
    """Append a line to a file. If that fails, the file is left as it was."""
    size_before = None
    try:
        with path.open("a") as file:
            size_before = file.tell()
            file.write(line + "\n")
    except OSError as error:
        if size_before is not None:
            os.truncate(path, size_before)  # a full disk must not leave half a record
        raise RunError(f"cannot write {path}: {error.strerror}") from error


def remove_secrets(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` without its plug-ins' secrets. Our own keys hold none."""
    return {key: strip_secrets(value) if key in PLUGIN_KEYS else value for key, value in config.items()}


def describe_damaged_line(path: Path, number: int) -> str:
    """Say that a line of a log cannot be read, and what to do."""
    return f"{path}: line {number} is damaged; restore the file, or delete that line to go on without it"


def check_out_is_unused(out: Path | None, workaround: str = "choose a new folder") -> None:
    """Raise a ConfigError that suggests `workaround` if `out` exists and is not an empty folder."""
    if not out or not out.exists():
        return
    # A run that was killed as it started may have left a half-written config.
    is_empty = out.is_dir() and all(path.match(".config.yaml.new") for path in out.iterdir())
    if not is_empty:
        raise ConfigError(f"--out: {out} exists, and a run never overwrites; {workaround}")


@dataclass(frozen=True)
class RunFolder:
    """The folder in which a run stores its config, episodes, metrics and checkpoints."""

    path: Path

    @staticmethod
    @contextmanager
    def create(out: Path | None, config: Mapping[str, Any], command: str) -> Iterator["RunFolder"]:
        """Create a run folder, and hold its lock while the block runs. With no `out`, it is under ./runs."""
        config_text = _dump_config(config, command)  # which refuses one that is too large, before anything is made
        _warn_of_secrets(config)
        try:
            folder = RunFolder(out or _make_timestamped_folder(Path("runs")))
            folder.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"--out: cannot make {error.filename}: {error.strerror}") from None
        with folder.lock():
            check_out_is_unused(folder.path)
            folder._store_config(config_text, command)
            yield folder

    @staticmethod
    def open(path: str | Path) -> "RunFolder":
        """Open an existing run folder. Raise a ConfigError if this sandgym cannot read its format."""
        folder = RunFolder(Path(path))
        version = folder.read_config().get("format_version")
        if version != FORMAT_VERSION:
            raise ConfigError(f"{path}: its format_version is {version}, and this sandgym reads {FORMAT_VERSION}")
        return folder

    @property
    def config_path(self) -> Path:
        """The path of the run's config.yaml."""
        return self.path / "config.yaml"

    def read_config(self) -> dict[str, Any]:
        """Read the stored config as plain data. It is not validated, and no code that it names is imported."""
        return read_yaml(self.config_path)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the folder's lock, which allows one writer at a time and dies with its process."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            with suppress(OSError):  # some network file systems have no locks
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise ConfigError(f"--out: a run is still going on in {self.path}") from None
            yield
        finally:
            os.close(descriptor)

    def write_config(self, config: Mapping[str, Any], command: str) -> None:
        """Store `config` and the `command` that runs it, and create any missing logs and the checkpoints folder."""
        self._store_config(_dump_config(config, command), command)

    def _store_config(self, text: bytes, command: str) -> None:
        with self._replace_atomically("config.yaml") as new_path:
            new_path.write_bytes(text)
        (self.path / "checkpoints").mkdir(exist_ok=True)
        for name in TRAINING_LOG_FILES if command == "train" else LOG_FILES:
            (self.path / name).touch()

    def checkpoint(self, step: int | None = None) -> Path:
        """Return the folder of the model after `step` updates, or of the final one."""
        final = self.path / "checkpoints/final"
        if step is None or (final.exists() and checkpoints.read_manifest(final).progress.step == step):
            return final
        return final.with_name(f"step-{step:06}")

    @property
    def best_checkpoint(self) -> Path:
        """The folder of the model that `keep_best` keeps."""
        return self.path / "checkpoints/best"

    def audit_path(self, step: int) -> Path:
        """Return the file of the gradient that made step `step`."""
        return self.path / f"gradients/step-{step:06}.safetensors"

    def add_episode(self, episode: Episode) -> None:
        """Append an episode to episodes.jsonl."""
        append_line(self.path / "episodes.jsonl", episode_to_json(episode))

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Append a line to metrics.jsonl."""
        append_line(self.path / "metrics.jsonl", json.dumps(metrics))

    def add_batch(self, batch: BatchRecord) -> None:
        """Append a line to batches.jsonl."""
        append_line(self.path / "batches.jsonl", json.dumps(batch, default=_list_fields))

    def episodes(self) -> Iterator[Episode]:
        """Read the episodes one at a time, in the order that they were recorded."""
        return (episode for _, episode in self.locate_episodes())

    def locate_episodes(self) -> Iterator[tuple[int, Episode]]:
        """Read the episodes, each with the offset at which `read_episode` finds it again."""
        return ((offset, episode) for offset, _, episode in self._read_log("episodes.jsonl", episode_from_json))

    def read_episode(self, offset: int) -> Episode:
        """Read the episode whose line begins at `offset`."""
        try:
            with (self.path / "episodes.jsonl").open("rb") as file:
                file.seek(offset)
                return episode_from_json(file.readline())
        except (OSError, ValueError):
            raise RunError(f"the episodes in {self.path} have changed since this run read them") from None

    def metrics(self) -> list[dict[str, Any]]:
        """Read every line of metrics, oldest first."""
        return [metrics for _, _, metrics in self._read_log("metrics.jsonl", _parse_record)]

    def read_undamaged_metrics(self) -> tuple[list[dict[str, Any]], list[str]]:
        """Read the lines of metrics that can be read, and describe each that cannot."""
        damage: list[str] = []
        return [metrics for _, _, metrics in self._read_log("metrics.jsonl", _parse_record, damage)], damage

    def archive_lines(self, name: str, keep: Callable[[dict[str, Any]], bool]) -> None:
        """Move the lines of the log `name` that `keep` rejects to the file of that name under undone/."""
        for _ in self._read_log(name, _parse_record):  # a damaged line must stop this before anything has moved
            pass
        with self._replace_atomically(name) as new_path, new_path.open("wb") as kept:
            for _, line, record in self._read_log(name, _parse_record):
                if keep(record):
                    kept.write(line)
                else:
                    (self.path / "undone").mkdir(exist_ok=True)
                    with (self.path / "undone" / name).open("ab") as archive:
                        archive.write(line)

    @contextmanager
    def _replace_atomically(self, name: str) -> Iterator[Path]:
        """Yield a temporary path to write, which then takes the place of the file `name`."""
        new_path = self.path / f".{name}.new"
        try:
            yield new_path
            checkpoints.fsync_path(new_path)
            new_path.replace(self.path / name)
        except OSError as error:
            new_path.unlink(missing_ok=True)
            raise RunError(f"cannot write {self.path / name}: {error.strerror}") from error

    def _read_log(
        self, name: str, parse: Callable[[bytes], T], damage: list[str] | None = None
    ) -> Iterator[tuple[int, bytes, T]]:
        """Yield the offset of each line of a log, the line, and what `parse` makes of it.

        A damaged line raises ConfigError, unless there is a list of `damage` to add it to.
        """
        # A crash can come before the file is made, or cut its last line short.
        with suppress(FileNotFoundError), (self.path / name).open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.isspace() or not line.endswith(b"\n"):
                    continue
                try:
                    record = parse(line)
                except (ValueError, RecursionError):
                    if damage is None:
                        raise ConfigError(describe_damaged_line(self.path / name, number)) from None
                    damage.append(describe_damaged_line(self.path / name, number))
                    continue
                yield file.tell() - len(line), line, record


def _warn_of_secrets(config: Mapping[str, Any]) -> None:
    """Say that the stored config is not whole, as an ordinary option may have been taken for a secret."""
    keys = [key for key, stored in remove_secrets(config).items() if key in PLUGIN_KEYS and stored != config[key]]
    if keys:
        log.warning(
            "%s: options named like secrets, such as key or token, are left out of config.yaml; "
            "give them again to repeat or resume this run",
            " and ".join(keys),
        )


def _parse_record(line: bytes) -> dict[str, Any]:
    record = json.loads(line)
    if not (isinstance(record, dict) and "step" in record):
        raise ValueError("each record of every log has a step")
    return record


def _dump_config(config: Mapping[str, Any], command: str) -> bytes:
    """Serialise a config for its run folder. Raises ConfigError if it would be too large to read back."""
    stored = {**remove_secrets(config), "format_version": FORMAT_VERSION, "made_by": command}
    text = yaml.safe_dump(stored, sort_keys=False, allow_unicode=True)
    if len(text.encode()) > MAX_TEXT_BYTES or count_values(text) > MAX_VALUES:
        raise ConfigError(
            f"the config, with any script, is over the limit of {MAX_TEXT_BYTES // 2**20} MB or {MAX_VALUES:,} values "
            "as YAML; put large data among the task's files"
        )
    return text.encode()


def _make_timestamped_folder(parent: Path) -> Path:
    name = time.strftime("%Y%m%d-%H%M%S")
    for number in count(1):
        path = parent / (name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path
