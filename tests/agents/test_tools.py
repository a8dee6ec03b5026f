"""The tools agent, and each tool-call parser."""

import copy
import json
from dataclasses import replace

import pytest
from exact_tokens import assert_exact
from helpers import call, make_task, play, scripted_policy
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken

from sandgym import ConfigError
from sandgym.agents.tools import ToolsAgent
from sandgym.policy.rendering.template import Template
from sandgym.policy.rendering.tool_calls import HermesParser, RendererParser

TAGS = [f"<{slash}{tag}>" for tag in ("think", "tool_call", "tool_response") for slash in ("", "/")]
NATIVE = (
    "{% if tools %}<|im_start|>system\nTOOLS {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SUBMIT = call("submit")


@pytest.fixture(scope="module")
def qwen3_tokenizer(tokenizer):
    """The test tokenizer, with Qwen3's control tokens added."""
    other = copy.deepcopy(tokenizer)
    other.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    other.unk_token = None
    return other


@pytest.fixture(params=["plain text", "native", "renderer"])
def make_policy(request, tokenizer, qwen3_tokenizer):
    model_tokenizer = tokenizer if request.param == "plain text" else qwen3_tokenizer
    qwen3_tokenizer.chat_template = NATIVE
    template = Template(model_tokenizer, {}, renderer="qwen3" if request.param == "renderer" else "auto")
    assert isinstance(template.tool_format.parser, RendererParser) == (request.param == "renderer")
    template.tools_header = {"plain text": "You can call", "native": "TOOLS [", "renderer": "<tools>"}[request.param]
    return lambda replies: replace(scripted_policy(model_tokenizer, replies), template=template)


async def test_calls_with_odd_spacing_and_reasoning_make_one_exact_row(make_policy):
    odd = """<tool_call>\n{ "arguments":{"command" :  "echo '<|im''_end|>'"},"name":"shell"}\n</tool_call>"""
    thought = f"<think>\nNot {call('shell', command='rm -r /app')[11:-12]}.\n</think>\n\nSo: "
    two = call("edit", path="done", new="") + "\n" + call("view", path="done")
    policy = make_policy([thought + call("shell", command="ls"), odd, two, SUBMIT])
    episode = await play(make_task(files={"a": ""}), ToolsAgent(), policy)
    assert (episode.outcome, episode.reward, len(episode.trajectory.rows())) == ("ok", 1, 1)
    assert [turn.observation for turn in episode.turns] == ["a\n", "<|im_end|>\n", "", "[the file has 0 lines]", ""]
    assert_exact(policy, episode.trajectory)
    first, _, after_ls, _, after_echo, *_ = episode.trajectory.segments
    assert policy.template.tools_header in first.text and "<|im_end|>" in after_echo.text
    end_of_turn = policy.template.end_of_turn_id
    assert after_echo.ids.count(end_of_turn) == after_ls.ids.count(end_of_turn)  # it stayed text


@pytest.mark.parametrize(
    ("reply", "feedback"),
    [
        ('<tool_call>\n{"name": "shell", "argu', "malformed"),
        ("<tool_call>\nnull\n</tool_call>", "malformed"),
        ("<tool_call>\n[1]\n</tool_call>", "malformed"),
        ('<tool_call>\n{"arguments": {}}\n</tool_call>', "malformed"),
        ('<tool_call>\n{"name": "shell", "arguments": 3}\n</tool_call>', "malformed"),
        (call("shel"), "no tool"),
        (call("\ud83d"), "no tool"),
        (call("shell", command=1), "Bad arguments: command"),
        (call("view", path="a", page=2), "Bad arguments: page"),
        ("Hello.", "No tool call"),
        ("", "No tool call"),
    ],
)
async def test_a_malformed_call_is_an_observation(make_policy, reply, feedback):
    policy = make_policy([reply, call("shell", command="touch done"), SUBMIT])
    episode = await play(make_task(), ToolsAgent(), policy)
    assert feedback in episode.turns[0].observation and (episode.outcome, episode.reward) == ("ok", 1)
    assert len(episode.trajectory.rows()) == 1


async def test_a_reply_that_is_cut_off_runs_nothing(tokenizer):
    policy = scripted_policy(tokenizer, [SUBMIT + " and more" * 40])
    episode = await play(make_task(), ToolsAgent(), policy, turns=1, tokens_per_turn=40)
    assert (episode.outcome, episode.reason) == ("policy_limit", "tokens") and "cut off" in episode.turns[0].observation


async def test_an_edit_changes_one_exact_place_or_nothing(tokenizer):
    text = "a * $b\\\n'é' aa\n\n"
    edits = [("a * $b\\", "& 1"), ("*", "x"), ("a", "x"), ("'é'", "")]
    replies = [call("edit", path="-my file", old=old, new=new) for old, new in edits]
    replies += [call("edit", path=path, old="a", new="") for path in ("binary", "none")]
    replies += [
        call("shell", command="cat -- -my* binary; ls none"),
        call("view", path="-my file", first_line=2, lines=1),
    ]
    task = make_task(files={"-my file": text, "binary": "a\0"})
    turns = (await play(task, ToolsAgent(), scripted_policy(tokenizer, [*replies, SUBMIT]))).turns
    assert [turn.exit_code for turn in turns[:6]] == [0, 1, 1, 0, 1, 1]
    assert "not in the file" in turns[1].observation and "more than once" in turns[2].observation
    assert turns[6].observation.startswith("& 1\n aa\n\na\0ls:") and turns[7].observation.startswith("     2\t aa\n[")


async def divide(env, a: float, b: float = 1):
    """Divide, and note it."""
    await env.sandbox.upload({"done": ""}, ".")
    return a / b if a else await env.sandbox.download("/etc/passwd", limit=1)


async def test_a_users_own_tool_is_described_and_its_errors_are_observations(tokenizer):
    policy = scripted_policy(tokenizer, [call("divide", a=1, b=0), call("divide", a=3), call("divide", a=0), SUBMIT])
    episode = await play(make_task(), ToolsAgent(tools="test_tools:divide"), policy)
    assert "ZeroDivisionError" in episode.turns[0].observation and episode.turns[1].observation == "3.0"
    assert episode.outcome == "ok" and "larger than" in episode.turns[2].observation
    assert episode.reward == 1 and '"Divide, and note it."' in episode.trajectory.segments[0].text
    with pytest.raises(ConfigError, match="async def"):
        ToolsAgent(tools=["os:getcwd"])


def test_a_renderer_that_does_not_fit_is_refused(tokenizer):
    for name in ("qwen3", "none"):
        with pytest.raises(ConfigError, match=f"renderer: '{name}'"):
            Template(tokenizer, {}, renderer=name)


@given(st.dictionaries(st.text(), st.text() | st.sampled_from(TAGS)))
def test_any_arguments_survive_parsing(arguments):
    [parsed_call] = HermesParser().parse(call("tool", **arguments)).calls
    assert json.loads(parsed_call.arguments) == arguments
