"""A filter that keeps an agent from having its supervisor killed, which would pass for a kill from outside.

No signal from inside reaches process 1, but the kernel would send one for a CPU limit or a tracer that the agent set.
"""

import errno
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, REFUSE = 0x7FFF0000, 0x50000 | errno.EPERM
NUMBER, ARCHITECTURE, ARGUMENTS = 0, 4, 16  # offsets in the kernel's seccomp_data
X86_64, I386, ARM64, ARM, X32_BIT = 0xC000003E, 0x40000003, 0xC00000B7, 0x40000028, 2**30
PRLIMIT = (X86_64, 302), (X86_64, X32_BIT | 302), (I386, 340), (ARM64, 261), (ARM, 369)
PTRACE = (X86_64, 101), (X86_64, X32_BIT | 521), (I386, 26), (ARM64, 117), (ARM, 26)


def _program() -> Iterator[tuple[int, int, int, int]]:
    """Instructions of classic BPF: the operation, how many to skip if true and if false, and a constant."""
    for calls, pid_argument in ((PRLIMIT, 0), (PTRACE, 1)):
        for architecture, number in calls:
            tests = (ARCHITECTURE, architecture), (NUMBER, number), (ARGUMENTS + 8 * pid_argument, 1)
            for done, (offset, value) in enumerate(tests):
                yield LOAD, 0, 0, offset
                yield JUMP_IF_EQUAL, 0, 5 - 2 * done, value
            yield RETURN, 0, 0, REFUSE
    yield RETURN, 0, 0, ALLOW


PROGRAM = b"".join(struct.pack("HBBI", *instruction) for instruction in _program())


@contextmanager
def filter_descriptor() -> Iterator[int]:
    """For one reading by bubblewrap. A pipe, since conda's Python has no `memfd_create`."""
    reading, writing = os.pipe()
    try:
        with open(writing, "wb") as pipe:
            pipe.write(PROGRAM)
        yield reading
    finally:
        os.close(reading)
