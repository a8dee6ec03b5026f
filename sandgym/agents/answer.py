"""The agent that plays tasks which only want an answer."""

from collections.abc import Sequence

from sandgym.agents.base import Agent, uses_model
from sandgym.envs.env import Env
from sandgym.envs.task import Task
from sandgym.errors import PolicyLimit
from sandgym.policy.chat import Chat
from sandgym.records import Message


class AnswerAgent:
    """Shows the model the instruction, and gives its one reply, less any reasoning, as the answer."""

    def replies_for(self, commands: Sequence[str]) -> list[str]:
        """Return the reply with which a model would give a solution, whose last item is the answer."""
        return list(commands[-1:])

    async def run(self, env: Env, chat: Chat) -> None:
        reply = await chat.complete([Message("user", env.instruction)])
        await env.step(reply.content.strip())
        if reply.cut:
            raise PolicyLimit("tokens")


def choose_agent(agent: Agent, task: Task) -> Agent:
    """Return the agent that plays `task`. A model that only has to answer has no use for the run's agent loop."""
    return AnswerAgent() if task.answer_only and uses_model(agent) else agent
