"""Boat's v1 API. It knows which failures are safe to send again, and stays under the request limit."""

import asyncio
import base64
import hashlib
import os
import random
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import httpx

from sandgym.errors import ConfigError, ProviderError, RunError
from sandgym.providers.boat.config import BoatConfig
from sandgym.providers.quota import Quota

BASE_URL = "https://boat.dev/api/v1"
COMMAND_SECONDS = 600
TRIES = 8
NOT_YET = ("idempotency_in_progress", "boat_starting", "sandbox_starting", "no_ready_machine", "out_of_capacity")
WINDOWS = {"minute": 60, "hour": 3600, "day": 86400}


_quotas: dict[Hashable, Quota] = {}


def shared_quota(name: Hashable, active: int | None = None, starts: Mapping[float, int] | None = None) -> Quota:
    """Limits belong to the account, so all the runs in this process that name the same ones share them."""
    return _quotas.setdefault((name, active, *(starts or {}).items()), Quota(active, starts))


class Refused(ProviderError):
    """Boat did nothing. `wait` is None if asking again cannot help, and else the seconds that it asks for."""

    def __init__(self, message: str, status: int = 0, wait: float | None = None, code: str = "") -> None:
        super().__init__(message)
        self.status, self.wait, self.code = status, wait, code


class Uncertain(ProviderError):
    """The request may or may not have been carried out."""


@dataclass(frozen=True)
class AccountLimits:
    """`starts` and `starts_left` are by window, in seconds."""

    active: int
    max_active: int
    starts: dict[int, int]
    starts_left: dict[int, int]
    next_start_dollars: float
    unavailable: frozenset[str]


class Client:
    def __init__(self, config: BoatConfig) -> None:
        self._key = os.environ.get("BOAT_API_KEY", "").strip()
        if not (self._key and self._key.isascii() and self._key.isprintable()):
            raise ConfigError("the boat provider needs a key in the environment variable BOAT_API_KEY")
        self.speed = config.clock_speed
        url = config.base_url or os.environ.get("BOAT_BASE_URL") or BASE_URL
        self.account = url, hashlib.sha256(self._key.encode()).hexdigest()
        self._requests = shared_quota(url, starts={60 / self.speed: config.requests_per_minute})
        self._http = httpx.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {self._key}"},
            limits=httpx.Limits(max_connections=None),  # each running command holds one
        )

    async def limits(self) -> AccountLimits:
        reply = await self._ask("GET", "/limits")
        caps, counts = reply.get("startLimits") or {}, reply.get("starts") or {}
        starts = {span: caps.get(f"per{name.title()}") for name, span in WINDOWS.items()}
        left = {span: (counts.get(name) or {}).get("remaining") for name, span in WINDOWS.items()}
        return AccountLimits(
            active=reply["activeSandboxes"],
            max_active=reply["maxActiveSandboxes"],
            starts={span: count for span, count in starts.items() if count is not None},
            starts_left={span: count for span, count in left.items() if count is not None},
            next_start_dollars=reply.get("nextStartDollars") or 0,
            unavailable=frozenset(
                kind["type"] for kind in reply.get("machineTypes") or () if not kind.get("available")
            ),
        )

    async def create(self, machine: str, seconds: int, labels: Mapping[str, str], key: str) -> str:
        """One try, since each may spend a start. The VM gets no account secrets, and Boat keeps no output."""
        body = {"type": machine, "ttlSeconds": seconds, "labels": dict(labels)}
        body |= {"noEnv": True, "snapshots": False, "monitoring": False}
        reply = await self._send("POST", "/sandboxes", json=body, headers={"Idempotency-Key": key})
        return str(reply["sandbox"]["id"])

    async def state(self, vm: str) -> str:
        return str((await self._ask("GET", f"/sandboxes/{vm}"))["sandbox"]["state"])

    async def find(self, labels: Mapping[str, str]) -> list[dict[str, Any]]:
        query: dict[str, Any] = {"limit": 200, "label": [f"{name}={value}" for name, value in labels.items()]}
        found = []
        while True:
            reply = await self._ask("GET", "/sandboxes", params=query)
            # Checked here too: a server that ignored the filter would have us delete other people's VMs.
            found += [vm for vm in reply["sandboxes"] if labels.items() <= (vm.get("labels") or {}).items()]
            if not (page := reply.get("pageInfo") or {}).get("hasMore"):
                return found
            query["cursor"] = page["nextCursor"]

    async def renew(self, vm: str, seconds: int) -> None:
        await self._ask("PATCH", f"/sandboxes/{vm}", json={"ttlSeconds": seconds})

    async def delete(self, vm: str) -> None:
        try:
            await self._ask("DELETE", f"/sandboxes/{vm}", headers={"X-Ascii-Confirm-Delete": vm})
        except Refused as error:
            if error.status != 404:
                raise

    async def write(self, vm: str, path: str, data: bytes) -> None:
        body = {"path": path, "content": base64.b64encode(data).decode(), "encoding": "base64"}
        await self._ask("PUT", f"/sandboxes/{vm}/files", json=body)

    async def command(self, vm: str, command: str, *, detached: bool = False) -> dict[str, Any]:
        """Never sent again once it may have run: that is an Uncertain."""
        body = {"command": command, **({"detached": True} if detached else {"timeoutSeconds": COMMAND_SECONDS})}
        patience = COMMAND_SECONDS / self.speed + 90
        return await self._ask("POST", f"/sandboxes/{vm}/commands", repeatable=False, json=body, timeout=patience)

    async def pause(self, seconds: float) -> None:
        await asyncio.sleep(seconds / self.speed)

    async def back_off(self, attempt: int, at_least: float | None = None) -> None:
        await self.pause(max(at_least or 0, min(30, 2**attempt) * random.uniform(0.25, 0.5)))

    async def close(self) -> None:
        await self._http.aclose()

    async def _ask(self, method: str, path: str, *, repeatable: bool = True, **options: Any) -> dict[str, Any]:
        for attempt in range(TRIES - 1):
            try:
                return await self._send(method, path, **options)
            except Refused as error:
                if error.wait is None:
                    raise
                await self.back_off(attempt, error.wait)
            except Uncertain:
                if not repeatable:
                    raise
                await self.back_off(attempt)
        return await self._send(method, path, **options)

    async def _send(self, method: str, path: str, *, timeout: float = 90, **options: Any) -> dict[str, Any]:
        async with self._requests.slot():
            try:
                response = await self._http.request(method, path, timeout=timeout, **options)
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                raise Refused(f"cannot reach Boat at {self._http.base_url}: {type(error).__name__}", wait=0) from None
            except httpx.HTTPError as error:
                raise Uncertain(f"Boat's reply to {method} {path} was lost: {type(error).__name__}") from None
        try:
            reply = dict(response.json())
        except (ValueError, TypeError):
            reply = {}
        status, code = response.status_code, reply.get("code", "")
        if response.is_success and reply:
            return reply
        message = f"Boat answered {method} {path} with {status} {code}: {reply.get('message', '')}"
        message = message.replace(self._key, "[key]")
        if status in (401, 402, 403) or code == "trial_compute_limit_reached":
            raise RunError(message)
        if status == 429 or code in NOT_YET:
            after = response.headers.get("Retry-After", "")
            raise Refused(message, status, int(after) if after.isdigit() else 0, code)
        raise Refused(message, status) if 300 <= status < 500 else Uncertain(message)
