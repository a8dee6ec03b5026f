"""The folders that chroots run in, and their user ids.

A root is a tree of hard links to the template, which takes a moment to make. So it is kept, and lent to one sandbox
after another, in any of this user's runs. A sandbox can add to its root, and can change nothing that was there.
"""

import asyncio
import errno
import fcntl
import itertools
import logging
import os
import pwd
import secrets
import shutil
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sandgym.errors import ProviderError
from sandgym.providers.local import host_tools
from sandgym.providers.local.chroot import template
from sandgym.providers.local.id_map import ID_COUNT, find_spare_ids
from sandgym.providers.local.launcher import Launcher
from sandgym.utils.aio import Once, run_shielded
from sandgym.utils.processes import run
from sandgym.utils.settings import cache_home

log = logging.getLogger(__name__)

TEMPLATE = "template"
MOVE_CACHE = "set XDG_CACHE_HOME to a folder on the container's own disk"
UNUSED = 0  # the group of a root that no sandbox has touched since it was wiped
SHARED_MEMORY = "dev/shm"
OWN_FOLDERS = {"tmp": 0o1777, "root": 0o755, "logs": 0o755}
WRITABLE_BY_GROUP = 0o1770  # sticky, so that the sandbox cannot rename what belongs to the real root


@dataclass(frozen=True)
class Root:
    """A root on loan. Whoever has a copy of `locks` keeps it, and its user id, from being lent again."""

    path: Path
    uid: int
    locks: tuple[int, ...]


class Roots:
    """Lends roots. The cache has a folder for each version of the host's tools, with a template and numbered roots."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._cache = cache_home() / "sandgym/chroots"
        self._prepared = Once[Path]()
        self._in_use = ExitStack()
        self._lent_numbers: set[int] = set()
        # Above the ids of sandboxes in namespaces, and in a container with few ids above those of its users.
        spare_ids = find_spare_ids()
        self._uids = spare_ids[min(ID_COUNT, len(spare_ids) // 2) : -4 : 2]

    @asynccontextmanager
    async def lend(self) -> AsyncIterator[Root]:
        """Yield a clean root with a new user id. After the block, that user has no process and no file."""
        folder = await self._prepared.get(None, self._prepare_template)
        with self._lock_free_root(folder) as (path, root_lock):
            if path.exists():
                await run_shielded(self._reclaim(path))
            else:
                await run_shielded(_link_tree(folder / TEMPLATE, path))
            uid, uid_lock = self._lock_free_uid()
            with uid_lock:
                try:
                    _give_to_user(path, uid)
                    yield Root(path, uid, (root_lock, uid_lock.fileno()))
                finally:
                    await run_shielded(self._clean(path, uid))

    async def sweep(self) -> list[str]:
        """Wipe the roots of dead runs, and remove the copies of tools that the host no longer has."""
        removed = []
        current_key = template.compute_key()
        for folder in filter(Path.is_dir, self._cache.glob("*")):
            for path in folder.glob("*[0-9]"):
                with suppress(BlockingIOError), _lock_file(path.with_suffix(".lock"), fcntl.LOCK_EX | fcntl.LOCK_NB):
                    if await self._reclaim(path):
                        removed.append(f"files in the chroot {path}")
            if folder.name != current_key:
                with suppress(BlockingIOError), _lock_file(folder.with_suffix(".lock"), fcntl.LOCK_EX | fcntl.LOCK_NB):
                    await run(["rm", "-rf", "--", str(folder)])
                    removed.append(f"the old tools in {folder}")
        return removed

    async def close(self) -> None:
        """Release the lock on the template, so that a sweep can remove it once it is out of date."""
        await self._prepared.close()
        self._prepared = Once[Path]()
        self._in_use.close()

    async def _prepare_template(self) -> Path:
        folder = self._cache / template.compute_key()
        self._cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._in_use.enter_context(_lock_file(folder.with_suffix(".lock"), fcntl.LOCK_SH))
        folder.mkdir(exist_ok=True)
        if not (folder / TEMPLATE).exists():
            log.info("copying the host's tools to %s, once", folder)
            try:
                await asyncio.to_thread(_build_template, folder / TEMPLATE)
            except OSError as error:
                raise ProviderError(f"could not copy the host's tools ({error}); {MOVE_CACHE}") from error
        if os.statvfs(folder).f_flag & (os.ST_NODEV | os.ST_NOEXEC):
            raise ProviderError(f"{folder} is mounted nodev or noexec; {MOVE_CACHE}")
        return folder

    @contextmanager
    def _lock_free_root(self, folder: Path) -> Iterator[tuple[Path, int]]:
        with ExitStack() as stack:
            for number in itertools.filterfalse(self._lent_numbers.__contains__, itertools.count()):
                with suppress(BlockingIOError):
                    lock = stack.enter_context(_lock_file(folder / f"{number}.lock", fcntl.LOCK_EX | fcntl.LOCK_NB))
                    break
            self._lent_numbers.add(number)
            stack.callback(self._lent_numbers.remove, number)
            yield folder / str(number), lock

    def _lock_free_uid(self) -> tuple[int, socket.socket]:
        """Choose a user id, and the next one for the supervisor, that no account and no other sandbox has."""
        while True:
            uid = secrets.choice(self._uids)
            if not (_has_account(uid) or _has_account(uid + 1)) and (lock := _try_to_lock_uid(uid)):
                return uid, lock

    async def _reclaim(self, path: Path) -> bool:
        """Clean a root if a killed run left it used, and return whether it was."""
        uid = path.stat().st_gid
        if uid == UNUSED:
            return False
        lock = _try_to_lock_uid(uid) if uid in self._uids else None
        if lock:
            with lock:
                await self._clean(path, uid)
        else:  # the id is another sandbox's by now
            await _wipe(path)
        return True

    async def _clean(self, path: Path, uid: int) -> None:
        await (await self._launcher.get_client()).call("kill_user", uid)  # its init has, unless that was killed
        await _wipe(path)


def _build_template(path: Path) -> None:
    with _lock_file(path.with_suffix(".lock"), fcntl.LOCK_EX):
        if not path.exists():  # otherwise another run was faster
            partial = path.with_suffix(".new")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            template.build_template(partial)
            partial.rename(path)


async def _link_tree(source: Path, path: Path) -> None:
    script = 'rm -rf "$1.new" && cp -al "$0" "$1.new" && mv "$1.new" "$1"'
    await run(["sh", "-c", script, str(source), str(path)])


def _give_to_user(path: Path, uid: int) -> None:
    """Let the user `uid` write at the top of a clean root, and give it the folders that are its own."""
    os.chown(path, 0, uid)
    (path / SHARED_MEMORY).mkdir(exist_ok=True)
    os.chown(path / SHARED_MEMORY, 0, uid)
    for folder in (path, path / SHARED_MEMORY):
        folder.chmod(WRITABLE_BY_GROUP)
    for name, mode in OWN_FOLDERS.items():
        (path / name).mkdir()
        (path / name).chmod(mode)
        os.chown(path / name, uid, uid)
    for name, text in host_tools.make_users_etc(uid).items():
        (path / "etc" / name).write_text(text)
        (path / "etc" / name).chmod(0o644)


async def _wipe(path: Path) -> None:
    """Delete all that a sandbox could have made. None of its processes may be left."""
    template_names = os.listdir(path.with_name(TEMPLATE))
    script = 'find "$0" -mindepth 1 -maxdepth 1 "$@" -exec rm -rf -- {} + && rm -rf -- "$0/dev/shm"'
    await run(["sh", "-c", script, str(path), *(word for name in template_names for word in ("!", "-name", name))])
    os.chown(path, 0, UNUSED)


def _has_account(uid: int) -> bool:
    with suppress(KeyError):
        return bool(pwd.getpwuid(uid))
    return False


def _try_to_lock_uid(uid: int) -> socket.socket | None:
    """Reserve a user id against every run on this host, whatever its cache, for as long as the socket is open."""
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0sandgym-uid-{uid}")
    except OSError as error:
        lock.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return lock


@contextmanager
def _lock_file(path: Path, kind: int) -> Iterator[int]:
    """Hold a `flock` on a file, which is created if it is missing, and yield its descriptor."""
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, kind)
        yield descriptor
    finally:
        os.close(descriptor)
