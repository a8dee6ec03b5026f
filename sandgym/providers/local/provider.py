"""The `local` provider: a holder, and inside it the agent's shell and the grader's as siblings."""

import shlex
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import PurePosixPath

from sandgym.errors import ConfigError, ProviderError, SandboxError
from sandgym.providers.base import Sandbox, SandboxSpec, Shell
from sandgym.providers.local import mounts
from sandgym.providers.local.cgroups import Cgroup
from sandgym.providers.local.holder import Holder, answers, hold, spawn
from sandgym.providers.local.host import Host, inspect_host, namespace_advice
from sandgym.providers.shell import ShellSandbox, StreamShell, supervisor_argv

# Enough to act as root on the sandbox's own files and processes, and not to mount or trace.
CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "NET_BIND_SERVICE")


class LocalProvider:
    def __init__(self) -> None:
        self._host = inspect_host()
        self._tried = False

    async def check(self, spec: SandboxSpec) -> list[str]:
        if spec.image or spec.build:
            raise ConfigError("the local provider runs no images; remove the Dockerfile or environment.docker_image")
        if spec.network != "no-network":
            raise ConfigError(f"the local provider cannot enforce network_mode '{spec.network}'; set 'no-network'")
        if spec.workdir and any(PurePosixPath(spec.workdir).is_relative_to(path) for path in mounts.RESERVED):
            raise ConfigError(f"workdir {spec.workdir} is a system folder in a task with no image; use /app")
        if not self._tried:
            try:
                async with self.open(SandboxSpec()):
                    self._tried = True
            except ProviderError as error:
                raise ConfigError(f"local sandboxes cannot start ({error}): {namespace_advice()}") from None
        return _unenforced(self._host, spec)

    @asynccontextmanager
    async def open(self, spec: SandboxSpec) -> AsyncIterator[Sandbox]:
        async with AsyncExitStack() as stack:
            try:
                cgroup = Cgroup(self._host.cgroups, spec)
                stack.push_async_callback(cgroup.remove)
                cgroup.create()
                holder = await stack.enter_async_context(hold(self._host, mounts.holder(self._host, spec)))
                room = _Room(holder, cgroup, spec)
                mounts.furnish(holder.root, room.workdir, holder.owner)
                shell = await stack.enter_async_context(room.shell(mounts.agent(self._host), {}))
            except (OSError, SandboxError) as error:  # no agent has acted yet
                raise ProviderError(f"could not start a sandbox: {error}") from error
            yield ShellSandbox(shell, room.grading)


class _Room:
    """Starts shells in one holder, under one set of limits."""

    def __init__(self, holder: Holder, cgroup: Cgroup, spec: SandboxSpec) -> None:
        self._holder, self._host, self._cgroup, self._spec = holder, holder.host, cgroup, spec
        self.workdir = spec.workdir or mounts.DEFAULT_WORKDIR

    @asynccontextmanager
    async def grading(self) -> AsyncIterator[Shell]:
        try:
            view = mounts.grader(self._host, self._spec, self._holder.root / "box")
        except OSError as error:
            raise await self._blame(f"could not list the sandbox's files: {error.strerror}") from error
        async with self.shell(view, mounts.GRADER_ENV) as shell:
            yield shell

    @asynccontextmanager
    async def shell(self, view: Sequence[str], env: Mapping[str, str]) -> AsyncIterator[StreamShell]:
        argv = [self._host.bwrap, "--unshare-pid", "--unshare-ipc", "--as-pid-1", "--clearenv", *view]
        argv += ["--cap-drop", "ALL"]
        for capability in CAPABILITIES:
            argv += ["--cap-add", f"CAP_{capability}"]
        for name, value in {**mounts.ENV, **env, **self._spec.env}.items():
            argv += ["--setenv", name, value]
        argv += supervisor_argv(self.workdir)
        joins = "".join(f"echo 0 >{shlex.quote(door)} && " for door in self._cgroup.doors)
        async with spawn(
            ["/bin/sh", "-c", f'{joins}exec "$@"', "sh", *self._holder.entry(), *self._rlimits(), *argv]
        ) as process:
            assert process.stdin and process.stdout and process.stderr
            shell = StreamShell(process.stdin, process.stdout, process.stderr, self.workdir, self._blame)
            try:
                await shell.start()
                yield shell
            finally:
                await shell.close()

    def _rlimits(self) -> list[str]:
        limits = ["prlimit", "--core=0"]
        if "memory" not in self._host.cgroups:
            limits.append(f"--data={self._spec.memory_mb * 2**20}")
        if "pids" not in self._host.cgroups and self._host.counts_processes_apart:
            limits.append(f"--nproc={self._spec.processes}")
        return limits

    async def _blame(self, what: str) -> Exception:
        # The holder is out of the agent's reach and outside its limits: if it is gone, that was not the agent.
        if not await answers(self._holder.process):
            return ProviderError("the sandbox was killed from outside")
        return SandboxError("out of memory" if self._cgroup.ran_out_of_memory() else what)


def _unenforced(host: Host, spec: SandboxSpec) -> list[str]:
    warnings = []
    if "memory" not in host.cgroups:
        warnings.append("this user cannot make a memory cgroup, so memory_mb limits each process, not their sum")
    if "pids" not in host.cgroups and not host.counts_processes_apart:
        warnings.append("the process limit is not enforced: it needs a pids cgroup or Linux 5.14")
    if spec.cpus and "cpu" not in host.cgroups:
        warnings.append("cpus is not enforced: this user cannot make a cpu cgroup")
    if not host.can_size_tmpfs:
        warnings.append(f"storage_mb is not enforced: it needs bubblewrap 0.7, and this is {host.version}")
    return warnings
