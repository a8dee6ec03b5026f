"""An agent program that streams a conversation with tool calls through an official client. It runs in a sandbox."""

import json
import os
import subprocess
import sys

TASK = os.environ["SANDGYM_INSTRUCTION"]
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}


def run(arguments):
    return subprocess.getoutput(arguments["command"])


def use_chat_completions():
    import openai

    client = openai.OpenAI(max_retries=0)
    [model] = client.models.list()
    tools = [{"type": "function", "function": {"name": "run", "parameters": SCHEMA, "strict": True}}]
    messages = [{"role": "user", "content": TASK}]
    while True:
        with client.chat.completions.stream(model=model.id, messages=messages, tools=tools) as stream:
            message = stream.get_final_completion().choices[0].message
        print(getattr(message, "reasoning_content", ""), message.content, sep="|")
        messages.append(message)
        if not message.tool_calls:
            return
        for call in message.tool_calls:
            output = run(json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": output})


def use_messages():
    import anthropic

    client = anthropic.Anthropic(max_retries=0)
    [model] = client.models.list()
    messages = [{"role": "user", "content": TASK}]
    request = {"model": model.id, "tools": [{"name": "run", "input_schema": SCHEMA}], "messages": messages}
    while True:
        request["system"] = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={len(messages)};"},
            {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
        ]
        count = client.messages.count_tokens(**request).input_tokens
        with client.messages.stream(max_tokens=999, **request) as stream:
            message = stream.get_final_message()
        assert count == message.usage.input_tokens
        thinking, text = ("".join(getattr(b, name, "") for b in message.content) for name in ("thinking", "text"))
        print(thinking, text, sep="|")
        if message.stop_reason != "tool_use":
            return
        uses = [block for block in message.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": use.id, "content": run(use.input)} for use in uses]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
        messages.append({"role": "system", "content": "A reminder."})


def use_responses():
    import openai

    client = openai.OpenAI(max_retries=0)
    items = [{"role": "user", "content": TASK}]
    request = {"model": "any", "tools": [{"type": "function", "name": "run", "parameters": SCHEMA}], "input": items}
    while True:
        count = client.responses.input_tokens.count(**request).input_tokens
        with client.responses.stream(**request) as stream:
            response = stream.get_final_response()
        assert count == response.usage.input_tokens
        reasoning = "".join(item.content[0].text for item in response.output if item.type == "reasoning")
        print(reasoning, response.output_text, sep="|")
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return
        items += response.output
        for call in calls:
            output = run(json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": output})


globals()[f"use_{sys.argv[1]}"]()
