"""A client for JSON over HTTP to a model server, with bounded retries."""

import re
from collections.abc import Callable
from typing import Any

import httpx
import tenacity

from sandgym.errors import ConfigError, EngineError
from sandgym.policy.config import OpenAIConfig, VllmConfig
from sandgym.utils.http import parse_retry_after, read_api_key

MAX_RETRY_WAIT_SECONDS = 60
MAX_BACKOFF_SECONDS = 15
RATE_LIMITED = 429
UNAVAILABLE = 408, RATE_LIMITED, 502, 503, 504  # which say nothing of the request, whatever their text
# Waiting cures none of these, though they can come with a status that is otherwise retried.
CONTEXT_OVERFLOW = re.compile(
    r"context.(length|window|size)|max_model_len|(prompt|input) is too long|input token count.{0,20} exceeds", re.I
)
OUT_OF_CREDIT = re.compile(r"insufficient.(quota|balance|credits)", re.I)
MALFORMED_CALL = re.compile(r"tool_use_failed|failed to parse (tool call|input at pos)|error parsing tool call", re.I)


class ServerError(EngineError):
    """A failed HTTP request. `status` is None if no response came, and `retry_after` is in seconds."""

    def __init__(self, message: str, status: int | None, *, retryable: bool, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retryable = retryable
        self.retry_after = retry_after

    @staticmethod
    def from_status(message: str, status: int, retry_after: float = 0) -> "ServerError":
        """Make the error for a response with this status, which says whether the request is worth repeating."""
        error = ServerError(message, status, retryable=False, retry_after=retry_after)
        is_lasting = error.is_context_overflow or error.is_malformed_call or OUT_OF_CREDIT.search(message)
        error.retryable = (status in UNAVAILABLE or status >= 500) and not is_lasting
        return error

    @property
    def is_context_overflow(self) -> bool:
        return self._blames_request and bool(CONTEXT_OVERFLOW.search(str(self)))

    @property
    def is_malformed_call(self) -> bool:
        """Whether the server could not parse the model's tool call."""
        return self._blames_request and bool(MALFORMED_CALL.search(str(self)))

    @property
    def _blames_request(self) -> bool:
        return self.status not in (None, 200, *UNAVAILABLE)


class ServerClient:
    """The client of one server. With `use_proxy`, it follows the proxy variables in the environment.

    A request that timed out is repeated only with `retry_timeouts`, as a long generation would time out again.
    """

    def __init__(
        self, url: str, config: VllmConfig | OpenAIConfig, *, use_proxy: bool = False, retry_timeouts: bool = False
    ) -> None:
        self._retry_timeouts = retry_timeouts
        self.url = url
        self._retries = config.retries
        self._rate_limit_seconds = config.rate_limit_seconds if isinstance(config, OpenAIConfig) else 0
        self._api_key = read_api_key(config.api_key_env)
        try:
            self._client = httpx.AsyncClient(
                headers={"Authorization": f"Bearer {self._api_key}"} if self._api_key else {},
                timeout=httpx.Timeout(config.timeout, connect=10),
                # The run's concurrency limits the connections. Idle ones expire before the server drops them, at 5 s.
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=2),
                trust_env=use_proxy,
            )
        except (ImportError, ValueError) as error:
            raise ConfigError(f"cannot use the proxy that ALL_PROXY or HTTPS_PROXY names: {error}") from None

    async def close(self) -> None:
        """Close all connections."""
        await self._client.aclose()

    async def call(
        self, route: str, body: dict[str, Any] | None = None, parse: Callable[[Any], Any] = lambda response: response
    ) -> Any:
        """Do `call_once`, and retry it after transient errors. Only for requests that are safe to repeat.

        Returns what `parse` makes of the response. It may raise a retryable ServerError too.
        """
        backoff = tenacity.wait_exponential(multiplier=0.25, max=MAX_BACKOFF_SECONDS) + tenacity.wait_random(0, 0.25)
        failures = 0

        def compute_wait(state: tenacity.RetryCallState) -> float:
            return max(backoff(state), min(_get_error(state).retry_after, MAX_RETRY_WAIT_SECONDS))

        def gives_up(state: tenacity.RetryCallState) -> bool:
            nonlocal failures
            may_wait = _get_error(state).status == RATE_LIMITED and state.idle_for < self._rate_limit_seconds
            failures += not may_wait
            return failures > self._retries

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, ServerError) and error.retryable),
            stop=gives_up,
            wait=compute_wait,
            reraise=True,
        )

        async def request() -> Any:
            return parse(await self.call_once(route, body))

        return await retrying(request)

    async def call_once(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """POST `body`, or GET if there is none. Returns the response's JSON, or else its text. Raises ServerError."""
        url = self.url + route
        try:
            response = await self._client.request("GET" if body is None else "POST", url, json=body)
        except httpx.HTTPError as error:
            reason = self._redact(str(error)) or type(error).__name__
            retryable = self._retry_timeouts or not isinstance(error, httpx.ReadTimeout)
            raise ServerError(f"{url}: {reason}", None, retryable=retryable) from None
        status = response.status_code
        if not response.is_success:
            message = f"{url} answered {status}: {self._redact(response.text)[:600]}"
            raise ServerError.from_status(message, status, parse_retry_after(response.headers))
        try:
            return response.json()
        except ValueError:
            return response.text

    def _redact(self, text: str) -> str:
        """Return `text` on one line, without the API key: errors are stored, and some servers quote a refused key."""
        if self._api_key:
            text = text.replace(self._api_key, "***")
        return " ".join(text.split())


def _get_error(state: tenacity.RetryCallState) -> ServerError:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, ServerError)
    return error
