"""The client of one vLLM server, and the checks that it was started as a run needs."""

import asyncio
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

from sandgym.errors import ConfigError, EngineError
from sandgym.policy.config import VllmConfig
from sandgym.policy.engine import Completion, Request
from sandgym.policy.engines.http import ServerClient, ServerError
from sandgym.policy.engines.vllm.launch import ServerProcess, ServerRequirements
from sandgym.policy.rendering.template import Template
from sandgym.policy.weight_sync import PROBE_TEXT, ProbeResult

log = logging.getLogger(__name__)

TESTED_VLLM_VERSION = (0, 33)
DEFAULT_VERSION_LABEL = "default"  # what vLLM calls the weights that it started with
NOT_FINITE_LOGPROB = -9999  # what vLLM reports in place of NaN and of minus infinity
HEALTH_CHECK_SECONDS = 5
TOKEN_COUNTER = re.compile(r"^vllm:(?:prompt|generation)_tokens_total(?:\{.*\})? (\S+)$", re.MULTILINE)
# Sent with every request, so that no default of the server's or the model's can change the distribution.
NEUTRAL_SAMPLING = {
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}


ReplicaState = Literal["live", "lost", "retired"]


class WrongVersion(ServerError):
    """A server answered with other weights than it was last given."""


class Replica(ServerClient):
    """One vLLM server. It has a `process` if sandgym started it."""

    def __init__(self, url: str, config: VllmConfig, process: ServerProcess | None = None) -> None:
        super().__init__(url, config)
        self.process = process
        self.state: ReplicaState = "live"
        self.request_count = 0  # of episodes' requests in flight
        self.restarts = 0  # since it last gave an episode a reply
        self.failed_requests = 0  # likewise
        self.last_probe: ProbeResult | None = None
        self._deadlines: set[asyncio.Timeout] = set()  # of the calls under way
        self.served_model_name = ""
        self.original_model_path = ""
        self.adapter_name: str | None = None
        self.version: int | None = None  # the policy version of its last sync
        self._last_reply_labels: set[str] = set()
        self._sends_seeds = True
        self._api_key_env = config.api_key_env

    async def call_once(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """Send one request, as `ServerClient` does. `abort_calls` makes it raise ServerError at once."""
        try:
            async with asyncio.timeout(None) as deadline:
                self._deadlines.add(deadline)
                try:
                    return await super().call_once(route, body)
                finally:
                    self._deadlines.discard(deadline)
        except TimeoutError:
            raise ServerError(f"{self.url}{route}: the server failed", None, retryable=False) from None

    def abort_calls(self) -> None:
        """Fail the calls under way, which a server that hangs would never answer."""
        while self._deadlines:
            self._deadlines.pop().reschedule(0)

    async def generate(self, request: Request, *, is_probe: bool = False, **sampling_overrides: float) -> Completion:
        """Sample a reply. Raises WrongVersion if its version label is not that of the last sync."""
        sampling_params: dict[str, Any] = {
            **NEUTRAL_SAMPLING,
            "temperature": request.temperature,
            "seed": request.seed if self._sends_seeds or is_probe else None,  # a probe is too short to be cut up
            "logprobs": 0,  # of the sampled token only
            "max_tokens": request.max_tokens,
            "stop_token_ids": sorted(request.stop),
            "detokenize": False,
            **sampling_overrides,
        }
        model = self.adapter_name or self.served_model_name
        body = {"model": model, "token_ids": request.prompt, "sampling_params": sampling_params}
        response = await self.call("/inference/v1/generate", body)
        try:
            choice = response["choices"][0]
            ids = tuple(choice["token_ids"])
            finish = choice["finish_reason"]
            logprobs = tuple(entry["logprob"] for entry in choice["logprobs"]["content"]) if ids else ()
            labels = {span["version"] for span in choice.get("weight_versions") or ()}
        except (LookupError, TypeError):
            raise EngineError(f"{self.url} gave no tokens with log-probs: {response!r:.200}") from None
        self._last_reply_labels = labels
        if self.version is not None and labels - {str(self.version)}:
            cause = "it was restarted, or another run uses it"
            raise WrongVersion(f"{self.url} no longer has version {self.version}: {cause}", None, retryable=False)
        if NOT_FINITE_LOGPROB in logprobs:
            raise EngineError(f"{self.url} gave log-probs that are not finite; its logits may overflow in this dtype")
        if finish not in ("stop", "length"):
            raise EngineError(f"{self.url} ended a reply with '{finish}'")
        return Completion(ids=ids, logprobs=logprobs, versions=(self.version or 0,) * len(ids), finish=finish)

    async def is_healthy(self) -> bool:
        """Return whether the server answers its health check soon."""
        with suppress(EngineError, TimeoutError):
            async with asyncio.timeout(HEALTH_CHECK_SECONDS):
                await self.call("/health")
                return True
        return False

    async def count_computed_tokens(self) -> float | None:
        """Return how many tokens the server has ever computed, or None if it keeps no statistics."""
        try:
            counts = TOKEN_COUNTER.findall(str(await self.call_once("/metrics")))
        except ServerError as error:
            if error.status is None or error.retryable:
                raise
            return None  # a proxy does not pass the route on
        return sum(map(float, counts)) if counts else None

    async def pause(self) -> None:
        """Let running requests finish, hold new ones, and drop the prefix cache."""
        await self.call_once("/pause?mode=wait&clear_cache=true", {})

    async def resume(self) -> None:
        """End a pause."""
        await self.call_once("/resume", {})

    async def reload(self, path: str) -> None:
        """Load all weights from a Hugging Face name or folder. The server should be paused."""
        await self.call_once("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})

    async def set_version_label(self, label: str) -> None:
        """Name the current weights. The server returns this label with each reply."""
        await self.call_once("/update_weight_version", {"new_version": label})

    async def check(self, requirements: ServerRequirements, template: Template) -> None:
        """Begin to use the server. If it does not meet `requirements`, raise a ConfigError on how to start it."""
        # On a host with no GPU, a user's server may be on a CPU too. There a seeded request can kill it, unless it has
        # --no-enable-chunked-prefill, as those that sandgym starts do.
        self._sends_seeds = self.process is not None or requirements.device.type != "cpu"
        self.version = None
        self.adapter_name = None
        self.last_probe = None
        self.failed_requests = 0
        try:
            await self._check_vllm_version()
            await self._check_model(requirements)
            await self._check_tokenizer(template)
            if requirements.sync:
                await self._reset_after_earlier_run(requirements)
            await self._check_sampling(requirements, template)
            if requirements.sync == "lora":
                await self._check_lora_routes()
        except EngineError as error:
            is_unauthorized = isinstance(error, ServerError) and error.status == 401
            hint = f"; put its key in ${self._api_key_env}" if is_unauthorized else ""
            raise ConfigError(f"engine: {error}{hint}") from None
        except (LookupError, TypeError, ValueError):
            raise ConfigError(f"engine.urls: {self.url} does not answer as vLLM does") from None

    async def _check_vllm_version(self) -> None:
        tested = ".".join(map(str, TESTED_VLLM_VERSION))
        with self._explain_missing_route(start_with=f"vLLM {tested}, and give its address with no /v1"):
            running = (await self.call("/version"))["version"]
        major_minor = tuple(map(int, re.findall(r"\d+", running)[:2]))
        if major_minor < TESTED_VLLM_VERSION:
            raise EngineError(f"{self.url} runs vLLM {running}, and sandgym needs {tested} or newer")
        if major_minor > TESTED_VLLM_VERSION:
            log.warning("%s runs vLLM %s, and sandgym is tested with %s", self.url, running, tested)

    async def _check_model(self, requirements: ServerRequirements) -> None:
        """Note which model the server has, and check its context length."""
        cards = (await self.call("/v1/models"))["data"]
        base_card, *_ = (card for card in cards if not card.get("parent"))  # an adapter has a parent
        self.served_model_name = base_card["id"]
        self.original_model_path = base_card["root"]
        if base_card["max_model_len"] < requirements.context:
            raise EngineError(f"start {self.url} with --max-model-len {requirements.context}, or lower limits.context")
        expected_names = {requirements.model, os.path.abspath(os.path.expanduser(requirements.model))}
        is_expected_model = self.served_model_name in expected_names or self.original_model_path in expected_names
        if not requirements.sync and not is_expected_model:  # in training, the probe catches a wrong model
            log.warning("%s serves %s, which is what will be evaluated", self.url, self.original_model_path)

    async def _check_tokenizer(self, template: Template) -> None:
        text = PROBE_TEXT + " naïve\n\t42" + template.decode([template.end_of_turn_id])
        body = {"model": self.served_model_name, "prompt": text, "add_special_tokens": False}
        response = await self.call("/tokenize", body)
        if tuple(response["tokens"]) != template.encode(text):
            raise EngineError(f"{self.url} serves {self.original_model_path}, whose tokenizer is not that of `model`")

    async def _reset_after_earlier_run(self, requirements: ServerRequirements) -> None:
        """Reload the original model if an earlier run left the server unfit for this one.

        A killed run can leave it paused, half-way through a sync. A finished run leaves its weights, and this run's
        adapters must not go on top of those.
        """
        with self._explain_missing_route(start_with="VLLM_SERVER_DEV_MODE=1 in its environment"):
            is_paused = (await self.call("/is_paused"))["is_paused"]
        is_trained = (await self.call("/weight_info"))["weight_version"] != DEFAULT_VERSION_LABEL
        if is_paused or (is_trained and requirements.sync == "lora"):
            await self.pause()
            await self.reload(self.original_model_path)
            await self.resume()

    async def _check_sampling(self, requirements: ServerRequirements, template: Template) -> None:
        """Check that the server samples token ids and, for training, that it reports processed log-probs."""
        request = Request(prompt=template.encode("The"), max_tokens=1, stop=frozenset(), temperature=1, seed=0)
        with self._explain_missing_route(start_with="--enable-scale-out"):
            reply = await self.generate(request, top_k=1)
        # With one candidate left, a processed log-prob is 0, and a raw one is not.
        if requirements.sync and reply.logprobs[0] < -1e-4:
            raise EngineError(f"start {self.url} with --logprobs-mode processed_logprobs")
        if not requirements.sync and self._last_reply_labels - {DEFAULT_VERSION_LABEL}:
            log.warning("%s may hold the weights of a training run; restart it to evaluate its own model", self.url)

    async def _check_lora_routes(self) -> None:
        routes = (await self.call("/openapi.json"))["paths"]
        if "/v1/load_lora_adapter" not in routes:
            raise EngineError(f"start {self.url} with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")

    @contextmanager
    def _explain_missing_route(self, start_with: str) -> Iterator[None]:
        """Turn a 403 or a 404 into an error that says what to start the server with."""
        try:
            yield
        except ServerError as error:
            if error.status in (403, 404):
                raise EngineError(f"start {self.url} with {start_with}") from None
            raise
