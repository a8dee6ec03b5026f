"""Looks users up in a sandbox's own files. The C library's look-up would load that sandbox's code into us."""

import os

from sandgym.providers.local.runtime.files import read_table


class User:
    """The ids and the home folder of `USER` or `USER:GROUP`, each a name or a number."""

    def __init__(self, text: str) -> None:
        name, _, group = text.partition(":")
        users = [row for row in read_table("/etc/passwd") if len(row) >= 7]
        groups = [row for row in read_table("/etc/group") if len(row) >= 4]
        unlisted = [name, "", name, "0", "", "/"]
        listed_name, _, uid, gid, _, home, *_ = next((row for row in users if name in (row[0], row[2])), unlisted)
        self.uid = int(uid)
        self.home = home or "/"
        if group:
            self.gid = int(next((row[2] for row in groups if row[0] == group), group))
            self.groups = [self.gid]
        else:
            self.gid = int(gid)
            self.groups = [self.gid, *(int(row[2]) for row in groups if listed_name in row[3].split(","))]

    def take_ids(self) -> None:
        """Make this process the user's."""
        os.setgroups(self.groups)
        os.setresgid(self.gid, self.gid, self.gid)
        os.setresuid(self.uid, self.uid, self.uid)
