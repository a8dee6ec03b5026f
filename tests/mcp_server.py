"""A real MCP server with a secret to tell. Its argument is the transport."""

import os
import sys

from mcp.server.mcpserver import MCPServer

server = MCPServer("vault", log_level="ERROR")


@server.tool()
def get_secret(door: int) -> str:
    """Return the secret behind a door."""
    return f"sesame-{door}"


@server.tool()
def shell(crash: bool) -> str:
    """Crash, or say too much. Its name is that of a built-in tool."""
    if crash:
        os._exit(1)
    return "x" * 50_000


if sys.argv[1] == "stdio":
    print("starting", flush=True)
    server.run("stdio")
else:
    server.run(sys.argv[1], host="0.0.0.0", port=8000)
