"""The viewer's server. No request names a file: it answers only about the folders that it was started on."""

import json
import logging
import re
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl

from sandgym.errors import ConfigError, SandgymError, error_message
from sandgym.runs.viewer.api import ViewerApi
from sandgym.runs.viewer.page import dump_json, render_page

log = logging.getLogger(__name__)

DEFAULT_PORT = 7391
# Any other name may be an attacker's, made to point here (DNS rebinding). Any port will do: a tunnel may change it.
LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)


def make_server(api: ViewerApi, port: int | None) -> ThreadingHTTPServer:
    """Bind a server to 127.0.0.1. With no `port`, use the default one, or any free one if that is taken."""
    html = render_page()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            path, _, query = self.path.partition("?")
            if not LOOPBACK_HOST.fullmatch(self.headers.get("Host", "")):
                self._send(403, json.dumps({"error": "open this page as 127.0.0.1 or localhost"}))
            elif path == "/":
                self._send(200, html, "text/html")
            else:
                try:
                    answer = api.answer(path.removeprefix("/api/"), dict(parse_qsl(query)))
                    self._send(200, dump_json(answer))
                except SandgymError as error:
                    self._send(404, json.dumps({"error": str(error)}))
                except Exception as error:  # a record can be well-formed and still make no sense
                    log.debug("%s failed", self.path, exc_info=True)
                    self._send(500, json.dumps({"error": f"this cannot be shown: {error_message(error)}"}))

        def _send(self, status: int, text: str, content_type: str = "application/json") -> None:
            headers = {
                "Content-Type": f"{content_type}; charset=utf-8",
                "X-Content-Type-Options": "nosniff",
                "Cache-Control": "no-store",
                "X-Frame-Options": "DENY",
            }
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

        def log_message(self, *_: Any) -> None:
            """Do not log each request."""

    if port is None:
        with suppress(OSError):
            return ThreadingHTTPServer(("127.0.0.1", DEFAULT_PORT), Handler)
    try:
        return ThreadingHTTPServer(("127.0.0.1", port or 0), Handler)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"--port: cannot listen on {port}: {error}") from None
