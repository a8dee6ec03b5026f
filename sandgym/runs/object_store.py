"""Files under a folder, or under an s3:// or gs:// prefix. Each appears whole or not at all."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sandgym.errors import ConfigError, StoreError
from sandgym.runs.checkpoints import fsync_path
from sandgym.utils.redaction import redact


class ObjectStore:
    """The store at `url`, which is the value of the config's `key`. Its methods block, and raise StoreError."""

    def __init__(self, url: str, key: str) -> None:
        import fsspec

        self.url = url.rstrip("/")
        try:
            # Others write there too, so no listing may be remembered.
            self._files, self._root = fsspec.url_to_fs(self.url, skip_instance_cache=True, use_listings_cache=False)
        except ImportError:
            raise ConfigError(f"{key}: to use {url}, install sandgym[s3] or sandgym[gcs]") from None
        except ValueError as error:
            raise ConfigError(f"{key}: {error}") from None
        self._is_folder = "file" in self._files.protocol

    def write(self, name: str, data: bytes) -> None:
        self._put(name, lambda path: self._files.pipe_file(path, data))

    def upload(self, name: str, source: Path) -> None:
        self._put(name, lambda path: self._files.put_file(str(source), path))

    def read(self, name: str) -> bytes | None:
        """Read a file, or return None if there is none."""
        with self._explaining_errors(name), suppress(FileNotFoundError):
            return bytes(self._files.cat_file(f"{self._root}/{name}"))
        return None

    def download(self, name: str, target: Path) -> None:
        with self._explaining_errors(name):
            target.parent.mkdir(parents=True, exist_ok=True)
            self._files.get_file(f"{self._root}/{name}", str(target))

    def list_files(self, folder: str = "") -> list[str]:
        """List the names of all files under `folder`, from the store's root."""
        with self._explaining_errors(folder), suppress(FileNotFoundError):
            return [path.removeprefix(f"{self._root}/") for path in self._files.find(f"{self._root}/{folder}")]
        return []

    def remove(self, name: str) -> None:
        with self._explaining_errors(name), suppress(FileNotFoundError):
            self._files.rm_file(f"{self._root}/{name}")

    def _put(self, name: str, write_to: Callable[[str], object]) -> None:
        with self._explaining_errors(name):
            if not self._is_folder:  # an object appears once its upload is complete
                write_to(f"{self._root}/{name}")
                return
            target = Path(self._root, name)
            partial = target.with_name(f".{secrets.token_hex(8)}.partial")
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                write_to(str(partial))
                fsync_path(partial)
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)

    @contextmanager
    def _explaining_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each file system has errors of its own
            reason = redact(" ".join(str(error).split()))[:300]
            raise StoreError(f"{self.url}/{name}: {type(error).__name__}: {reason}") from error
