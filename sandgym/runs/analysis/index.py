"""A SQLite index of a run's episodes, brought up to date as the run grows."""

import hashlib
import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal

from pydantic import TypeAdapter, ValidationError

from sandgym.errors import ConfigError
from sandgym.records import BatchRecord, Episode
from sandgym.runs.analysis.episode_row import PHASES, EpisodeRow, extract_search_text, summarize_episode
from sandgym.runs.analysis.filters import build_condition
from sandgym.runs.folder import RunFolder, describe_damaged_line, episode_from_json
from sandgym.utils.settings import cache_home

SCHEMA_VERSION = 5
# `start` is the byte offset of an episode's line. `progress` has the offset up to which each log is indexed, the number
# of lines before that, and its fingerprint there.
SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS episodes (start INTEGER PRIMARY KEY, {", ".join((*EpisodeRow._fields, *PHASES))});
    CREATE INDEX IF NOT EXISTS by_id ON episodes (id);
    CREATE INDEX IF NOT EXISTS by_group ON episodes (grp);
    CREATE INDEX IF NOT EXISTS by_step ON episodes (step);
    CREATE TABLE IF NOT EXISTS texts (start INTEGER PRIMARY KEY, text);
    CREATE TABLE IF NOT EXISTS batches (step INTEGER PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS damaged (log, line);
    CREATE TABLE IF NOT EXISTS progress (log PRIMARY KEY, end, lines, fingerprint);
"""
TABLES = "episodes", "texts", "batches", "damaged", "progress"

Rows = list[dict[str, Any]]


class EpisodeIndex:
    """Finds a run's episodes without reading all of episodes.jsonl. It is thread-safe.

    It is kept in the user's cache. One that is `temporary` leaves no file, and cannot search in text.
    """

    def __init__(self, folder: RunFolder, *, is_training_run: bool, temporary: bool = False) -> None:
        self._folder = folder
        self._is_training_run = is_training_run
        self._keeps_text = not temporary
        self._lock = threading.RLock()
        self._parse_batch = TypeAdapter(BatchRecord).validate_json
        self._db = _connect("") if temporary else _connect_cached(folder.path)

    def close(self) -> None:
        """Close the database."""
        self._db.close()

    def update(self) -> str:
        """Index the logs' new complete lines, and return a fingerprint that changes when they do."""
        with self._lock, self._db, self._open("episodes.jsonl") as episodes, self._open("batches.jsonl") as batches:
            self._db.execute("BEGIN IMMEDIATE")
            if self._is_rewritten("episodes.jsonl", episodes) or self._is_rewritten("batches.jsonl", batches):
                for table in TABLES:
                    self._db.execute(f"DELETE FROM {table}")
            changes_before = self._db.total_changes
            # A batch is written after its episodes, so all those of the batches so far are about to be indexed.
            batches_size = os.fstat(batches.fileno()).st_size
            self._index_lines("episodes.jsonl", episodes, os.fstat(episodes.fileno()).st_size, self._add_episode)
            self._index_lines("batches.jsonl", batches, batches_size, self._add_batch)
            if self._db.total_changes != changes_before:
                self._db.execute("UPDATE episodes SET step = NULL WHERE trained IS NULL AND step IN batches")
            return " ".join(row["fingerprint"] for row in self.query("SELECT fingerprint FROM progress ORDER BY log"))

    def describe_damage(self) -> list[str]:
        """Name the first damaged line of each log. The index goes on without those."""
        rows = self.query("SELECT log, min(line) AS line FROM damaged GROUP BY log")
        return [describe_damaged_line(self._folder.path / row["log"], row["line"]) for row in rows]

    def query(self, sql: str, values: Mapping[str, Any] | Sequence[Any] = ()) -> Rows:
        """Run a SQL query, and return its rows as dicts."""
        with self._lock:
            return [dict(row) for row in self._db.execute(sql, values)]

    def search(self, filters: Mapping[str, str], skip: int, count: int) -> tuple[int, Rows]:
        """Return how many episodes match `filters`, and the rows of one page of them, newest first."""
        condition, values = build_condition(filters)
        tables = "episodes JOIN texts USING (start)" if filters.get("text") else "episodes"
        [total] = self.query(f"SELECT count(*) AS n FROM {tables} WHERE {condition}", values)
        page = f"SELECT episodes.* FROM {tables} WHERE {condition} ORDER BY start DESC LIMIT ? OFFSET ?"
        return total["n"], self.query(page, [*values, count, skip])

    def read_episodes(self, column: Literal["id", "grp"], value: str) -> list[tuple[dict[str, Any], Episode]]:
        """Read the episodes that have an id, or are in a group, each with its row. They are in the log's order."""
        with self._lock, self._open("episodes.jsonl") as log:
            self.update()
            episodes = []
            for row in self.query(f"SELECT * FROM episodes WHERE {column} = ? ORDER BY start", [value]):
                log.seek(row["start"])
                episodes.append((row, episode_from_json(log.readline())))
        return episodes

    def _is_rewritten(self, name: str, log: IO[bytes]) -> bool:
        """Return whether the part of a log that is indexed has changed, as it does when a run is resumed."""
        rows = self.query("SELECT end, fingerprint FROM progress WHERE log = ?", [name])
        return any(row["fingerprint"] != _fingerprint(log, row["end"]) for row in rows)

    def _index_lines(self, name: str, log: IO[bytes], size: int, add: Callable[[int, bytes], None]) -> None:
        """Call `add` with the offset and the bytes of each new line in the first `size` bytes of a log."""
        start, number = self._db.execute("SELECT end, lines FROM progress WHERE log = ?", [name]).fetchone() or (0, 0)
        offset = log.seek(start)
        while (line := log.readline()).endswith(b"\n") and offset + len(line) <= size:
            number += 1
            try:
                if not line.isspace():
                    add(offset, line)
            except (ValidationError, OverflowError):  # one damaged line must not hide the rest
                self._db.execute("INSERT INTO damaged VALUES (?, ?)", (name, number))
            offset += len(line)
        if offset > start:
            self._db.execute(
                "REPLACE INTO progress VALUES (?, ?, ?, ?)", (name, offset, number, _fingerprint(log, offset))
            )

    def _add_episode(self, offset: int, line: bytes) -> None:
        episode = episode_from_json(line)
        row = summarize_episode(episode, is_for_training=self._is_training_run and episode.split == "train")
        values = offset, *row, *(episode.timings.get(phase, 0) for phase in PHASES)
        self._db.execute(f"INSERT INTO episodes VALUES ({', '.join('?' * len(values))})", values)
        if self._keeps_text:
            self._db.execute("INSERT INTO texts VALUES (?, ?)", (offset, extract_search_text(episode)))

    def _add_batch(self, _offset: int, line: bytes) -> None:
        batch = self._parse_batch(line)
        self._db.execute("REPLACE INTO batches VALUES (?)", [batch.step])
        steps_and_groups = [(batch.step, group) for group in batch.groups]
        self._db.executemany("UPDATE episodes SET step = ?, trained = 0 WHERE grp = ?", steps_and_groups)
        self._db.executemany("UPDATE episodes SET trained = 1 WHERE id = ?", zip(batch.trained))

    @contextmanager
    def _open(self, name: str) -> Iterator[IO[bytes]]:
        """Open a log. If it does not exist, it reads as empty."""
        path = self._folder.path / name
        try:
            with open(path if path.exists() else os.devnull, "rb") as log:
                yield log
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}") from None


def _connect_cached(run: Path) -> sqlite3.Connection:
    path_digest = hashlib.sha256(os.fsencode(run.resolve())).hexdigest()[:24]
    cache = cache_home() / "sandgym/indexes"
    with suppress(OSError, sqlite3.Error):  # a temporary database works too
        cache.mkdir(0o700, parents=True, exist_ok=True)
        return _connect(cache / f"{path_digest}-{SCHEMA_VERSION}.sqlite")
    return _connect("")


def _connect(path: Path | str) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=600, check_same_thread=False, isolation_level=None)
    db.row_factory = sqlite3.Row
    db.executescript(SCHEMA)
    return db


def _fingerprint(log: IO[bytes], end: int) -> str:
    """Identify the first `end` bytes of a file cheaply: by its inode, and a hash of the last 4 kB of them."""
    start = max(0, end - 4096)
    log.seek(start)
    digest = hashlib.sha256(log.read(end - start)).hexdigest()[:16]
    return f"{os.fstat(log.fileno()).st_ino}-{end}-{digest}"
