"""An agent that calls tools in its model's own format."""

import json
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.util import find_spec

from sandgym import plugins
from sandgym.agents.conversation import Conversation, format_observation
from sandgym.agents.file_tools import edit, view
from sandgym.agents.function_tools import FunctionTool, Tool, ToolFunction, describe_call
from sandgym.agents.mcp.servers import read_mcp_servers
from sandgym.envs.env import Env
from sandgym.envs.task import Task
from sandgym.errors import ConfigError, PolicyLimit
from sandgym.policy.chat import Chat
from sandgym.policy.rendering.openai_format import NOT_RUN
from sandgym.policy.reply import Reply
from sandgym.providers.base import Capabilities
from sandgym.records import Message, ToolCall, Turn

SYSTEM = "You work in a Linux sandbox, by calling tools. When the task is done, call submit."
CUT_OFF = "Your answer was too long and was cut off. Make one short tool call."


# The model sees the names, parameters and docstrings of these three functions.


async def shell(env: Env, command: str) -> Turn:
    """Run a command in a bash shell, which keeps its folder and variables."""
    return await env.step(command)


async def ask_user(env: Env, question: str) -> Turn:
    """Ask the person who set the task."""
    return await env.ask(question)


async def submit(env: Env) -> Turn | None:
    """Hand in the finished work."""
    return await env.submit()


class ToolsAgent:
    """Has the model call the built-in tools, any custom ones, and those of the task's MCP servers. A call is a turn."""

    uses_mcp = True

    def __init__(
        self, system: str = SYSTEM, tools: str | Sequence[str | ToolFunction] = (), drop_old_output: bool = False
    ) -> None:
        """`system` is the system prompt, and `tools` are custom tool functions, or their names as module:attr."""
        if not isinstance(drop_old_output, bool):
            raise ConfigError("agent.drop_old_output: it must be true or false")
        listed = [tools] if isinstance(tools, str) else tools
        custom = [plugins.load(tool) if isinstance(tool, str) else tool for tool in listed]
        functions: list[ToolFunction] = [shell, view, edit, *custom, ask_user, submit]
        described = [FunctionTool.from_function(function, is_built_in=function not in custom) for function in functions]
        self.system = system
        self.drop_old_output = drop_old_output
        self.can_branch = not custom  # a branch would run them again
        self._tools = {tool.function.__name__: tool for tool in described}

    def check_task(self, task: Task, capabilities: Capabilities) -> None:
        """Raise ConfigError unless the task's MCP servers can be used."""
        if not read_mcp_servers(task):
            return
        if not find_spec("mcp"):
            raise ConfigError("its MCP servers need the official client; run: pip install 'sandgym[mcp]'")
        if not capabilities.streams:
            raise ConfigError("its MCP servers need the capability streams, which the provider lacks")

    def replies_for(self, commands: Sequence[str]) -> list[Message]:
        """Return the replies with which a model would run `commands` and submit."""
        calls = [ToolCall("shell", json.dumps({"command": command}, ensure_ascii=False)) for command in commands]
        return [Message("assistant", "", (call,)) for call in (*calls, ToolCall("submit", "{}"))]

    async def run(self, env: Env, chat: Chat) -> None:
        """Run the model's tool calls until its submission is accepted or it runs out of turns."""
        conversation = Conversation(env, chat, self.make_opening(env), drop_old_output=self.drop_old_output)
        async with self._open_tools(env) as tools:
            while True:
                reply = await conversation.sample_reply([tool.spec for tool in tools.values()])
                if reply.tool_calls and not reply.cut:
                    for call in reply.tool_calls:
                        turn = await self.act(env, call, tools)
                        if turn is None:
                            return
                        result = Message("tool", self.format_observation(turn), tool_call_id=call.id)
                        conversation.add_observation(result, turn)
                else:
                    for call in reply.tool_calls:
                        conversation.add_observation(Message("tool", NOT_RUN, tool_call_id=call.id))
                    conversation.add_observation(Message("user", env.note(_explain_unusable_reply(reply)).observation))
                if not env.turns_left:
                    raise PolicyLimit("tokens" if reply.cut else "turns")

    def make_opening(self, env: Env) -> list[Message]:
        """Return the messages that come before the model's first reply."""
        messages = [Message("system", self.system)] if self.system else []
        return [*messages, Message("user", env.instruction)]

    async def act(self, env: Env, call: ToolCall, tools: Mapping[str, Tool]) -> Turn | None:
        """Spend a turn on one call. Returns None if it submits the work, and that is accepted."""
        if call.name not in tools:
            problem = f"There is no tool {json.dumps(call.name)}. The tools are: {', '.join(tools)}."
            return env.note(problem, describe_call(call))
        if not env.turns_left:
            raise PolicyLimit("turns")
        return await tools[call.name].run(env, call)

    def format_observation(self, turn: Turn) -> str:
        """Return what the model is shown of a turn."""
        return format_observation(turn)

    @asynccontextmanager
    async def _open_tools(self, env: Env) -> AsyncIterator[Mapping[str, Tool]]:
        """Yield the episode's tools by name, with the task's MCP servers connected."""
        tools: dict[str, Tool] = {
            name: tool for name, tool in self._tools.items() if tool.function is not ask_user or env.has_user
        }
        async with AsyncExitStack() as stack:
            for server in read_mcp_servers(env.task):
                from sandgym.agents.mcp.client import connect_tools

                tools |= await stack.enter_async_context(connect_tools(env, server, taken_names=set(tools)))
            yield tools


def _explain_unusable_reply(reply: Reply) -> str:
    """Tell the model why nothing in its reply was run."""
    if reply.cut:
        return CUT_OFF
    if reply.problem:
        return f"The tool call is malformed: {reply.problem}"
    return "No tool call found. Call a tool."
