"""Arguments between tags arrive as they were written."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandgym.policy.rendering.tagged_calls import GLM, QWEN_XML

TYPES = {"text": "string", "count": "integer", "flag": "boolean", "items": "array"}
PROPERTIES = {key: {"type": kind} for key, kind in TYPES.items()}
TOOLS = [{"type": "function", "function": {"name": "tool", "parameters": {"properties": PROPERTIES}}}]
pytestmark = pytest.mark.parametrize("parser", [QWEN_XML, GLM], ids=lambda parser: parser.name)


def write_call(parser, **arguments):
    if parser is GLM:
        body = "".join(
            f"\n<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>" for key, value in arguments.items()
        )
        return f"<tool_call>tool{body}\n</tool_call>"
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=tool>\n{body}</function>\n</tool_call>"


@pytest.mark.fuzz
@given(
    text=st.lists(st.sampled_from([" ", "\n", "3", "null", "</parameter>x", "</arg_value>x", "<tool_call>"])).map(
        "".join
    )
)
def test_text_is_kept_exactly_and_other_types_are_read(parser, text):
    arguments = {"text": text, "count": 3, "flag": True, "items": ["a"]}
    parsed = parser.parse(f"So:{write_call(parser, **arguments)}\n{write_call(parser)}", (), TOOLS)
    assert parsed.content == "So:" and [json.loads(call.arguments) for call in parsed.calls] == [arguments, {}]


def test_a_call_that_is_cut_anywhere_is_not_run(parser):
    whole = write_call(parser, text="rm -rf build/old")
    for end in range(len("<tool_call>"), len(whole)):
        parsed = parser.parse(whole[:end], (), TOOLS)
        assert parsed.problem and not parsed.calls
