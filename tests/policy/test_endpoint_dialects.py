"""Endpoints as they really are: their shapes of replies, their hidden failures, and the histories that they refuse."""

import json
import time
from email.utils import formatdate

import pytest
import tenacity
from aiohttp import web
from endpoint import completion, error_response, tool_call
from endpoint import run_episode as run_episode
from helpers import block

import sandgym
from sandgym.policy.engines.http import ServerError
from sandgym.policy.engines.openai.response import read_response
from sandgym.records import Usage
from sandgym.utils.http import parse_retry_after

SIGNATURE = {"google": {"thought_signature": "c2ln"}}
THINKING = [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, {"type": "text", "text": "Hi"}]


def submission():
    return completion(None, "tool_calls", tool_calls=[tool_call("submit", call_id="last")])


def make_body(finish="stop", usage=None, **message):
    return {"choices": [{"message": message, "finish_reason": finish}], "usage": usage}


@pytest.mark.parametrize(
    "message",
    [
        pytest.param({"content": "Hi", "reasoning_content": "hm"}, id="DeepSeek and llama.cpp"),
        pytest.param({"content": "Hi", "reasoning": "hm", "tool_calls": []}, id="vLLM"),
        pytest.param({"content": "Hi", "reasoning": "hm", "reasoning_details": [{}], "refusal": None}, id="OpenRouter"),
        pytest.param({"content": THINKING, "tool_calls": None, "prefix": False}, id="Mistral"),
        pytest.param({"content": "<thought>hm</thought>Hi"}, id="Gemini"),
        pytest.param({"content": "<think>\nhm\n</think>\n\nHi"}, id="a server with no reasoning parser"),
        pytest.param({"content": "hm\n</think>\n\nHi"}, id="a prompt that opens the reasoning"),
        pytest.param({"content": None, "refusal": "Hi", "reasoning": "hm"}, id="OpenAI's refusal"),
    ],
)
def test_reasoning_is_set_apart_in_each_services_shape(message):
    reply, _ = read_response("url", make_body(**message))
    assert (reply.reasoning, reply.content) == ("hm", "Hi")


def test_calls_get_distinct_ids_and_their_arguments_as_text():
    calls = [tool_call("a", {"x": "é"}, ""), tool_call("b", "", "0"), tool_call("c", None, "0")]
    reply, _ = read_response("url", make_body(tool_calls=calls))  # Gemini ends such a reply with "stop"
    assert [call.arguments for call in reply.tool_calls] == ['{"x": "é"}', "{}", "{}"]
    assert len({call.id for call in reply.tool_calls} - {""}) == 3


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"completion_tokens": "5"}, Usage(0, 5)),
        ({"prompt_tokens": 9, "completion_tokens": 5, "total_tokens": 20}, Usage(9, 11, 0, 6)),
        ({"prompt_tokens": 9, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 8}}, Usage(9, 5, 8)),
        ({"completion_tokens": 5, "completion_tokens_details": {"reasoning_tokens": 4}}, Usage(0, 5, 0, 4)),
        ({"completion_tokens": -1}, None),
        ([], None),
    ],
)
def test_usage_is_read_and_never_costs_the_reply(usage, expected):
    reply, counts = read_response("url", make_body(content="Hi\ud83d", usage=usage))
    assert (reply.content, counts) == ("Hi", expected)


@pytest.mark.parametrize(
    ("body", "retryable"),
    [
        ({"error": {"code": 502, "message": "upstream died"}}, True),
        ({"error": {"code": 402, "message": "Insufficient credits"}}, False),
        ([{"error": {"code": 429, "status": "RESOURCE_EXHAUSTED"}}], True),
        ({"object": "error", "code": 400, "message": "bad"}, False),
        ({"choices": [{"message": {"content": "half"}, "error": {"code": 500}}]}, True),
        ({"choices": [{"message": {"content": "a"}, "finish_reason": "stop", "native_finish_reason": "SAFETY"}]}, True),
        (make_body("insufficient_system_resource", content="half"), True),
        (make_body("content_filter", content=None), True),
        (make_body("stop", {"completion_tokens": 0}, content=""), True),
        (make_body(None, content=""), True),
        ({"choices": [{"finish_reason": "stop"}]}, True),
        ({"choices": None}, True),
        ("ok", True),
    ],
)
def test_a_failure_with_status_200_is_no_reply(body, retryable):
    with pytest.raises(ServerError) as failure:
        read_response("url", body)
    assert failure.value.retryable == retryable


async def test_what_an_endpoint_wants_back_goes_back_and_is_recorded(run_episode):
    call = tool_call("shell", '{"command": "true"}', extra_content=SIGNATURE)
    first = completion(None, "tool_calls", tool_calls=[call], reasoning_content="hm")
    episode = await run_episode(first, submission(), agent="tools")
    sent_back = run_episode.requests[1][1]["messages"][2]
    assert (sent_back["reasoning_content"], sent_back["tool_calls"]) == ("hm", [call])
    [stored] = sandgym.RunFolder.open("o").episodes()
    [message] = stored.trajectory.segments[1].messages
    assert (message.extra, message.tool_calls[0].extra) == ({"reasoning_content": "hm"}, {"extra_content": SIGNATURE})
    assert episode.outcome == "ok"


@pytest.mark.parametrize(
    ("field", "refusal"),
    [
        ("temperature", "Unsupported parameter: 'temperature' is not supported with this model."),
        ("temperature", "Unsupported value: 'temperature' does not support 0.5. Only the default (1) is supported."),
        ("reasoning_content", "body.messages.2.assistant.reasoning_content: Extra inputs are not permitted"),
    ],
)
async def test_a_field_that_is_refused_is_left_out_with_one_warning(run_episode, caplog, field, refusal):
    def refuse(body):
        return error_response(400, refusal) if f'"{field}"' in json.dumps(body) else None

    replies = [completion(block(command), reasoning_content="hm") for command in ("ls", "ls", "submit")]
    episode = await run_episode(*replies, refuse=refuse)
    assert (episode.outcome, len(run_episode.requests), caplog.text.count(f"refuses {field}")) == ("ok", 4, 1)


def refuse_as_strict_servers_do(body):
    open_calls = []
    for message in body["messages"]:
        if message["role"] == "tool":
            open_calls.remove(message["tool_call_id"])
        elif open_calls:
            return error_response(400, "a call has no result")
        if not (message["content"] or "").strip() and not message.get("tool_calls"):
            return error_response(400, "a message is empty")
        for call in message.get("tool_calls", ()):
            open_calls.append(call["id"])
            arguments = json.loads(call["function"]["arguments"], parse_constant=lambda name: 1 / 0)
            if not isinstance(arguments, dict) or not call["function"]["name"].replace("_", "").isalnum():
                return error_response(400, "a call is malformed")
    roles = " ".join(message["role"] for message in body["messages"])
    return error_response(400, "Unexpected role 'user' after role 'tool'") if "tool user" in roles else None


@pytest.mark.parametrize(
    "make_mistake",
    [
        lambda: completion(None, "tool_calls", tool_calls=[tool_call("shell", '{"command": "ls')]),
        lambda: completion(None, "tool_calls", tool_calls=[tool_call("shell", "[1]")]),
        lambda: completion(None, "tool_calls", tool_calls=[tool_call("view", '{"path": NaN}')]),
        lambda: completion(None, "tool_calls", tool_calls=[tool_call("shell<|channel|>commentary")]),
        lambda: completion(None, "length", tool_calls=[tool_call("shell", '{"comm')]),
        lambda: completion("", "length", reasoning_content="on and on"),
        lambda: completion(None, "function_call_filter: MALFORMED_FUNCTION_CALL"),
        lambda: error_response(400, '{"error": {"code": "tool_use_failed"}}'),
        lambda: error_response(500, "Failed to parse tool call arguments as JSON"),
    ],
)
async def test_a_models_mistake_costs_a_turn_on_a_strict_server(run_episode, make_mistake):
    episode = await run_episode(make_mistake(), submission(), agent="tools", refuse=refuse_as_strict_servers_do)
    assert (episode.outcome, episode.reward, len(episode.turns)) == ("ok", 0, 2), episode.reason


def test_retry_after_may_be_a_fraction_or_a_date():
    assert parse_retry_after({"Retry-After": "4.5"}) == 4.5
    assert parse_retry_after({"Retry-After": formatdate(time.time() + 30, usegmt=True)}) == pytest.approx(30, abs=3)
    assert {parse_retry_after({"Retry-After": text}) for text in ("", "soon", "nan", "-1", "9" * 400)} == {0}


@pytest.mark.parametrize(("seconds", "outcome"), [(180, "ok"), (20, "aborted")])
async def test_a_limit_per_minute_is_waited_out(run_episode, monkeypatch, seconds, outcome):
    waits = []

    async def sleep(wait):
        waits.append(wait)

    retrying = tenacity.AsyncRetrying
    monkeypatch.setattr(tenacity, "AsyncRetrying", lambda **options: retrying(sleep=sleep, **options))
    episode = await run_episode(
        completion(block("submit")),
        refuse=lambda body: error_response(429) if sum(waits) < 60 else None,
        engine={"rate_limit_seconds": seconds},
    )
    assert episode.outcome == outcome


async def test_an_account_with_no_credit_stops_the_run_at_once(run_episode):
    with pytest.raises(sandgym.RunError, match="add credit"):
        await run_episode(web.json_response({"error": {"code": "insufficient_quota"}}, status=429))


async def test_options_pass_through_and_usage_is_recorded(run_episode):
    reply = completion(block("submit"), body={"usage": {"prompt_tokens": 30, "completion_tokens": 7}})
    episode = await run_episode(reply, engine={"options": {"reasoning_effort": "high"}}, sampling={"top_p": 0.9})
    [(_, body)] = run_episode.requests
    assert (body["reasoning_effort"], body["top_p"], episode.sampled_tokens) == ("high", 0.9, 7)
    [metrics] = sandgym.RunFolder.open("o").metrics()
    assert (metrics["sampled_tokens"], metrics["prompt_tokens"]) == (7, 30)


async def test_a_resume_may_not_change_the_options(run_episode):
    await run_episode(completion(block("submit")))
    with pytest.raises(sandgym.ConfigError, match=r"cannot change engine\.options"):
        await run_episode(engine={"options": {"reasoning_effort": "high"}}, resume=True)


@pytest.mark.parametrize("status", [429, 503])
async def test_a_busy_server_that_mentions_the_context_is_asked_again(run_episode, status):
    busy = error_response(status, "Retry later, or reduce the context length")
    episode = await run_episode(completion(block("ls")), busy, completion(block("submit")))
    assert (episode.outcome, len(episode.turns)) == ("ok", 2)
