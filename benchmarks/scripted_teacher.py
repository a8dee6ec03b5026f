"""A chat completions endpoint on loopback that solves the starter tasks by tool calls, as an API model would.

It is a script, and no model: it reads the task's words from the instruction, and reasons in one sentence.
"""

import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import TestServer

# What an instruction matches, the reasoning, and the command.
SOLUTIONS = (
    (r"Read (\S+), then delete", "The note names the file.", "rm $(cat {0})"),
    (r"(?:Delete the file|Remove|Get rid of) (\S+\.txt)", "rm removes it.", "rm {0}"),
    (r"(?:Rename|name of) (\S+) to (\S+\.txt)", "mv renames it.", "mv {0} {1}"),
    (r"(?:Copy|copy of) (\S+) (?:to|named) (\S+\.txt)", "cp copies it.", "cp {0} {1}"),
    (r'(\w+\.py).* prints "(\w+)"', "echo writes it.", "echo 'print(\"{1}\")' > {0}"),
)


async def complete(request: web.Request) -> web.Response:
    messages = (await request.json())["messages"]
    reasoning, function = "That is all.", {"name": "submit", "arguments": "{}"}
    for pattern, thought, command in SOLUTIONS:
        if messages[-1]["role"] == "user" and (match := re.search(pattern, messages[-1]["content"])):
            reasoning = thought
            function = {"name": "shell", "arguments": json.dumps({"command": command.format(*match.groups())})}
            break
    call = {"id": f"call-{len(messages)}", "type": "function", "function": function}
    message = {"role": "assistant", "content": None, "reasoning_content": reasoning, "tool_calls": [call]}
    return web.json_response({"choices": [{"message": message, "finish_reason": "tool_calls"}]})


@asynccontextmanager
async def serve_teacher() -> AsyncIterator[str]:
    """Serve for the length of the block, and yield the endpoint's URL."""
    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    async with TestServer(app) as server:
        yield str(server.make_url("/v1"))
