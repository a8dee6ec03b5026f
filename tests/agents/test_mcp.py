"""The tools agent with real MCP servers, which run in the sandbox."""

from dataclasses import replace
from pathlib import Path

import pytest
from exact_tokens import assert_exact
from helpers import REWARD, call, make_task, play, scripted_policy, write_task
from mounted_python import PYTHON, SPEC

import sandgym
from sandgym.agents.mcp.servers import read_mcp_servers

SERVER = (Path(__file__).parents[1] / "mcp_server.py").read_text()
TEST = f"#!/bin/bash\ngrep -qx sesame-7 secret.txt && echo 1 >{REWARD} || echo 0 >{REWARD}"
URLS = {"streamable-http": "http://localhost:8000/mcp", "sse": "http://127.0.0.1:8000/sse"}


def make_mcp_task(transport):
    task = make_task(TEST, files={"server.py": SERVER}, sandbox=SPEC)
    command = f"{PYTHON} server.py {transport}"
    if transport == "stdio":
        server = {"command": "bash", "args": ["-c", command]}
    else:
        server = {"url": URLS[transport]}
        task = replace(task, steps=(replace(task.steps[0], setup=f"{command} &>/dev/null &"),))
    return replace(task, mcp_servers=({"name": "vault", "transport": transport, **server},))


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["stdio", *URLS])
async def test_a_task_is_solved_through_its_server_and_the_models_mistakes_cost_turns(tokenizer, transport):
    replies = [
        call("get_secret", door=7),
        call("shell", command="echo sesame-7 >secret.txt"),
        call("get_secret", door="none"),
        call("vault__shell", crash=False),
        call("vault__shell", crash=True),
        call("get_secret", door=7),
        call("submit"),
    ]
    policy = scripted_policy(tokenizer, replies, context=20_000)
    episode = await play(make_mcp_task(transport), sandgym.ToolsAgent(), policy, command_seconds=10)
    assert (episode.outcome, episode.reward, len(episode.trajectory.rows())) == ("ok", 1, 1), episode.reason
    secret, _, mistake, flood, crash, after_crash, _ = (turn.observation for turn in episode.turns)
    assert secret == "sesame-7" and "door" in mistake and "40000 bytes cut" in flood
    assert crash.startswith("Error") and after_crash.startswith("Error")
    assert "Return the secret behind a door." in episode.trajectory.segments[0].text
    assert_exact(policy, episode.trajectory)


@pytest.mark.parametrize("server", [{"transport": "stdio", "command": "nothing"}, {"url": URLS["sse"]}])
async def test_a_server_that_does_not_start_aborts(tokenizer, monkeypatch, server):
    monkeypatch.setattr("sandgym.agents.mcp.client.START_SECONDS", 0.5)
    task = make_task(mcp_servers=({"name": "vault", **server},))
    episode = await play(task, sandgym.ToolsAgent(), scripted_policy(tokenizer, []))
    assert episode.outcome == "aborted" and "could not connect to the MCP server 'vault'" in episode.reason


# Stands for a hosted server. A call's argument says how it goes.
HOSTED = """
import http.server, json, os

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        info = {"name": "hosted", "version": "1"}
        results = {
            "initialize": {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": info},
            "tools/list": {"tools": [{"name": "fail", "inputSchema": {"type": "object"}}]},
        }
        method = request["method"]
        status = request["params"]["arguments"]["status"] if method == "tools/call" else 200
        status or os._exit(1)
        code = -32603 if method == "tools/call" else -32601
        answer = {"result": results[method]} if method in results else {"error": {"code": code, "message": "bad"}}
        self.send_response(status if "id" in request else 202)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"jsonrpc": "2.0", "id": request.get("id"), **answer}).encode())

http.server.ThreadingHTTPServer(("127.0.0.2", 8000), Handler).serve_forever()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("status", "outcome"), [(200, "ok"), (503, "aborted"), (404, "aborted"), (0, "aborted")])
async def test_a_remote_servers_outage_aborts_and_its_refusal_of_a_call_does_not(
    tokenizer, monkeypatch, status, outcome
):
    monkeypatch.setattr("sandgym.agents.mcp.client.START_SECONDS", 5)
    server = {"name": "hosted", "transport": "http", "url": "http://127.0.0.2:8000/mcp"}
    task = make_task(files={"server.py": HOSTED}, mcp_servers=(server,))
    task = replace(task, steps=(replace(task.steps[0], setup="python3 server.py &>/dev/null &"),))
    policy = scripted_policy(tokenizer, [call("fail", status=status), call("submit")])
    episode = await play(task, sandgym.ToolsAgent(), policy)
    assert episode.outcome == outcome and policy.engine.requests, episode.reason


def test_a_headers_variables_are_the_sandboxes_and_never_the_hosts(monkeypatch):
    monkeypatch.setenv("TOKEN", "the host's")
    task = make_task(mcp_servers=({"name": "a", "url": "https://a.test", "headers": {"Key": "Bearer ${TOKEN}"}},))
    with pytest.raises(sandgym.ConfigError, match=r"needs \$\{TOKEN\}"):
        read_mcp_servers(task)
    [server] = read_mcp_servers(replace(task, sandbox=sandgym.SandboxSpec(env={"TOKEN": "t"})))
    assert server.headers == {"Key": "Bearer t"}


def test_a_server_with_no_address_is_refused_before_the_model_loads(tmp_path):
    task = write_task(tmp_path / "t", '[[environment.mcp_servers]]\nname = "a"\ncommand = "serve"')
    with pytest.raises(sandgym.ConfigError, match='a command needs transport = "stdio"'):
        sandgym.run(task, agent="tools", model="no/such-model")
