"""Converting messages to the JSON of OpenAI's chat completions."""

from typing import Any

from sandgym.records import Message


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
