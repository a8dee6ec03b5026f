"""The tools of an MCP server, called through the official client."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from mcp import Client, MCPError, types

from sandgym.agents.function_tools import Tool, describe_call
from sandgym.agents.mcp.servers import McpServer
from sandgym.agents.mcp.transports import open_transport
from sandgym.envs.env import Env
from sandgym.errors import ProviderError, error_message, first_error
from sandgym.providers.shell.clipping import clip_text
from sandgym.records import ToolCall, ToolSpec, Turn
from sandgym.utils.aio import run_shielded

START_SECONDS = 60
CLOSE_SECONDS = 2
MAX_NAME_LENGTH = 64  # which endpoints enforce


@dataclass(frozen=True)
class _McpTool:
    """One tool of a connected server. `name` is the server's own name for it."""

    server: McpServer
    client: Client
    name: str
    spec: ToolSpec

    async def run(self, env: Env, call: ToolCall) -> Turn:
        result = await self._call(call.arguments, env.limits.command_seconds)
        return env.note(clip_text(result, env.limits.observation_bytes), describe_call(call))

    async def _call(self, arguments_json: str, seconds: float) -> str:
        """Return what the model is shown. It may have broken a server of the task's own, but not a remote one."""
        try:
            arguments = json.loads(arguments_json)
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            return "Bad arguments: they must be a JSON object"
        try:
            async with asyncio.timeout(seconds):
                return _format_result(await self.client.call_tool(self.name, arguments))
        except TimeoutError:
            return f"[timed out after {seconds:.3g} s]"
        except Exception as error:
            is_outage = isinstance(error, MCPError) and error.code in (types.CONNECTION_CLOSED, types.INTERNAL_ERROR)
            if is_outage and self.server.is_remote:
                raise ProviderError(f"the MCP server '{self.server.name}' failed: {error}") from None
            return f"Error: {error}"


@asynccontextmanager
async def connect_tools(env: Env, server: McpServer, taken_names: Collection[str]) -> AsyncIterator[dict[str, Tool]]:
    """Connect to a server, and yield its tools by name. A name that is taken gets the server's in front."""
    connected: asyncio.Future[tuple[Client, list[types.Tool]]] = asyncio.get_running_loop().create_future()
    closing = asyncio.Event()

    # The client cancels the task that holds it when its connection fails, so it gets a task of its own.
    async def hold_connection() -> None:
        # The server is not trusted, so its schemas are not run here.
        async with Client(open_transport(env, server), validate_tool_results=False, cache=None) as client:
            connected.set_result((client, await _list_tools(client)))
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
            problem = f"the MCP server '{server.name}' did not start: {reason}"
            raise ProviderError(problem) if server.is_remote else env.make_sandbox_error(problem)
        client, listed = connected.result()
        tools: dict[str, Tool] = {}
        for tool in listed:
            name = _make_legal_name(tool.name)
            if name in taken_names or name in tools:
                name = _make_legal_name(f"{server.name}__{tool.name}")
            function = {"name": name, "description": tool.description or "", "parameters": tool.input_schema}
            tools[name] = _McpTool(server, client, tool.name, {"type": "function", "function": function})
        yield tools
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
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[-MAX_NAME_LENGTH:]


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
