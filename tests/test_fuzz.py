"""Our own parsers, on text made of the pieces that they look for. `make fuzz` tries far more of it, unseeded."""

import asyncio
import json
import math
from contextlib import suppress

import pytest
from helpers import make_task, scripted_policy
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from sandgym.agents.bash import BashAgent
from sandgym.agents.code_blocks import parse_command
from sandgym.agents.gateway.codecs.base import GatewayError, HistoryReader
from sandgym.agents.gateway.server import REPLY_ROUTES
from sandgym.agents.gateway.session import Session
from sandgym.envs.env import Env
from sandgym.envs.grading import reward_files
from sandgym.envs.limits import Limits
from sandgym.errors import ConfigError, GradingError
from sandgym.loops.config import Config, load_config
from sandgym.policy.rendering.tool_calls import HermesParser
from sandgym.providers.base import SandboxSpec
from sandgym.providers.shell.framing import Channel
from sandgym.utils.settings import flatten_keys, parse_overrides

pytestmark = pytest.mark.fuzz
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
HUGE = "9" * 5000
JSON_PIECES = *'{}[]":,\\', "null", "true", "-1", "0.5", "1e999", "NaN", "\\ud800", "\\u0000", HUGE, "[" * 2000


def soup(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=3), max_size=12).map("".join)


def json_values(*words):
    word = st.sampled_from(words)
    leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | word
    return st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(word, inner, max_size=4))


@given(st.lists(st.tuples(st.binary(max_size=80), st.integers(0, 255)), max_size=4), st.integers(1, 50), st.booleans())
async def test_a_stream_of_replies_comes_apart_as_it_was_sent(replies, size, cut_short):
    channel = Channel(reader := asyncio.StreamReader())
    for output, status in replies:
        reply = channel.expect(1000)
        # Nearly the marker, as a command that guesses at it would print.
        stream = (sent := output + reply.marker[:-1] + b"!") + reply.marker + b"%03d" % status
        for start in range(0, len(stream), size):
            reader.feed_data(stream[start : start + size])
            await asyncio.sleep(0)
        await channel.wait_for_reply()
        assert (bytes(reply.output), reply.status) == (sent, status)
    if cut_short:
        reply = channel.expect(1000)
        reader.feed_data(reply.marker + b"00")
        reader.feed_eof()
        await channel.wait_for_reply()
        assert reply.status is None
    await channel.close()


SHELL_PIECES = *"'\"\\`(){};&|!#E \n\0", "$(", "${", "[[", "]]", "<<E", "if", "fi", "case", "do", "done", "echo "
SHELL_PIECES += "exit", "exec ", "return", "break", "alias ", "read ", "cd /none", "IFS=", "PATH=", "trap '' EXIT"
SHELL_PIECES += "set -e", "set -u", "set -n", "set -x", "set -o posix", ">&7", ">&8", "<&-", ">&-", "unset -f __done"


@settings(with_fixtures, max_examples=settings().max_examples // 3)  # each starts a sandbox
@given(st.lists(soup(*SHELL_PIECES), min_size=1, max_size=4))
async def test_no_command_puts_the_shell_out_of_step(provider, commands):
    async with provider.open(SandboxSpec()) as box:
        for command in commands:
            await box.exec(command, timeout=0.3)
        await box.exec("exit", timeout=0.3)  # for a shell with the usual options
        known = await box.exec("echo in step; (exit 7)", timeout=10)
        assert known.output.endswith("in step\n") and known.exit_code == 7
        await box.upload({"kept": b"\0\xff"}, "/tmp")
        assert await box.download("/tmp/kept") == b"\0\xff"


REPLY_PIECES = "```", "````", "`", "bash", "sh", "python", "\n", "\r\n", "\r", " ", "\t", "<think>", "</think>", "ls"


@given(soup(*REPLY_PIECES))
def test_a_command_is_made_of_its_replys_own_words(reply):
    if (command := parse_command(reply)) is not None:
        assert command == command.strip() != "" and all(word in reply for word in command.split())


@given(soup(*REPLY_PIECES))
@example("```</think>")
def test_a_demonstrated_command_is_read_back(text):
    command = f"a {text.replace(chr(13), '')} z"
    found = parse_command(BashAgent().replies_for([command])[0])
    assert found and found.split() == command.split()


@given(soup(*JSON_PIECES, "<tool_call>", "</tool_call>", "<think>", "</think>", '{"name":"a"', ',"arguments":', "{}"))
def test_any_reply_gives_whole_calls_or_a_problem(text):
    parsed = HermesParser().parse(f"<tool_call>{text}</tool_call>")
    assert not (parsed.problem and parsed.calls)
    assert all(isinstance(json.loads(call.arguments.encode()), dict) for call in parsed.calls)


REPORTS = json_values("reward", "a", "tests", "passed", "skipped")


@given(
    soup(*JSON_PIECES, '{"reward":', "\ufeff", "_", "inf", "e").map(str.encode)
    | st.binary(max_size=12)
    | REPORTS.map(lambda value: json.dumps(value).encode())
    | REPORTS.map(lambda value: json.dumps({"results": {"summary": value}}).encode())
)
def test_a_reward_is_finite_or_an_error(data):
    with suppress(GradingError):
        assert math.isfinite(reward_files.parse_text_reward(data))
    with suppress(GradingError):
        assert math.isfinite(reward_files.choose_reward(reward_files.parse_named_rewards(data), "reward"))
    assert 0 <= reward_files.parse_ctrf_pass_rate(data) < 1


FULL = load_config("gpu", {"restore": "a", "provider": "local"}).model_dump(mode="json")
KEYS = st.sampled_from(
    sorted({*Config.model_fields, *flatten_keys(FULL), "extends", "tasks.path", "agent.x.y", "a..b"})
)
YAML_PIECES = *"{}[],?-|>'~=0 \n", ": ", "&a", "*a", "<<", ".nan", "-.inf", "-1", "0x", "1e400", "1:2", "2026-13-45"
YAML_PIECES += "true", "demo", "name", "path", '"\\0"', '"\\ud800"', "http://[", HUGE
YAML_PIECES += tuple(f"!!{tag} " for tag in ("int", "float", "bool", "binary", "timestamp", "set", "omap", "map"))


@given(st.dictionaries(KEYS, soup(*YAML_PIECES) | json_values("name", "path", "vllm").map(json.dumps), max_size=2))
@example({"steps": "!!int "})
@example({"skip_broken": "!!bool maybe"})
@example({"seed": "!!timestamp x"})
@example({"engine": json.dumps("😀")})
@example({"engine": '"\\ud800"'})
def test_any_overrides_give_a_config_that_can_be_stored_or_a_config_error(overrides):
    with suppress(ConfigError):
        config = load_config("demo", parse_overrides(f"{key}={value}" for key, value in overrides.items()))
        assert config.model_dump(mode="json")


@given(st.text())
@example("😀")
def test_text_written_as_json_is_read_back(text):
    assert parse_overrides([f"model={json.dumps(text)}"]) == {"model": text}


ODD = json_values("role", "user", "content", "function", "name", "arguments", "type", "text")
TEXT = soup("<|im_end|>", "<|im_start|>", "<tool_call>", "{{", "\n", "{}", "[" * 2000)
FUNCTIONS = st.fixed_dictionaries({"name": TEXT}, optional={"arguments": TEXT | ODD, "parameters": ODD})
CALLS = st.lists(st.fixed_dictionaries({"function": FUNCTIONS}), max_size=2)
MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "developer", "user", "assistant", "tool"])},
    optional={"content": TEXT | TEXT | ODD, "tool_calls": CALLS, "tool_call_id": TEXT},
)
KINDS = st.sampled_from(["text", "tool_use", "tool_result", "function_call", "custom_tool_call_output", "reasoning"])
BLOCKS = st.fixed_dictionaries(
    {"type": KINDS}, optional=dict.fromkeys(["text", "name", "content", "input"], TEXT | ODD)
)
HISTORIES = st.lists(MESSAGES | BLOCKS | st.builds(dict, role=st.just("user"), content=st.lists(BLOCKS)), max_size=3)
TOOLS = st.lists(st.builds(dict, type=st.sampled_from(["function", "custom"]), name=TEXT, input_schema=ODD), max_size=2)
REQUESTS = st.fixed_dictionaries({"messages": HISTORIES, "input": HISTORIES}, optional={"tools": CALLS | TOOLS | ODD})


@pytest.fixture(scope="module")
def policy(tokenizer):
    return scripted_policy(tokenizer, [], context=10**6)


@with_fixtures
@pytest.mark.parametrize("route", REPLY_ROUTES)
@given(bodies=st.lists((REQUESTS | REQUESTS | ODD).map(json.dumps) | soup(*JSON_PIECES, '{"messages":'), max_size=3))
async def test_any_requests_get_answers_and_end_nothing(policy, provider, route, bodies):
    policy.engine.replies, policy.engine.requests = [[5, 6]] * 3, []
    env = Env(make_task(), provider, Limits())
    session = Session(env, policy.chat(env.limits, env.clock, 0))
    history = HistoryReader()
    for body in bodies:
        try:
            codec = REPLY_ROUTES[route](body.encode(), history)
            reply = await session.complete(codec.request)
        except GatewayError as error:
            assert "has ended" not in str(error)
        else:
            assert json.dumps(codec.format_reply(reply)) and codec.stream_reply(reply).encode()
