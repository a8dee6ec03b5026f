"""The viewer's server. No request names a file: it answers only about the runs that it was started on."""

import json
import re
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl

from sandgym.errors import ConfigError, SandgymError
from sandgym.runs.viewer.data import Runs
from sandgym.runs.viewer.page import page

PORT = 7391
# Another name may be an attacker's, made to point here. Any port will do, as a tunnel may change it.
OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)


def listen(runs: Runs, port: int | None) -> ThreadingHTTPServer:
    html = page()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            path, _, query = self.path.partition("?")
            if not OWN_HOST.fullmatch(self.headers.get("Host", "")):
                self._send(403, json.dumps({"error": "open this page as 127.0.0.1 or localhost"}))
            elif path == "/":
                self._send(200, html, "text/html")
            else:
                try:
                    self._send(200, json.dumps(runs.answer(path.removeprefix("/api/"), dict(parse_qsl(query)))))
                except SandgymError as error:
                    self._send(404, json.dumps({"error": str(error)}))

        def _send(self, status: int, text: str, kind: str = "application/json") -> None:
            headers = {"Content-Type": f"{kind}; charset=utf-8", "X-Content-Type-Options": "nosniff"}
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in (headers | {"Cache-Control": "no-store", "X-Frame-Options": "DENY"}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

        def log_message(self, *_: Any) -> None:
            pass

    if port is None:
        with suppress(OSError):
            return ThreadingHTTPServer(("127.0.0.1", PORT), Handler)
    try:
        return ThreadingHTTPServer(("127.0.0.1", port or 0), Handler)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"--port: cannot listen on {port}: {error}") from None
