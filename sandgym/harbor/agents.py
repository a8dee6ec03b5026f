"""Runs Harbor's host-side agents, with their model calls sent through the gateway so that they can be trained."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harbor.agents.factory import AgentFactory
from harbor.models.agent.context import AgentContext
from harbor.models.task.config import EnvironmentConfig
from harbor.models.trial.paths import TrialPaths
from pydantic import Field

from sandgym.agents.gateway.codecs.base import MODEL
from sandgym.agents.gateway.server import Gateway
from sandgym.agents.gateway.session import Session
from sandgym.envs.env import Env
from sandgym.errors import PolicyLimit, ProviderError, SandgymError
from sandgym.harbor.environments import LocalEnvironment
from sandgym.policy.chat import Chat
from sandgym.records import Turn
from sandgym.utils.aio import run_until_first
from sandgym.utils.settings import Settings

DEFAULT_OPTIONS = {
    "record_terminal_session": False,  # which would install asciinema
    "model_info": {
        "max_input_tokens": 10**6,
        "max_output_tokens": 10**6,
        "input_cost_per_token": 0,
        "output_cost_per_token": 0,
    },
}


class Terminus2(Settings):
    """Harbor's terminus-2 agent, which runs on the host. It needs the `harbor` extra, and tmux in the sandbox."""

    options: Mapping[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the constructor of Harbor's agent."""
    import_path: str = "harbor.agents.terminus_2:Terminus2"
    """The agent's class, as `module:attr`: a subclass of Harbor's Terminus2, or another Harbor agent that takes
    `api_base` and `llm_kwargs`."""

    async def run(self, env: Env, chat: Chat) -> None:
        """Serve the gateway on loopback, and run the agent against it until the agent or the episode ends."""
        session = Session(env, chat)
        async with Gateway(session) as gateway, gateway.listen() as url:
            await run_until_first(session.raise_when_ended(), self._run_harbor_agent(env, session, f"{url}/v1"))

    async def _run_harbor_agent(self, env: Env, session: Session, url: str) -> None:
        """Run the agent in the episode's sandbox. Its crash aborts the episode only if the model has not acted yet."""
        with tempfile.TemporaryDirectory(prefix="sandgym-") as scratch:
            environment = LocalEnvironment(
                Path(scratch), "task", "sandgym", TrialPaths(Path(scratch)), EnvironmentConfig()
            )
            options = {**DEFAULT_OPTIONS, **self.options, "api_base": url}
            options["llm_kwargs"] = {**self.options.get("llm_kwargs", {}), "api_key": session.secret}
            agent = AgentFactory.create_agent_from_import_path(
                self.import_path, Path(scratch), f"openai/{MODEL}", **options
            )
            async with environment.attach_sandbox(env.sandbox, env.current_step.acting.user):
                try:
                    await agent.setup(environment)
                    await agent.run(env.instruction, environment, AgentContext())
                except SandgymError:
                    raise
                except Exception as error:
                    session.check_client_timeout()
                    description = f"{type(error).__name__}: {str(error)[-400:]}"
                    if not env.has_acted:
                        raise ProviderError(f"Harbor's agent failed before any reply: {description}") from error
                    # As when the model killed its terminal, or would not stop talking.
                    env.record(Turn(None, f"[{description}]", None))
                    raise PolicyLimit("context" if session.overflowed else "the agent's program gave up") from error
