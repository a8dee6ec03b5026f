"""What the gateway adds to a request with a history of 30,000 tokens, in each protocol.

A program in a `local` sandbox times whole requests to an engine that takes no time. The gateway adds all of that but
`Chat.complete`, which any agent pays for. The peer is a server in the same sandbox that only parses the request.
"""

import asyncio
import json
import statistics
import time
from collections.abc import Iterator
from functools import partial

from growth import InstantEngine
from measure import MODEL, Comparison, Metrics, measure_medians, run_in_subprocess

import sandgym

ROUTES = "chat/completions", "messages", "responses"
HISTORY_TOKENS = 30_000

PROGRAM = """
import http.client, http.server, json, os, socket, statistics, time

ROUTE = os.environ["ROUTE"]
OUTPUT = "\\n".join(f"def handle(request): return request.path + {number!r}" for number in "abcdefghijklmnopqrst")
schema = {"type": "object", "properties": {f"option{n}": {"type": "string"} for n in range(5)}}
functions = [{"name": f"tool{n}", "description": "Does a thing. " * 40, "parameters": schema} for n in range(20)]
tools = {
    "chat/completions": [{"type": "function", "function": function} for function in functions],
    "messages": [function | {"input_schema": schema} for function in functions],
    "responses": [function | {"type": "function"} for function in functions],
}[ROUTE]

class Parser(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_POST(self):
        json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.wfile.write(b"HTTP/1.1 200 OK\\r\\nContent-Length: 2\\r\\n\\r\\n{}")

def post(connection, body):
    start = time.perf_counter()
    connection.request("POST", "/v1/" + ROUTE, body, {"x-api-key": os.environ["OPENAI_API_KEY"]})
    text = connection.getresponse().read()
    return 1000 * (time.perf_counter() - start), json.loads(text)

def continue_history(reply):
    if ROUTE == "responses":
        [call] = reply["output"]
        return [call, {"type": "function_call_output", "call_id": call["call_id"], "output": OUTPUT}]
    if ROUTE == "messages":
        result = {"type": "tool_result", "tool_use_id": reply["content"][0]["id"], "content": OUTPUT}
        return [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [result]}]
    message = reply["choices"][0]["message"]
    return [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": OUTPUT}]

server = http.server.HTTPServer(("127.0.0.1", 0), Parser)
if not os.fork():
    server.handle_request()
    os._exit(0)
peer = http.client.HTTPConnection(*server.server_address)
gateway = http.client.HTTPConnection(os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://"))
history, times = [{"role": "user", "content": "Go."}], []
while len(times) < 15:
    body = json.dumps({"input" if ROUTE == "responses" else "messages": history, "tools": tools}).encode()
    ms, reply = post(gateway, body)
    if reply["usage"].get("input_tokens", reply["usage"].get("prompt_tokens")) >= int(os.environ["TOKENS"]):
        times.append((ms, post(peer, body)[0], len(body)))
    history += continue_history(reply)
print(json.dumps(dict(zip(["ms", "peer_ms", "bytes"], map(statistics.median, zip(*times))))))
"""


def time_requests(route: str) -> Metrics:
    """Grow a conversation to HISTORY_TOKENS, and return the medians of its next 15 requests."""
    from transformers import AutoTokenizer

    from sandgym.loops.config import load_config
    from sandgym.loops.rollout.pool import RolloutPool
    from sandgym.policy.chat import Policy
    from sandgym.policy.rendering.template import Template

    template = Template(AutoTokenizer.from_pretrained(MODEL), {}, renderer="generic")
    reply = '<tool_call>\n{"name": "tool0", "arguments": {"option0": "cat app.py"}}\n</tool_call><|im_end|>'
    policy = Policy(InstantEngine(template.encode(reply)), template, 10**5, 1.0)
    variables = {"PROGRAM": PROGRAM, "ROUTE": route, "TOKENS": str(HISTORY_TOKENS)}
    agent = {"name": "external", "command": 'python3 -c "$PROGRAM"', "env": variables}

    complete = sandgym.Chat.complete
    chat_ms = []

    async def time_complete(*arguments):
        start = time.perf_counter()
        completed = await complete(*arguments)
        chat_ms.append(1000 * (time.perf_counter() - start))
        return completed

    sandgym.Chat.complete = time_complete

    async def run() -> sandgym.Episode:
        config = load_config({"tasks": "hello", "agent": agent, "limits": {"turns": 1000}}, {})
        async with RolloutPool(config) as pool:
            tasks = config.task_set().fixed
            await pool.prepare(tasks, 1)
            return (await pool.run(pool.make_jobs(tasks[0], "eval", 0, 1, policy)))[0]

    episode = asyncio.run(run())
    assert len(episode.trajectory.rows()) == 1, episode.reason
    return json.loads(episode.turns[-1].observation) | {"chat_ms": statistics.median(chat_ms[-15:])}


def run_benchmark() -> Iterator[Comparison]:
    """Yield each protocol's time over that of a server which does nothing."""
    for route in ROUTES:
        [times] = measure_medians(partial(run_in_subprocess, "gateway:time_requests", route))
        added_ms = times["ms"] - times["chat_ms"]
        detail = (
            f"{added_ms:.1f} ms of {times['ms']:.1f}, and the peer {times['peer_ms']:.1f} for {times['bytes']} bytes"
        )
        yield Comparison(f"gateway_{route.partition('/')[0]}_vs_parsing", added_ms / times["peer_ms"], detail)
