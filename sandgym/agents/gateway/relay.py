"""The gateway's HTTP server. Inside a sandbox, it also starts the agent's program.

There it passes requests on as files, so the sandbox needs no way to the host. It keeps to Python 3.7's library.
Usage: relay.py FOLDER, where FOLDER/job.json holds the command and its variables.
"""

from __future__ import annotations

import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Tuple

if TYPE_CHECKING:
    from typing import TypeAlias

Answer: TypeAlias = Tuple[int, str, str]  # status, content type, body
BODY_BYTES = 4 * 2**20
OUTPUT_BYTES = 4000


def refusal(status: int, message: str, code: str | None = None) -> Answer:
    return (
        status,
        "application/json",
        json.dumps({"error": {"message": message, "type": "invalid_request_error", "code": code}}),
    )


def serve(answer: Callable[[str, bytes], Answer]) -> ThreadingHTTPServer:
    """On a free port of loopback, until it is shut down. `answer` gets a request's key and body, on a thread."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 60

        def do_POST(self) -> None:
            length = self.headers.get("Content-Length", "")
            if not self.path.split("?")[0].endswith("/chat/completions"):
                self._send(refusal(404, "only /v1/chat/completions is served"))
            elif not (length.isascii() and length.isdigit() and len(length) < 20):
                self._send(refusal(411, "a Content-Length is needed"))
            elif int(length) > BODY_BYTES:
                self._send(refusal(413, f"a request may have {BODY_BYTES} bytes at most"))
            else:
                key = self.headers.get("Authorization", "").rpartition(" ")[2][:200]
                self._send(answer(key, self.rfile.read(int(length))))

        def _send(self, reply: Answer) -> None:
            self.send_response(reply[0])
            self.send_header("Content-Type", reply[1])
            self.send_header("Content-Length", str(len(reply[2].encode())))
            self.end_headers()
            self.wfile.write(reply[2].encode())

        def log_message(self, *_: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, *_: Any) -> None:  # a client that has hung up
            pass

    server = Server(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    return server


def main(folder: Path) -> None:
    numbers, job = itertools.count(), json.loads((folder / "job.json").read_text())
    bell = os.open(folder / "bell", os.O_RDWR)

    def post(name: str, event: dict[str, Any]) -> None:
        (folder / f".{name}").write_text(json.dumps(event, ensure_ascii=False), encoding="utf-8")
        (folder / f".{name}").rename(folder / name)
        os.write(bell, b"\n")

    def answer(key: str, body: bytes) -> Answer:
        number = next(numbers)
        post(f"{number:09}.event", {"number": number, "key": key, "body": body.decode(errors="replace")})
        while not (folder / f"{number}.reply").exists():
            time.sleep(0.01)
        status, kind, text = json.loads((folder / f"{number}.reply").read_text())
        (folder / f"{number}.reply").unlink()
        return status, kind, text

    url = f"http://127.0.0.1:{serve(answer).server_address[1]}/v1"
    env = {**os.environ, **job["env"], "OPENAI_BASE_URL": url, "OPENAI_API_BASE": url}
    env["NO_PROXY"] = env["no_proxy"] = ",".join(filter(None, ["127.0.0.1", env.get("NO_PROXY")]))
    program = subprocess.Popen(
        ["bash", "-c", job["command"]],
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    signal.signal(signal.SIGTERM, lambda *_: os.killpg(program.pid, signal.SIGKILL))
    tail = bytearray()

    def keep_tail() -> None:
        assert program.stdout
        for chunk in iter(program.stdout.read1, b""):  # type: ignore[attr-defined]
            tail[:] = (tail + chunk)[-OUTPUT_BYTES:]

    reader = threading.Thread(target=keep_tail, daemon=True)
    reader.start()
    status = program.wait()
    reader.join(0.2)  # a server that it left running may hold the pipe
    post("exit.event", {"status": status, "output": tail.decode(errors="replace")})
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
