"""Reasoning is set apart from the answer, whatever marks it."""

import pytest
from helpers import scripted_policy
from hypothesis import given
from hypothesis import strategies as st

from sandgym import Message
from sandgym.envs.clock import Clock
from sandgym.envs.limits import Limits
from sandgym.policy.rendering.reasoning import REASONING_MARKERS, split_reasoning
from sandgym.policy.teacher_forcing import read_replies
from sandgym.records import Segment, Trajectory

ANALYSIS = "<|channel|>analysis<|message|>"
NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("", " plain\n", ("", " plain\n")),
        ("", "\n<think>a</think>\n\nb", ("a", "b")),
        ("", "<think>a", ("a", "")),
        ("", "a</think>b", ("a", "b")),
        ("", "{a} is b</think>c", ("{a} is b", "c")),
        ("", "a ``` b</think>```bash\nc\n```", ("a ``` b", "```bash\nc\n```")),
        ("", "```bash\na\n</think>\n```bash\nb\n```", ("```bash\na", "```bash\nb\n```")),
        ("assistant\n<think>\n", "a", ("a", "")),
        ("<think>", "{ ``` a</think>b", ("{ ``` a", "b")),
        ("<think>\n\n</think>\n\n", "b", ("", "b")),
        ("", "<think>a</think>b\n<think>c</think>d\n<think>e", ("a\n\nc\n\ne", "b\nd")),
        (
            "",
            "<tool_call>x</tool_call><think><tool_call>y</tool_call>",
            ("<tool_call>y</tool_call>", "<tool_call>x</tool_call>"),
        ),
        ("", "<|channel>thought\na<channel|>b", ("a", "b")),
        ("", f"{ANALYSIS}a{NEXT}<|channel|>final<|message|>b", ("a", "b")),
        ("", f"{ANALYSIS}a <|channel|>final b", ("a <|channel|>final b", "")),
        ("", f"{ANALYSIS}a{NEXT}<|channel|>fin", ("a", "")),
    ],
)
def test_a_reply_is_split(prompt, text, expected):
    assert split_reasoning(text, prompt) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Models write <think> first.",
        "```bash\ncat <<E\n<think>\n</think>\nE\n```",
        "<tool_call>\n<think>\n</think></tool_call>",
        '{"reason": "it printed </think>"}',
    ],
)
def test_a_marker_that_is_only_quoted_stays_in_the_answer(text):
    assert split_reasoning(text) == ("", text)


@pytest.mark.fuzz
@given(
    st.sampled_from(sorted(REASONING_MARKERS)),
    st.lists(st.sampled_from(["```", "\n", "<tool_call>", "</tool_call>", "{", "DRAFT", "<think>"])).map("".join),
    st.booleans(),
    st.booleans(),
)
def test_nothing_in_reasoning_reaches_the_answer(marker, thought, is_opened_by_prompt, is_cut):
    text = thought if is_cut else f"{thought}{REASONING_MARKERS[marker]}answer"
    _, answer = split_reasoning(text, marker) if is_opened_by_prompt else split_reasoning(marker + text)
    assert answer == ("" if is_cut else "answer")


@pytest.mark.parametrize("field", ["text", "content"])
async def test_a_reply_sent_back_with_or_without_its_reasoning_stays_in_one_row(tokenizer, field):
    chat = scripted_policy(tokenizer, ["<think>a</think>b"] * 3).chat(Limits(), Clock(), seed=0)
    messages = []
    for _ in range(3):
        messages.append(Message("user", "Go."))
        reply = await chat.complete(messages)
        messages.append(Message("assistant", getattr(reply, field)))
    assert (reply.reasoning, reply.content, len(chat.trajectory.rows())) == ("a", "b", 1)


@pytest.mark.parametrize("is_verbatim", [False, True])
async def test_of_two_replies_with_one_answer_the_chosen_one_goes_on(tokenizer, is_verbatim):
    policy = scripted_policy(tokenizer, ["<think>first</think>42", "<think>second</think>42", "Done."])
    chat = policy.chat(Limits(), Clock(), seed=0)
    question = Message("user", "Go.")
    chosen, _ = [await chat.complete([question]) for _ in range(2)]
    await chat.complete([question, Message("assistant", chosen.text) if is_verbatim else chosen.message, question])
    assert "<think>first" in tokenizer.decode(policy.engine.requests[-1].prompt)


def test_a_reply_that_ended_in_mid_thought_is_no_demonstration():
    segments = []
    for text in ("```bash\nrm x\n```", "a</think>b"):
        segments.append(Segment(len(segments) - 1 if segments else None, (), "assistant\n<think>\n"))
        segments.append(Segment(len(segments) - 1, (), text, logprobs=()))
    assert [reply.message.content for reply in read_replies(Trajectory(tuple(segments))) if not reply.cut] == ["b"]
