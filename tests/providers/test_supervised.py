"""`supervisor.sh` without Docker: as process 1 of new namespaces, in a root that has only the host's tools."""

import os

import pytest

from sandgym import SandboxSpec, supervised
from sandgym.providers.base import ROOT_USERS

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="it mounts a root of its own")

ENTER_ROOT = """
    mount -t tmpfs none "$0"
    cd "$0"
    mkdir -p proc dev/shm etc root
    for name in usr bin sbin lib lib64; do
        if [ -d "/$name" ]; then mkdir "$name"; mount --bind -o ro "/$name" "$name"; fi
    done
    mount -t proc none proc
    touch dev/null
    mount --bind /dev/null dev/null
    echo root:x:0:0::/root:/bin/bash >etc/passwd
    echo root:x:0: >etc/group
    echo 'export FROM_RC=1' >root/.bashrc
    as_in_a_container=-all,+chown,+dac_override,+fowner,+kill,+setgid,+setuid,+setpcap,+sys_chroot,+lease
    exec env -i HOME=/root PATH=/usr/sbin:/usr/bin:/sbin:/bin setpriv --bounding-set=$as_in_a_container chroot . "$@"
"""


@pytest.fixture
async def sandbox(tmp_path):
    async def healthy():
        return True

    command = ["unshare", "--mount", "--net", "--pid", "--kill-child", "sh", "-ec", ENTER_ROOT, str(tmp_path)]
    async with supervised(command, SandboxSpec(), healthy) as sandbox:
        yield sandbox


async def test_the_agent_gets_what_its_bashrc_sets_and_the_grader_does_not(sandbox):
    assert (await sandbox.exec("echo $PWD,$FROM_RC")).output == "/app,1\n"
    async with sandbox.grading() as grader:
        assert (await grader.exec("echo $PWD,$FROM_RC")).output == "/app,\n"


@pytest.mark.parametrize("user", [*ROOT_USERS, "root:50", "0:50"])
async def test_root_in_any_spelling_cannot_open_the_supervisors_files(sandbox, user):
    await sandbox.become(user)
    command = "id -u; setpriv --regid=0 --keep-groups cat /proc/1/environ &>/dev/null || echo refused"
    assert (await sandbox.exec(command)).output == "0\nrefused\n"
