"""Things that go wrong beside a run. Each is aimed only at what this process or its lab started."""

import ctypes
import os
import random
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import torch
from helpers import children_of, eventually
from lab import docker

from sandgym.policy.config import VllmConfig
from sandgym.policy.engines.vllm import launch
from sandgym.utils.owner import OWNER_KEY, owner_label
from sandgym.utils.processes import PARENT_DEATH_WRAPPER

PR_SET_CHILD_SUBREAPER = 36
DEPTHS = {"launcher": 0, "init": 1, "supervisor": 2}


def adopt_orphans():
    """So that a process whose parent has gone still shows among our descendants."""
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def descendants(pid="self"):
    """The command line of each, by id. That of one that has ended is empty."""
    found = {}
    for child in children_of(pid):
        with suppress(OSError):
            found |= {child: Path(f"/proc/{child}/cmdline").read_bytes().split(b"\0")[:-1], **descendants(child)}
    return found


def containers(*options):
    return docker("ps", "--quiet", f"--filter=label={OWNER_KEY}={owner_label()}", *options)


def kill_a_sandbox(kind):
    """False if there was none of that kind just now."""
    if kind == "container":
        names = containers()
        return (
            bool(names) and not subprocess.run(["docker", "kill", random.choice(names)], capture_output=True).returncode
        )
    with suppress(IndexError, OSError):
        runtime = [pid for pid, argv in descendants().items() if argv[:1] == [b"sandgym"]]
        pid = random.choice([pid for pid in runtime if pid_namespace_depth(pid) == DEPTHS[kind]])
        os.kill(pid, signal.SIGKILL)
        return True
    return False


def pid_namespace_depth(pid):
    """How many process namespaces lie between us and a process."""
    ids = [re.search(r"NSpid:(.*)", Path(f"/proc/{name}/status").read_text())[1].split() for name in (pid, "self")]
    return len(ids[0]) - len(ids[1])


def restart_docker(how):
    """The lab starts its engine again."""
    pidfile = Path(os.environ["SANDGYM_LAB"], "pid")
    os.kill(old := int(pidfile.read_text()), how)
    assert eventually(lambda: not Path(f"/proc/{old}").exists(), 120)
    assert eventually(lambda: not subprocess.run(["docker", "version"], capture_output=True).returncode, 120)


def fill(folder):
    with suppress(OSError), (folder / "ballast").open("wb", buffering=0) as ballast:
        while True:
            ballast.write(bytes(2**20))


class Replica:
    """A vLLM server that can come back at the same address."""

    def __init__(self, model, log):
        needs = launch.ServerRequirements(
            model=str(model), dtype=torch.float32, device=torch.device("cpu"), context=256, sync="folder"
        )
        [self._how], port = launch.plan_servers(VllmConfig(), needs), launch.find_free_port()
        self._argv = ["sh", "-c", PARENT_DEATH_WRAPPER, str(log), *self._how.argv, "--port", str(port)]
        self.url = f"http://127.0.0.1:{port}"
        self.start()

    def start(self):
        env = os.environ | self._how.env
        self._process = subprocess.Popen(self._argv, stdin=subprocess.PIPE, env=env, start_new_session=True)

    def answers(self):
        with suppress(httpx.HTTPError):
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        return False

    def kill(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
