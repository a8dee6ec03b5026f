"""The gateway's three protocols."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
import torch
from agent_program import CLIENT
from exact_tokens import assert_exact
from forced_replies import compute_logprobs, force_reply
from helpers import call, make_task, play, scripted_policy
from mounted_python import PYTHON, SPEC
from tiny import tiny_model

import sandgym
from sandgym.agents.gateway.server import Gateway
from sandgym.agents.gateway.session import Session
from sandgym.envs.env import Env
from sandgym.envs.limits import Limits
from sandgym.providers.egress import tunnel

SCHEMA = {"type": "object"}
USER = [{"role": "user", "content": "Hi"}]
BODIES = {
    "chat/completions": {"messages": USER, "tools": [{"function": {"name": "run", "description": None}}]},
    "messages": {"messages": USER, "tools": [{"name": "run", "input_schema": SCHEMA}, {"type": "web_search_1"}]},
    "responses": {"input": USER, "tools": [{"type": "function", "name": "run"}, {"type": "web_search"}]},
}
TWO_CALLS = call("run", command="first") + "\n" + call("run", command="second")


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["chat_completions", "messages", "responses"])
async def test_an_official_client_streams_a_conversation_as_one_row(tokenizer, monkeypatch, protocol):
    monkeypatch.setattr("sandgym.agents.gateway.server.KEEP_ALIVE_SECONDS", 0.02)
    odd_call = '<tool_call>\n{ "arguments":{"command" :  "touch done"},"name":"run"}\n</tool_call>'
    replies = [f"<think>\nhm\n</think>\n\nLooking. {call('run', command='echo é')}\n{odd_call}", TWO_CALLS, "Done."]
    policy = scripted_policy(tokenizer, replies, delay=0.1)
    model = tiny_model(vocab_size=len(tokenizer))
    scripted = policy.engine.generate

    async def generate(request):
        return force_reply(model, request, (await scripted(request)).ids)

    policy.engine.generate = generate
    task = make_task(files={"client.py": (Path(__file__).parents[1] / "official_clients.py").read_text()}, sandbox=SPEC)
    episode = await play(task, sandgym.ExternalAgent(command=f"{PYTHON} client.py {protocol}"), policy)
    assert (episode.outcome, episode.reward) == ("ok", 1), episode.reason
    assert episode.turns[-1].observation.split() == ["hm|Looking.", "|", "|Done."]
    [row] = episode.trajectory.rows()
    assert (compute_logprobs(model, row.ids, row.positions) - torch.tensor(row.logprobs)).abs().max() < 1e-3
    assert_exact(policy, episode.trajectory)


@asynccontextmanager
async def open_gateway(policy):
    """Yield a client of a gateway on the host, and the gateway's chat."""
    env = Env(make_task(), None, Limits())
    chat = policy.chat(env.limits, env.clock, 0)
    session = Session(env, chat)
    async with Gateway(session) as gateway, gateway.listen() as url:
        headers = {"x-api-key": session.secret}
        async with httpx.AsyncClient(base_url=f"{url}/v1", headers=headers, trust_env=False, verify=False) as client:
            yield client, chat


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("chat/completions", {"tool_choice": "required"}),
        ("chat/completions", {"tool_choice": {"type": "function", "function": {"name": "run"}}}),
        ("chat/completions", {"response_format": {"type": "json_object"}}),
        ("messages", {"tool_choice": {"type": "any"}}),
        ("messages", {"output_config": {"format": {"type": "json_schema"}}}),
        ("messages", {"messages": [*USER, {"role": "assistant", "content": "{"}]}),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}),
        ("responses", {"tool_choice": "required"}),
        ("responses", {"text": {"format": {"type": "json_schema"}}}),
        ("responses", {"previous_response_id": "resp_1"}),
        ("responses", {"input": [{"type": "item_reference"}]}),
    ],
)
async def test_what_cannot_be_honoured_is_refused(tokenizer, route, fields):
    async with open_gateway(scripted_policy(tokenizer, [])) as (client, _):
        response = await client.post(route, json=BODIES[route] | fields)
    assert response.status_code == 400 and "not supported" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("route", "fields", "sent", "trained"),
    [
        ("chat/completions", {"stop": "STOP"}, '"content": "go"', "go STOP"),
        ("messages", {"stop_sequences": ["never", "STOP"]}, '"stop_sequence": "STOP"', "go STOP"),
        ("chat/completions", {"parallel_tool_calls": False}, "first", "</tool_call>"),
        ("messages", {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, "first", "</tool_call>"),
        ("responses", {"parallel_tool_calls": False}, "first", "</tool_call>"),
    ],
)
async def test_a_reply_ends_where_it_is_asked_to_and_no_more_is_trained(tokenizer, route, fields, sent, trained):
    policy = scripted_policy(tokenizer, [f"<think>\nSTOP\n</think>\ngo STOP {TWO_CALLS}"])
    async with open_gateway(policy) as (client, chat):
        response = await client.post(route, json=BODIES[route] | fields)
    text = tokenizer.decode(chat.trajectory.segments[-1].ids)
    assert sent in response.text and text.endswith(trained) and "second" not in response.text + text


async def test_what_follows_the_one_call_that_is_allowed_cannot_spoil_it(tokenizer):
    async with open_gateway(scripted_policy(tokenizer, [call("run") + "\n<tool_call>\n{oops"])) as (client, chat):
        response = await client.post("responses", json=BODIES["responses"] | {"parallel_tool_calls": False})
    assert "call_0_0" in response.text and chat.trajectory.segments[-1].text == call("run")


async def test_a_body_past_the_limit_is_refused_with_no_length_given(tokenizer):
    async def stream_body():
        yield b" " * (4 * 2**20 + 1)

    async with open_gateway(scripted_policy(tokenizer, [])) as (client, _):
        assert (await client.post("messages", content=stream_body())).json()["error"]["type"] == "request_too_large"


@pytest.mark.parametrize("route", BODIES)
async def test_no_call_is_made_under_tool_choice_none(tokenizer, route):
    choice = {"type": "none"} if route == "messages" else "none"
    async with open_gateway(scripted_policy(tokenizer, [TWO_CALLS])) as (client, _):
        response = await client.post(route, json=BODIES[route] | {"tool_choice": choice})
    assert response.is_success and "call_0_0" not in response.text


@pytest.mark.parametrize(
    ("route", "stream", "status", "words"),
    [
        ("chat/completions", True, 400, '"code": "context_length_exceeded"'),
        ("messages", True, 400, "prompt is too long: 1"),
        ("responses", False, 400, '"code": "context_length_exceeded"'),
        ("responses", True, 200, "event: response.failed"),
    ],
)
async def test_a_full_context_gets_the_protocols_own_error(tokenizer, route, stream, status, words):
    long_body = json.loads(json.dumps(BODIES[route]).replace("Hi", "word " * 1000))
    async with open_gateway(scripted_policy(tokenizer, ["1"], context=500)) as (client, _):
        await client.post(route, json=BODIES[route])
        response = await client.post(route, json=long_body | {"stream": stream})
    assert response.status_code == status and words in response.text and "maximum context length" in response.text


@pytest.mark.parametrize("route", BODIES)
async def test_a_slow_stream_stays_alive_and_a_reply_that_is_not_received_carries_no_loss(
    tokenizer, monkeypatch, route
):
    monkeypatch.setattr("sandgym.agents.gateway.server.KEEP_ALIVE_SECONDS", 0.01)
    policy = scripted_policy(tokenizer, ["lost", "kept"], delay=0.3)
    body = BODIES[route] | {"stream": True}
    async with open_gateway(policy) as (client, chat):
        async with client.stream("POST", route, json=body) as response:
            lines = response.aiter_lines()
            assert sum([(await anext(lines)).startswith("data: {") for _ in range(9)]) >= 3
        assert "kept" in (await client.post(route, json=body)).text
    assert [segment.text for segment in chat.trajectory.segments if segment.logprobs] == ["kept"]


async def test_codexs_custom_and_namespaced_tools_and_a_cut_emoji_make_one_row(tokenizer):
    tools = [
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: TEXT"}},
        {"type": "namespace", "name": "mcp__vault", "tools": [{"type": "function", "name": "get"}]},
    ]
    policy = scripted_policy(tokenizer, [call("patch", input="a\nb") + call("mcp__vault__get"), "Done."])
    async with open_gateway(policy) as (client, chat):
        patch, get = (await client.post("responses", json={"input": USER, "tools": tools})).json()["output"]
        assert (patch["type"], patch["input"]) == ("custom_tool_call", "a\nb")
        assert (get["namespace"], get["name"]) == ("mcp__vault", "get")
        outputs = [
            {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "cut \ud83d"},
            {"type": "function_call_output", "call_id": get["call_id"], "output": [{"type": "input_image"}]},
        ]
        items = [*USER, patch, get | {"arguments": '{"a default": 1}'}, *outputs]
        await client.post("responses", content=json.dumps({"input": items, "tools": tools}))
    [row] = chat.trajectory.rows()
    assert all(text in tokenizer.decode(row.ids) for text in ("start: TEXT", "cut ?", "[input_image left out]"))
    assert_exact(policy, chat.trajectory)


@pytest.mark.parametrize(
    "frames",
    [
        [(tunnel.DATA, 0, 2**31)],
        [(tunnel.OPEN, 0, 0)] * 2,
        [(tunnel.OPEN, number, 0) for number in range(9)],
        [(tunnel.OPEN, 0, 0), *[(tunnel.DATA, 0, 0)] * 2],
    ],
)
async def test_a_sandbox_cannot_make_the_tunnel_hold_more_than_its_bounds(frames):
    reader = asyncio.StreamReader()
    reader.feed_data(b"".join(tunnel.HEADER.pack(*frame) for frame in frames))
    async with asyncio.timeout(5):  # it hangs up, though the stream is still open
        await tunnel.Tunnel(None).receive(lambda: reader.read(999), socket.socket.close, 8)


async def test_a_provider_with_no_streams_is_polled(tokenizer, provider):
    capabilities = provider.capabilities
    provider.capabilities = lambda spec: replace(capabilities(spec), streams=False)
    program = CLIENT + 'print(ask("a", ask("a"), "word " * 40_000)["content"]); open("done", "w")'
    agent = sandgym.ExternalAgent(command='python3 -c "$PROGRAM"', env={"PROGRAM": program})
    episode = await play(make_task(), agent, scripted_policy(tokenizer, list("12"), context=10**5), provider=provider)
    assert (episode.reward, episode.turns[-1].observation, len(episode.trajectory.rows())) == (1, "2\n", 1)
