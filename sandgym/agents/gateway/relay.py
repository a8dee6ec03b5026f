"""The relay, which starts the agent's program in the sandbox and carries its connections to the host.

This file runs on the sandbox's Python, as the `__main__.py` of a folder that also has `tunnel.py`. So it must keep to
Python 3.7 and the standard library. Its stdin and stdout lead to the host, and the sandbox needs no network:

    to the host      a line with the port on which it listens
    from the host    a line of JSON: the program's command, variables and files
    both ways        the tunnel's frames

It leaves two files in its folder: `pid`, the program's process group, and `exit`, its status and last output.
"""

from __future__ import annotations

import asyncio
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from sandgym.providers.egress import tunnel

MAX_CONNECTIONS = 64
OUTPUT_TAIL_BYTES = 4000
CANNOT_START = 126


def run_program(job: dict[str, Any], folder: Path) -> tuple[int, bytes]:
    """Run the program to its end, and return its exit status and the last of its output."""
    for path, text in job["files"].items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text, encoding="utf-8")
    env = {**os.environb, **{name.encode(): value.encode() for name, value in job["variables"].items()}}
    env[b"NO_PROXY"] = env[b"no_proxy"] = b",".join(filter(None, [b"127.0.0.1", env.get(b"NO_PROXY")]))
    program = subprocess.Popen(
        [b"bash", b"-c", job["command"].encode()],
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # so that a server which it starts outlives the relay
    )
    (folder / "pid").write_text(str(program.pid))
    output_tail = bytearray()

    def read_output() -> None:
        assert program.stdout
        for chunk in iter(program.stdout.read1, b""):  # type: ignore[attr-defined]
            output_tail[:] = (output_tail + chunk)[-OUTPUT_TAIL_BYTES:]

    reader = threading.Thread(target=read_output, daemon=True)
    reader.start()
    status = program.wait()
    reader.join(0.2)  # a server that it left running may hold the pipe
    return status, bytes(output_tail)


async def main(folder: Path) -> None:
    """Take the job, and relay the program's connections until it exits."""
    listener = tunnel.listen(0)
    stdin, stdout = await tunnel.open_stdio()
    stdout.write(b"%d\n" % listener.getsockname()[1])
    job = json.loads(await stdin.readline())
    carrying = asyncio.ensure_future(tunnel.carry_connections(listener, MAX_CONNECTIONS, stdin, stdout))
    try:
        status, output = await asyncio.get_running_loop().run_in_executor(None, run_program, job, folder)
    except (OSError, ValueError) as error:  # such as an instruction that is too long for a variable
        status, output = CANNOT_START, str(error).encode(errors="replace")
    carrying.cancel()
    (folder / "exit").write_text(json.dumps({"status": status, "output": output.decode(errors="replace")}))


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[0])))
