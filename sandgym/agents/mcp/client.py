"""The tools of an MCP server, called through the official client."""

import asyncio
import json
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from mcp import Client, types

from sandgym.agents.function_tools import Tool, describe_call
from sandgym.agents.mcp.servers import McpServer
from sandgym.agents.mcp.transports import open_transport
from sandgym.envs.env import Env
from sandgym.errors import ProviderError, error_message, first_error
from sandgym.policy.rendering.openai_format import ILLEGAL_NAME_CHARACTER, MAX_NAME_LENGTH, make_tool_spec
from sandgym.providers.shell.clipping import clip_text
from sandgym.records import ToolCall, ToolSpec, Turn
from sandgym.utils.aio import run_shielded

START_SECONDS = 60
CLOSE_SECONDS = 2


@dataclass(frozen=True)
class _Connection:
    """A connected server, its tools, and the HTTP statuses with which it has been out of service."""

    server: McpServer
    client: Client
    tools: list[types.Tool]
    outages: list[int]


@dataclass(frozen=True)
class _McpTool:
    """One tool of a connected server. `name` is the server's own name for it."""

    connection: _Connection
    name: str
    spec: ToolSpec

    async def run(self, env: Env, call: ToolCall) -> Turn:
        result = await self._call(env, call.arguments)
        return env.note(clip_text(result, env.limits.observation_bytes), describe_call(call))

    async def _call(self, env: Env, arguments_json: str) -> str:
        """Call the tool, and return its result or its error as text for the model.

        The model may have broken a server of the task's own, but not a remote one, whose outage raises ProviderError.
        """
        try:
            arguments = json.loads(arguments_json)
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            return "Bad arguments: they must be a JSON object"
        connection = self.connection
        connection.outages.clear()
        seconds = env.limits.command_seconds
        try:
            async with asyncio.timeout(seconds):
                return _format_result(await connection.client.call_tool(self.name, arguments))
        except Exception as error:
            if connection.server.is_remote:
                await _check_service(env, connection)
            return f"[timed out after {seconds:.3g} s]" if isinstance(error, TimeoutError) else f"Error: {error}"


@asynccontextmanager
async def connect_tools(env: Env, server: McpServer, taken_names: Collection[str]) -> AsyncIterator[dict[str, Tool]]:
    """Connect to a server, and yield its tools by name. A name that is taken gets the server's in front."""
    async with _connect(env, server) as connection:
        tools: dict[str, Tool] = {}
        for tool in connection.tools:
            name = _make_legal_name(tool.name)
            if name in taken_names or name in tools:
                name = _make_legal_name(f"{server.name}__{tool.name}")
            tools[name] = _McpTool(connection, tool.name, make_tool_spec(name, tool.description, tool.input_schema))
        yield tools


async def _check_service(env: Env, connection: _Connection) -> None:
    """After a failed call, raise ProviderError if the server said that it is down, or takes no new connection."""
    if connection.outages:
        raise ProviderError(f"the MCP server '{connection.server.name}' answered {connection.outages[-1]}")
    async with _connect(env, connection.server):
        return


@asynccontextmanager
async def _connect(env: Env, server: McpServer) -> AsyncIterator[_Connection]:
    connected: asyncio.Future[_Connection] = asyncio.get_running_loop().create_future()
    closing = asyncio.Event()
    outages: list[int] = []

    # The client cancels the task that holds it when its connection fails, so it gets a task of its own.
    async def hold_connection() -> None:
        transport = open_transport(env, server, outages.append)
        # The server is not trusted, so its schemas are not run here.
        async with Client(transport, validate_tool_results=False, cache=None) as client:
            connected.set_result(_Connection(server, client, await _list_tools(client), outages))
            await closing.wait()

    async def disconnect() -> None:
        closing.set()
        await asyncio.wait([holder], timeout=CLOSE_SECONDS if connected.done() else 0)
        holder.cancel()
        await asyncio.gather(holder, return_exceptions=True)

    holder = asyncio.create_task(hold_connection())
    try:
        with env.clock.paused("sandbox"):
            endings: list[asyncio.Future[Any]] = [connected, holder]
            await asyncio.wait(endings, timeout=START_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if not connected.done():
            failure = holder.exception() if holder.done() else None
            reason = f"no answer within {START_SECONDS} s"
            if isinstance(failure, Exception):
                reason = error_message(first_error(failure))
            problem = f"could not connect to the MCP server '{server.name}': {reason}"
            raise ProviderError(problem) if server.is_remote else env.make_sandbox_error(problem)
        yield connected.result()
    finally:
        with env.clock.paused("sandbox"):
            await run_shielded(disconnect())


async def _list_tools(client: Client) -> list[types.Tool]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def _make_legal_name(name: str) -> str:
    return ILLEGAL_NAME_CHARACTER.sub("_", name)[-MAX_NAME_LENGTH:]


def _format_result(result: types.CallToolResult) -> str:
    parts = []
    for part in result.content:
        if isinstance(part, types.TextContent):
            parts.append(part.text)
        elif isinstance(part, types.EmbeddedResource) and isinstance(part.resource, types.TextResourceContents):
            parts.append(part.resource.text)
        elif isinstance(part, types.ResourceLink):
            parts.append(str(part.uri))
        else:
            parts.append(f"[{part.type} left out]")
    if not parts and result.structured_content is not None:
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    text = "\n".join(parts)
    return f"Error: {text}" if result.is_error else text
