"""Writing messages and tools as the JSON of OpenAI's chat completions, which chat templates take too."""

import re
from typing import Any

from sandgym.records import Message, ToolSpec

# What endpoints require of a tool's name.
ILLEGAL_NAME_CHARACTER = re.compile(r"[^A-Za-z0-9_-]")
MAX_NAME_LENGTH = 64

NOT_RUN = "[not run]"  # the result of a call that was skipped, since every call must have one


def make_tool_spec(name: str, description: str | None, parameters: dict[str, Any] | None) -> ToolSpec:
    """Describe a tool in OpenAI's JSON. `parameters` is the JSON schema of its arguments, if it has any."""
    schema = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": schema}}


def to_openai_message(message: Message) -> dict[str, Any]:
    """Convert a `Message` to OpenAI's JSON."""
    converted: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.tool_calls:
        converted["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    if message.role == "tool":
        converted["tool_call_id"] = message.tool_call_id
    return converted
