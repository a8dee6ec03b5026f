"""The run folder: config.yaml, episodes.jsonl, metrics.jsonl and checkpoints/."""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter

from sandgym.errors import ConfigError, RunError
from sandgym.records import Episode
from sandgym.settings import read_yaml

FORMAT_VERSION = 1
SECRET = re.compile(r"(^|[_-])(api_?key|key|token|secret|password|credentials|authorization)$", re.IGNORECASE)


def episode_json(episode: Episode) -> str:
    # Records hold only plain values, so this skips the deep copy that `asdict` would make of every token.
    return json.dumps(episode, default=lambda record: {name: getattr(record, name) for name in record.__slots__})


def without_secrets(config: Mapping[str, Any]) -> dict[str, Any]:
    """Plug-ins take any options, so a secret is known only by its name."""
    return {
        key: without_secrets(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if not (isinstance(value, str) and SECRET.search(str(key)))
    }


def check_unused(out: Path | None) -> None:
    if out and out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise ConfigError(f"--out: {out} exists, and a run never overwrites; choose a new folder")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @staticmethod
    def create(out: Path | None, config: Mapping[str, Any]) -> "RunFolder":
        """With no `out`, a new folder under ./runs."""
        check_unused(out)
        try:
            path = out or _new_folder(Path("runs"))
            (path / "checkpoints").mkdir(parents=True)
            with (path / "config.yaml").open("x", encoding="utf-8") as file:
                stored = {**without_secrets(config), "format_version": FORMAT_VERSION}
                yaml.safe_dump(stored, file, sort_keys=False, allow_unicode=True)
            (path / "episodes.jsonl").touch()
            (path / "metrics.jsonl").touch()
        except OSError as error:
            raise ConfigError(f"--out: cannot make {error.filename}: {error.strerror}") from None
        return RunFolder(path)

    @staticmethod
    def open(path: str | Path) -> "RunFolder":
        version = read_yaml(Path(path) / "config.yaml").get("format_version")
        if version != FORMAT_VERSION:
            raise ConfigError(f"{path}: its format_version is {version}, and this sandgym reads {FORMAT_VERSION}")
        return RunFolder(Path(path))

    def checkpoint(self, step: int | None = None) -> Path:
        """The folder of the model after `step` updates, or of the final one."""
        return self.path / "checkpoints" / ("final" if step is None else f"step-{step:06}")

    def add_episode(self, episode: Episode) -> None:
        self._append("episodes.jsonl", episode_json(episode))

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        self._append("metrics.jsonl", json.dumps(metrics))

    def episodes(self) -> Iterator[Episode]:
        return map(TypeAdapter(Episode).validate_json, self._lines("episodes.jsonl"))

    def metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._lines("metrics.jsonl")]

    def _append(self, name: str, line: str) -> None:
        path, size = self.path / name, None
        try:
            size = path.stat().st_size
            with path.open("a") as file:
                file.write(line + "\n")
        except OSError as error:
            if size is not None:
                os.truncate(path, size)  # a full disk must not leave half a record
            raise RunError(f"cannot write {path}: {error.strerror}") from error

    def _lines(self, name: str) -> Iterator[str]:
        with (self.path / name).open() as file:
            yield from (line for line in file if line.endswith("\n"))  # a crash can cut the last one short


def _new_folder(parent: Path) -> Path:
    name = time.strftime("%Y%m%d-%H%M%S")
    for number in count(1):
        path = parent / (name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path
