"""The part of Docker's API that each sandbox needs. Through the SDK, these calls would take a tenth of an episode.

Boat's relay imports this module inside a VM, so it may use only the standard library.
"""

import asyncio
import json
import os
from contextlib import closing, suppress
from typing import Any

from sandgym.errors import ProviderError

Socket = tuple[asyncio.StreamReader, asyncio.StreamWriter]
REPLY_SECONDS = 120


class DockerEngine:
    """Speaks HTTP/1.0 to an engine, so that a reply ends with its connection. Every failure is a ProviderError."""

    async def open_socket(self) -> Socket:
        """Open a raw connection to the engine."""
        address = os.environ.get("DOCKER_HOST", "/var/run/docker.sock")
        return await asyncio.open_unix_connection(address.removeprefix("unix://"))

    async def create(self, name: str, settings: dict[str, Any]) -> None:
        """Create a container. `settings` is the body of Docker's create request."""
        await self._request("POST", f"create?name={name}", json.dumps(settings))

    async def start(self, name: str) -> None:
        """Start a container."""
        await self._request("POST", f"{name}/start")

    async def create_exec(self, name: str, argv: list[str], user: str) -> str:
        """Prepare a program to run in a container with its stdio attached, and return the id that starts it."""
        settings = {"Cmd": argv, "User": user, "AttachStdin": True, "AttachStdout": True, "AttachStderr": True}
        return str(json.loads(await self._request("POST", f"{name}/exec", json.dumps(settings)))["Id"])

    async def state(self, name: str) -> dict[str, Any]:
        """Return the `State` section of the container's inspection."""
        return dict(json.loads(await self._request("GET", f"{name}/json"))["State"])

    async def remove(self, name: str) -> None:
        """Kill and remove a container, with no grace period. It is not an error if it is already gone."""
        await self._request("DELETE", f"{name}?force=1&v=1", harmless_status=b"404")

    async def _request(self, method: str, path: str, body: str = "", harmless_status: bytes | None = None) -> bytes:
        headers = f"Host: docker\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        try:
            async with asyncio.timeout(REPLY_SECONDS):
                reader, writer = await self.open_socket()
                with closing(writer):
                    writer.write(f"{method} /containers/{path} HTTP/1.0\r\n{headers}\r\n\r\n{body}".encode())
                    head, _, reply = (await reader.read()).partition(b"\r\n\r\n")
        except OSError as error:
            raise ProviderError(f"Docker did not answer: {error}") from error
        status = head[9:12]  # of "HTTP/1.0 200 OK"
        if not status:
            raise ProviderError("Docker did not answer: it closed the connection")
        if status.startswith(b"2") or status == harmless_status:
            return reply
        message = reply.decode(errors="replace").strip()
        with suppress(ValueError, LookupError, TypeError):
            message = json.loads(message)["message"]
        raise ProviderError(f"Docker: {message}")
