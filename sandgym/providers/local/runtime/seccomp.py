"""The seccomp filters of local sandboxes, as classic BPF programs."""

import ctypes
import errno
import socket
import struct
from collections.abc import Iterable, Iterator

from sandgym.providers.local.runtime import linux

# BPF operations.
LOAD = 0x20
AND = 0x54
JUMP_IF_EQUAL = 0x15
RETURN = 0x06

# Verdicts.
ALLOW = 0x7FFF0000
NOTIFY = 0x7FC00000
REFUSE = 0x50000 | errno.EPERM

# Offsets in the kernel's seccomp_data.
NUMBER = 0
ARCHITECTURE = 4
ARGUMENTS = range(16, 64, 8)

# The kernel's AUDIT_ARCH values, and the bit that marks a call of the x32 ABI.
X86_64 = 0xC000003E
I386 = 0x40000003
ARM64 = 0xC00000B7
ARM = 0x40000028
X32_BIT = 2**30

PR_SET_SECCOMP = 22
MODE_FILTER = 2
SET_MODE_FILTER = 1
NEW_LISTENER = 8
SOCKET_TYPE_MASK = 0xF

# Each system call's number on each architecture.
PRLIMIT = (X86_64, 302), (X86_64, X32_BIT | 302), (I386, 340), (ARM64, 261), (ARM, 369)
PTRACE = (X86_64, 101), (X86_64, X32_BIT | 521), (I386, 26), (ARM64, 117), (ARM, 26)

# For a chroot, which runs only the machine's own architecture.
NATIVE_CALLS = {
    "x86_64": {"architecture": X86_64, "seccomp": 317, "socket": 41, "socketpair": 53, "open": 2, "openat": 257},
    "aarch64": {"architecture": ARM64, "seccomp": 277, "socket": 198, "socketpair": 199, "openat": 56},
}
# System V IPC, message queues and keyrings, which outlive a user's processes, and io_uring, which can make sockets.
SHARED_STATE_CALLS = {
    "x86_64": (29, 30, 31, *range(64, 72), 220, 240, 241, 248, 249, 250, 425),
    "aarch64": (180, 181, *range(186, 198), 217, 218, 219, 425),
}

Instruction = tuple[int, int, int, int]
"""The operation, how many instructions to skip if true and if false, and a constant."""


def protect_process_1() -> None:
    """Refuse `prlimit` and `ptrace` on process 1.

    No signal from inside reaches a supervisor, but the kernel would send one for a CPU limit or a tracer that the agent
    set. That would pass for a kill from outside.
    """
    program: list[Instruction] = []
    for calls, pid_offset in ((PRLIMIT, ARGUMENTS[0]), (PTRACE, ARGUMENTS[1])):
        for architecture, number in calls:
            program += _rule(REFUSE, (ARCHITECTURE, architecture), (NUMBER, number), (pid_offset, 1))
    code = _assemble([*program, *_rule(ALLOW)])
    linux.call("prctl", PR_SET_SECCOMP, MODE_FILTER, _pack_sock_fprog(code), 0, 0)


def confine_to_chroot(*, allows_unix_sockets: bool) -> int:
    """Refuse what a chroot would share with the host: the network and the kernel's IPC objects.

    Returns a descriptor on which each `open` is announced, and waits for an answer.
    """
    calls = NATIVE_CALLS[linux.MACHINE]
    program = [
        (LOAD, 0, 0, ARCHITECTURE),
        (JUMP_IF_EQUAL, 1, 0, calls["architecture"]),
        (RETURN, 0, 0, REFUSE),
        *_rule(REFUSE, (NUMBER, X32_BIT, X32_BIT)),
    ]
    for name in ("open", "openat"):
        if name in calls:
            program += _rule(NOTIFY, (NUMBER, calls[name]))
    is_unix = ARGUMENTS[0], socket.AF_UNIX
    for name in ("socket", "socketpair"):
        is_call = NUMBER, calls[name]
        if allows_unix_sockets:
            program += _rule(ALLOW, is_call, is_unix)
        elif name == "socketpair":  # a pair of datagram sockets could still send to any address
            program += _rule(ALLOW, is_call, is_unix, (ARGUMENTS[1], socket.SOCK_STREAM, SOCKET_TYPE_MASK))
        program += _rule(REFUSE, is_call)
    for number in SHARED_STATE_CALLS[linux.MACHINE]:
        program += _rule(REFUSE, (NUMBER, number))
    code = _assemble([*program, *_rule(ALLOW)])
    return linux.call("syscall", calls["seccomp"], SET_MODE_FILTER, NEW_LISTENER, _pack_sock_fprog(code))


def _rule(verdict: int, *conditions: tuple[int, ...]) -> Iterator[Instruction]:
    """Yield instructions that give `verdict` if all conditions hold. Each is an offset, a value and perhaps a mask."""
    for index, (offset, value, *mask) in enumerate(conditions):
        instructions_left = 3 * (len(conditions) - index - 1) + 1
        yield LOAD, 0, 0, offset
        yield AND, 0, 0, mask[0] if mask else 0xFFFFFFFF
        yield JUMP_IF_EQUAL, 0, instructions_left, value
    yield RETURN, 0, 0, verdict


def _assemble(program: Iterable[Instruction]) -> ctypes.Array[ctypes.c_char]:
    code = b"".join(struct.pack("HBBI", *instruction) for instruction in program)
    return ctypes.create_string_buffer(code, len(code))


def _pack_sock_fprog(code: ctypes.Array[ctypes.c_char]) -> bytes:
    """Return the kernel's sock_fprog for `code`, which must outlive its use."""
    return struct.pack("HP", len(code) // 8, ctypes.addressof(code))
