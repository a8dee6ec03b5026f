"""Loading models that are not trained: one that is evaluated, and the co-players'."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack

from sandgym.envs.clock import Clock
from sandgym.envs.coplayers import ReplyFunction
from sandgym.envs.limits import Limits
from sandgym.loops.config import Config
from sandgym.policy.chat import ChatModel
from sandgym.policy.config import OpenAIConfig, Sampling
from sandgym.records import Message
from sandgym.runs.checkpoints import check_model_weights
from sandgym.utils.seeds import derive_seed

RECENT_MESSAGE_BYTES = 600, 600, 600, 600, 3000  # of the last five, so that they fit a context of 8,192 tokens


async def load_chat_model(config: Config, model: str, stack: AsyncExitStack) -> ChatModel:
    """Start or connect to `model` on the config's engine, until `stack` closes. An endpoint needs no torch."""
    if isinstance(config.engine, OpenAIConfig):
        from sandgym.policy.engines.openai.endpoint import Endpoint

        endpoint = Endpoint(config.engine, model, config.sampling)
        stack.push_async_callback(endpoint.server.close)
        return endpoint
    from sandgym.loops.serving.inference import serve

    await asyncio.to_thread(check_model_weights, model)
    inference = await stack.enter_async_context(serve(config, model))
    return inference.policy


async def load_coplayer_model(config: Config, stack: AsyncExitStack) -> Callable[[int], ReplyFunction] | None:
    """Load the co-players' model, if one is set. Returns a function from an episode's seed to its reply function."""
    coplayers = config.coplayers
    if not coplayers.model:
        return None
    limits = Limits(tokens_per_turn=coplayers.tokens_per_turn)
    settings: dict[str, object] = {
        "engine": coplayers.engine,
        "sampling": Sampling(temperature=coplayers.temperature),
        "limits": limits,
        "template_options": {},
        "renderer": "auto",
    }
    model = await load_chat_model(config.model_copy(update=settings), coplayers.model, stack)

    def reply_function_for(seed: int) -> ReplyFunction:
        async def reply(messages: Sequence[Message]) -> str:
            # Each reply has a chat of its own, which no trainer sees.
            chat = model.chat(limits, Clock(), derive_seed(seed, "co-player", len(messages)))
            return (await chat.complete(_truncate_history(messages))).content

        return reply

    return reply_function_for


def _truncate_history(messages: Sequence[Message]) -> list[Message]:
    """Keep the system prompt and the ends of the last messages.

    Otherwise the agent could overflow this model's context, and so abort its own episode.
    """
    system, *history = messages
    recent = history[-len(RECENT_MESSAGE_BYTES) :]
    truncated = [system]
    for message, max_bytes in zip(recent, RECENT_MESSAGE_BYTES[-len(recent) :], strict=True):
        tail = message.content.encode(errors="replace")[-max_bytes:]
        truncated.append(Message(message.role, tail.decode(errors="ignore")))
    return truncated
