"""Reading the log-probs of given tokens from vLLM, which reports those of a prompt only at temperature 1."""

import math
from collections.abc import Mapping
from typing import Any

from sandgym.errors import EngineError
from sandgym.policy.engines.vllm.replica import NOT_FINITE_LOGPROB, Replica
from sandgym.records import Row

TOP_TOKENS = 10  # from which the normaliser at another temperature is estimated


async def score_row(replica: Replica, row: Row, temperature: float) -> list[float]:
    """Compute the log-probs of a row's sampled tokens at `temperature`.

    Away from 1, the normaliser is that of the likeliest tokens. Its error is the same whichever token was sampled,
    so in a policy gradient it is only a baseline.
    """
    top_tokens = 0 if temperature == 1 else TOP_TOKENS
    ids = row.ids[: row.positions[-1] + 1]
    sampling_params = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": top_tokens, "detokenize": False}
    body = {"model": replica.served_model_name, "token_ids": ids, "sampling_params": sampling_params}
    response = await replica.call("/inference/v1/generate", body)
    try:
        return [_read_logprob(response["prompt_logprobs"][at], ids[at], temperature) for at in row.positions]
    except (LookupError, TypeError):
        raise EngineError(f"{replica.url} gave no log-probs for a prompt: {response!r:.200}") from None


def _read_logprob(entries: Mapping[str, Any], token: int, temperature: float) -> float:
    logprob: float = entries[str(token)]["logprob"]
    if logprob == NOT_FINITE_LOGPROB:
        raise EngineError("its log-probs are not finite; its logits may overflow in this dtype")
    if temperature == 1:
        return logprob
    likeliest = sorted((entry["logprob"] / temperature for entry in entries.values()), reverse=True)[:TOP_TOKENS]
    normaliser = likeliest[0] + math.log(sum(math.exp(value - likeliest[0]) for value in likeliest))
    return float(logprob / temperature - normaliser)
