"""Chooses the host's user and group ids that a sandbox's ids stand for. Its root is never the real one."""

import os
import pwd
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sandgym.utils.processes import run

# Ids that own nothing on any host. As the real root, a sandbox could chmod the host's /dev/null with no capability.
FIRST_ID = 2_000_000_000
ID_COUNT = 65536

Range = tuple[int, int, int]
"""A line of a uid_map: the first id inside, the first id outside, and how many."""


@dataclass(frozen=True)
class IdMap:
    """The ids of a user namespace. With `needs_helper`, only the setuid program `newuidmap` may write them."""

    uids: tuple[Range, ...]
    gids: tuple[Range, ...]
    needs_helper: bool = False

    @property
    def count(self) -> int:
        """How many users, and groups, a sandbox has."""
        return min(sum(count for _, _, count in ranges) for ranges in (self.uids, self.gids))

    @property
    def root_ids(self) -> tuple[int, int]:
        """The host's user and group that are a sandbox's root."""
        return self.uids[0][1], self.gids[0][1]

    @property
    def identity(self) -> str:
        """The uid_map, and gid_map, of a nested namespace with the same ids. No line may span two of ours."""
        return "".join(f"{first} {first} {min(count, self.count - first)}\n" for first, _, count in self.uids)

    async def write(self, pid: int) -> None:
        """Give these ids to the new user namespace of process `pid`."""
        if self.count == 1:
            Path(f"/proc/{pid}/setgroups").write_text("deny")
        for kind, ranges in (("uid", self.uids), ("gid", self.gids)):
            if self.needs_helper:
                await run([f"new{kind}map", str(pid), *(str(number) for line in ranges for number in line)])
            else:
                Path(f"/proc/{pid}/{kind}_map").write_text("".join("{} {} {}\n".format(*line) for line in ranges))


def choose_id_map(*, can_set_ids: bool) -> IdMap | None:
    """Return the widest map that this process may write, or None if it could only map the real root."""
    spare_ids = find_spare_ids()
    if can_set_ids and spare_ids:
        ranges = ((0, spare_ids.start, min(len(spare_ids), ID_COUNT)),)
        return IdMap(ranges, ranges)
    uid, gid = os.geteuid(), os.getegid()
    if uid == 0 and _read_ranges("uid")[0][:2] == (0, 0):
        return None
    own_uid, own_gid = (0, uid, 1), (0, gid, 1)
    if subordinate_ids := _find_subordinate_ids():
        first_uid, first_gid = subordinate_ids
        return IdMap((own_uid, (1, first_uid, ID_COUNT - 1)), (own_gid, (1, first_gid, ID_COUNT - 1)), True)
    return IdMap((own_uid,), (own_gid,))


def find_spare_ids() -> range:
    """Return ids that exist here, as users and as groups, and are not root's. A container may have only 65,536."""
    uids, gids = (
        max((range(max(first, 1), first + count) for first, _, count in _read_ranges(kind)), key=len)
        for kind in ("uid", "gid")
    )
    ids = range(max(uids.start, gids.start), min(uids.stop, gids.stop))
    return range(FIRST_ID, min(ids.stop, 2**31 - 1)) if FIRST_ID + ID_COUNT in ids else ids


def _read_ranges(kind: str) -> list[Range]:
    """Return the map of this process's own user namespace."""
    path = Path(f"/proc/self/{kind}_map")
    lines = path.read_text().splitlines() if path.exists() else [f"0 0 {2**32 - 1}"]  # the kernel has no others
    return [(int(inside), int(outside), int(count)) for inside, outside, count in map(str.split, lines)]


def _find_subordinate_ids() -> tuple[int, int] | None:
    """Return the first subordinate uid and gid of an ordinary user, or None without a large enough range."""
    if os.geteuid() == 0 or not (shutil.which("newuidmap") and shutil.which("newgidmap")):
        return None
    with suppress(OSError, KeyError, ValueError, StopIteration):
        names = pwd.getpwuid(os.geteuid()).pw_name, str(os.geteuid())
        first_ids = []
        for file in ("/etc/subuid", "/etc/subgid"):
            ranges = (line.split(":") for line in Path(file).read_text().split() if line.count(":") == 2)
            first_ids.append(next(int(first) for name, first, count in ranges if name in names and int(count) >= 65535))
        return first_ids[0], first_ids[1]
    return None
