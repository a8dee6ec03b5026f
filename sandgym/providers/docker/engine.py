"""Calls Docker's SDK on dedicated threads, so that the event loop never waits for it."""

import asyncio
import os
import ssl
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import docker
from docker.context import ContextAPI
from docker.errors import APIError, DockerException
from docker.utils import kwargs_from_env, parse_host

from sandgym.errors import ConfigError, ProviderError
from sandgym.providers.docker.api import DockerEngine, Socket
from sandgym.providers.docker.ssh import SshForward

T = TypeVar("T")
THREADS = 16


class SdkDockerEngine(DockerEngine):
    """The engine that Docker's SDK finds, with that SDK for other calls. The constructor blocks while it connects."""

    def __init__(self) -> None:
        self._forward: SshForward | None = None
        try:
            options = kwargs_from_env()
            context = None if "base_url" in options else ContextAPI.get_current_context()
            self.address: str = options.get("base_url") or (context and context.Host) or "unix:///var/run/docker.sock"
            self._url = self.address
            if self.address.startswith("ssh:"):
                self._forward = SshForward(self.address)
                self._forward.ensure_connected()
                self._url = f"unix://{self._forward.socket_path}"
            self._tls = options.get("tls")
            self.api = docker.APIClient(self._url, "auto", 120, self._tls or False, max_pool_size=THREADS)
            info = self.api.info()
        except (DockerException, OSError) as error:
            where = os.environ.get("DOCKER_HOST", "its default socket")
            advice = "start it, join the docker group, or set DOCKER_HOST"
            if self._forward:
                self._forward.close()
                advice = "there, start it, join the docker group, and leave sshd's AllowStreamLocalForwarding on"
            raise ConfigError(f"no Docker engine answers at {where} ({type(error).__name__}): {advice}") from None
        self.info: dict[str, Any] = info
        self._socket_url = urlsplit(str(parse_host(self._url, tls=bool(self._tls))))
        self._unremoved: set[str] = set()
        self._threads = ThreadPoolExecutor(THREADS, "sandgym-docker")

    async def call(self, method: Callable[..., T], *args: Any, **options: Any) -> T:
        """Call a method of the SDK on a thread, and turn its failures into ProviderError."""

        def call_when_connected() -> T:
            if self._forward:
                self._forward.ensure_connected()
            return method(*args, **options)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, call_when_connected)
        except APIError as error:
            raise ProviderError(f"Docker: {error.explanation}") from error
        except (DockerException, OSError) as error:
            raise ProviderError(f"Docker did not answer: {error}") from error

    async def open_socket(self) -> Socket:
        # The SDK's own attach gives a blocking socket, which would need a thread for each sandbox.
        if self._forward:
            await asyncio.get_running_loop().run_in_executor(self._threads, self._forward.ensure_connected)
        url = self._socket_url
        if url.scheme == "http+unix":
            return await asyncio.open_unix_connection(url.path)
        return await asyncio.open_connection(url.hostname, url.port, ssl=self._tls_context() if self._tls else None)

    async def remove(self, name: str) -> None:
        self._unremoved.add(name)
        await super().remove(name)
        self._unremoved.discard(name)

    async def remove_leftovers(self) -> None:
        """Try again to remove the containers whose removal failed, such as while the engine restarted."""
        with suppress(ProviderError):  # they have our label, so a sweep will remove them
            for name in list(self._unremoved):
                await self.remove(name)

    def close(self) -> None:
        """Release the threads and the SDK's connections."""
        self._threads.shutdown(wait=False)
        self.api.close()
        if self._forward:
            self._forward.close()

    def _tls_context(self) -> ssl.SSLContext:
        assert self._tls and self._tls.cert
        context = ssl.create_default_context(cafile=self._tls.ca_cert)
        context.load_cert_chain(*self._tls.cert)
        if not self._tls.verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        return context
