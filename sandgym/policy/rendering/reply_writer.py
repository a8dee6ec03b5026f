"""Writing a known reply as a model would have sampled it, with reasoning and tool calls in the model's own format.

The model's template renders the reply after a stand-in question, and the reply is what that adds to the prompt:

    prompt          <user> a <assistant>
    conversation    <user> a <assistant> <think> REASONING </think> <call> shell ls </call> <end>
"""

from contextlib import suppress
from dataclasses import replace

from jinja2 import TemplateError

from sandgym.policy.rendering.format_detection import PROBE_TOOL
from sandgym.policy.rendering.reasoning import REASONING_MARKERS, find_open_marker
from sandgym.policy.rendering.template import SENTINEL, Template
from sandgym.records import Message

PLACEHOLDER = f"{SENTINEL}reasoning"  # stands for the reasoning while the template renders


def encode_reply(template: Template, reply: Message, reasoning: str, *, is_finished: bool) -> tuple[int, ...]:
    """Encode an assistant's message. An unfinished one has no stop token, and with no answer ends in mid-thought."""
    text = _write_with_reasoning(template, reply) if reasoning else _write_without_reasoning(template, reply)
    if not (is_finished or reply.content or reply.tool_calls):
        text = text[: text.index(PLACEHOLDER) + len(PLACEHOLDER)] if PLACEHOLDER in text else ""
    [escaped] = template.escape_messages([Message("assistant", reasoning)])
    ids = template.encode_escaped(text.replace(PLACEHOLDER, escaped["content"])).ids

    stop = template.stop_with_tools if reply.tool_calls else template.stop
    end = next((index for index, token in enumerate(ids) if token in stop), len(ids))
    if not is_finished:
        return ids[:end]
    return ids[: end + 1] if end < len(ids) else (*ids, _choose_stop_token(template, reply))


def _render(template: Template, reply: Message, reasoning: str) -> tuple[str, str]:
    if reply.tool_calls:
        return template.tool_format.render_reply(reply, reasoning, [PROBE_TOOL])
    return template.render_reply(reply, reasoning)


def _write_without_reasoning(template: Template, reply: Message) -> str:
    prompt, conversation = _render(template, reply, "")
    if conversation.startswith(prompt):
        return conversation.removeprefix(prompt)
    return template.answer_prefix + template.extract_answer(prompt, conversation)


def _write_with_reasoning(template: Template, reply: Message) -> str:
    """Write the reply with `PLACEHOLDER` where its reasoning goes, unless the prompt turns reasoning off."""
    prompt, conversation = _render(template, reply, "")
    if prompt.rstrip().endswith(tuple(REASONING_MARKERS.values())):
        return _write_without_reasoning(template, reply)

    attempts = [(reply, PLACEHOLDER)]
    if reply.tool_calls and reply.content:  # gpt-oss has only its reasoning for text beside a call
        attempts.append((replace(reply, content=""), f"{PLACEHOLDER}\n\n{reply.content}"))
    for message, reasoning in attempts:
        with suppress(TemplateError):
            _, with_reasoning = _render(template, message, reasoning)
            if with_reasoning.startswith(prompt) and PLACEHOLDER in with_reasoning:
                return with_reasoning.removeprefix(prompt)

    # The template does not show this reply's reasoning in a history, or has no format for it.
    open_marker = find_open_marker(prompt)
    source = str(template.tokenizer.chat_template)
    marker = open_marker or next((marker for marker in REASONING_MARKERS if marker in source), "<think>")
    opening = "" if open_marker else f"{marker}\n"
    closing = REASONING_MARKERS[marker] + ("\n\n" if marker == "<think>" else "")
    return f"{opening}{PLACEHOLDER}\n{closing}{template.extract_answer(prompt, conversation)}"


def _choose_stop_token(template: Template, reply: Message) -> int:
    """Choose how a reply ends where the template leaves that to the next message, as GLM's does."""
    if reply.tool_calls and (stop_tokens := template.tool_format.parser.stop_tokens):
        return template.encode(stop_tokens[-1])[-1]
    following = template.bridge((), [Message("user", "a")])
    return following.ids[0] if following and following.ids[0] in template.stop else template.end_of_turn_id
