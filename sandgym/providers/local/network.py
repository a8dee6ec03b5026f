"""The `public` network: a user-mode network stack, with the host's loopback shut off."""

import os
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sandgym.errors import ProviderError
from sandgym.providers.local.host import HostInfo
from sandgym.utils.processes import spawn


def find_public_network_problem() -> str | None:
    """Return what the user must do before sandboxes can have a public network, or None if they can."""
    if not shutil.which("slirp4netns"):
        return "install the slirp4netns package"
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        return "let this user open /dev/net/tun (sudo chmod 666 /dev/net/tun)"
    return None


@asynccontextmanager
async def public_network(host: HostInfo, init_pid: int) -> AsyncIterator[None]:
    """Connect the sandbox to the outside through slirp4netns, for the block."""
    # It exits when its stdin closes, so it too dies with us.
    argv = ["slirp4netns", "--configure", "--mtu=65520", "--disable-host-loopback", "--enable-seccomp"]
    argv += ["--exit-fd=0", "--ready-fd=8", "--netns-type=path"]
    if "SYS_ADMIN" in host.capabilities:
        # Its own sandbox needs that. As it starts it unmounts all that it sees, which would reach shared mounts' peers.
        argv = ["unshare", "--mount", "--propagation=private", *argv, "--enable-sandbox"]
    else:
        argv.append(f"--userns-path=/proc/{init_pid}/ns/user")
    shell = ["/bin/sh", "-c", 'exec "$0" "$@" 8>&1 >/dev/null']
    env = {"PATH": os.environ.get("PATH", os.defpath)}
    async with spawn([*shell, *argv, f"/proc/{init_pid}/ns/net", "tap0"], env=env) as process:
        assert process.stdout and process.stderr
        if not await process.stdout.read(1):
            error_output = (await process.stderr.read()).decode(errors="replace")
            raise ProviderError(f"slirp4netns did not start: {' '.join(error_output.split())}")
        yield
