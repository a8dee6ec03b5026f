"""An agent that runs an unmodified program inside the sandbox, and serves its model requests through the gateway."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from pydantic import Field, PositiveFloat

from sandgym.agents.gateway.codecs.base import MODEL
from sandgym.agents.gateway.relay_client import Launch, RelayClient
from sandgym.agents.gateway.server import Gateway
from sandgym.agents.gateway.session import Session
from sandgym.envs.env import Env
from sandgym.envs.terminal import render_output
from sandgym.errors import PolicyLimit, ProviderError
from sandgym.policy.chat import Chat
from sandgym.records import Turn
from sandgym.utils.aio import run_until_first
from sandgym.utils.settings import Settings


@dataclass(frozen=True)
class ModelAccess:
    """What a program must know of the model: the gateway's root as the sandbox sees it, and the episode's key."""

    url: str
    key: str
    context: int | None


class ExternalAgent(Settings):
    """Runs any program that uses chat completions, Anthropic's Messages or OpenAI's Responses."""

    needs_loopback: ClassVar[bool] = True

    command: str = Field(min_length=1)
    """The shell command that starts the program in the sandbox. It finds the task in `$SANDGYM_INSTRUCTION`, and the
    model through the usual variables of OpenAI's and Anthropic's clients."""
    env: Mapping[str, str] = Field(default_factory=dict)
    """Extra environment variables for the program."""
    idle_seconds: PositiveFloat = 600
    """How long the program may go without a model request. After that it is stopped, and its work is graded."""
    python: str = "python3"
    """The Python in the sandbox, 3.7 or newer, that runs the relay between the program and the model."""

    async def run(self, env: Env, chat: Chat) -> None:
        """Start the program, and answer its requests until it exits or reaches a limit."""
        session = Session(env, chat)

        def make_launch(url: str) -> Launch:
            return self._make_launch(env, ModelAccess(url, session.secret, chat.context))

        async with Gateway(session) as gateway:
            ending = await run_until_first(
                session.raise_when_ended(),
                RelayClient(env, self.python).run_program(make_launch, gateway.accept),
                session.raise_when_idle(self.idle_seconds),
            )
        session.check_client_timeout()
        output = render_output(ending.output)
        if not env.has_acted:
            raise ProviderError(f"agent.command exited with {ending.status} before any reply: {output.strip()[-400:]}")
        env.record(Turn(self.command, output, ending.status))
        if session.overflowed:
            raise PolicyLimit("context")

    def _make_launch(self, env: Env, model: ModelAccess) -> Launch:
        variables = {
            "SANDGYM_INSTRUCTION": env.instruction,
            "ANTHROPIC_BASE_URL": model.url,
            **dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], f"{model.url}/v1"),
            **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], model.key),
            **dict.fromkeys(["OPENAI_MODEL", "ANTHROPIC_MODEL"], MODEL),
        }
        return Launch(self.command, {**self.env, **variables})
