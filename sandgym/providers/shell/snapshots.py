"""Saves and restores a shell's state for snapshots. Each provider saves the files in its own way."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass

from sandgym.errors import ProviderError, SandboxError
from sandgym.providers.base import Sandbox, Shell

TIMEOUT_SECONDS = 60
STATE_OUTPUT_LIMIT = 2**20
MAX_STATE_LENGTH = STATE_OUTPUT_LIMIT // 8

# Prints "alone", then commands that recreate this shell, then "#." to show that the output is complete.
# It prints nothing if a snapshot would lose something: a file in /dev/shm, or any process besides these three: the
# supervisor, the shell and this subshell.
DUMP_SHELL_STATE = """(
    builtin set -- /proc/[0-9]*; [[ $# == 3 ]] || exit 0
    for __ in /dev/shm/* /dev/shm/.[!.]*; do
        [[ ! -e $__ || $__ == */.shell || $__ =~ /\\.[0-9a-f]{16,32}$ ]] || exit 0
    done
    builtin echo alone
    for __ in $(builtin compgen -v); do
        case $__ in
        _ | __ | BASH* | EPOCH* | RANDOM | SRANDOM | SECONDS | LINENO | PIPESTATUS | FUNCNAME | SHELLOPTS) ;;
        PPID | UID | EUID) ;;
        *) builtin declare -p "$__" ;;
        esac
    done
    builtin declare -f; builtin umask -p; builtin printf 'cd -- %q\\n' "$PWD"; builtin alias -p; builtin shopt -p
    builtin set +o; builtin printf '#.'
)"""


@dataclass(frozen=True)
class SavedFiles:
    """A sandbox's files, as its provider saved them. `open` starts a sandbox on them, and `close` deletes them."""

    open: Callable[[], AbstractAsyncContextManager[Sandbox]]
    close: Callable[[], Awaitable[None]]


SaveFiles = Callable[[], Awaitable[SavedFiles | None]]


@dataclass(frozen=True)
class ShellSnapshot:
    """A Snapshot made of saved files, the shell's user, and the commands that recreate the shell's `state`."""

    files: SavedFiles
    user: str | None
    state: str

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Sandbox]:
        async with self.files.open() as sandbox:
            try:
                if self.user:
                    await sandbox.become(self.user)
                await sandbox.exec(f"unset $(compgen -e)\n{self.state}", timeout=TIMEOUT_SECONDS)
            except SandboxError as error:
                raise ProviderError(f"could not start from a snapshot: {error}") from error
            yield sandbox

    async def close(self) -> None:
        await self.files.close()


async def take_snapshot(shell: Shell, user: str | None, save_files: SaveFiles) -> ShellSnapshot | None:
    """Save the shell's state and the sandbox's files. Return None if either cannot be saved in full."""
    result = await shell.exec(DUMP_SHELL_STATE, timeout=TIMEOUT_SECONDS, limit=STATE_OUTPUT_LIMIT)
    first_line, _, state = result.output.partition("\n")
    is_complete = first_line == "alone" and state.endswith("#.")
    if not is_complete or len(state) > MAX_STATE_LENGTH:
        return None
    files = await save_files()
    return ShellSnapshot(files, user, state) if files else None
