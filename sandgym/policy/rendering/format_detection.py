"""Finding a model's tool format from its chat template.

The template is made to write a call, and the first parser that reads it back is the model's. So the result is the
same under any name or path, and cannot disagree with the template.
"""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from sandgym.errors import ConfigError, shorten_error
from sandgym.policy.rendering.tagged_calls import GLM, QWEN_XML
from sandgym.policy.rendering.template import Template
from sandgym.policy.rendering.tool_calls import HarmonyParser, HermesParser, RendererParser, ToolCallParser
from sandgym.policy.rendering.tool_formats import InlineFormat, RendererFormat, TemplateFormat, ToolFormat
from sandgym.records import Message, ToolCall
from sandgym.utils.sequences import count_common_prefix

log = logging.getLogger(__name__)

PROBE_PARAMETERS = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "How many."},
        "text": {"type": "string", "description": "What."},
    },
    "required": ["count", "text"],
}
PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "Does a probe.", "parameters": PROBE_PARAMETERS},
}
PROBE_ARGUMENTS = {"count": 3, "text": 'two "quoted"\nlines'}
PROBE_CALL = ToolCall("probe_tool", json.dumps(PROBE_ARGUMENTS), "call_0_0")
PROBE_QUESTION = Message("user", "a")
PROBE_RESULT = Message("tool", "probe_result", tool_call_id=PROBE_CALL.id)


def make_tool_format(template: Template) -> ToolFormat:
    """Create the format that `template.renderer` selects: a renderer's name, `generic` for Hermes, or `auto`."""
    from renderers.base import MODEL_RENDERER_MAP

    model = template.tokenizer.name_or_path
    if template.renderer not in ("auto", "generic"):
        return _make_renderer_format(template, template.renderer)

    answer = _render_probe_call(template)
    if answer:
        parsers = _list_parsers(template) if template.renderer == "auto" else iter([HermesParser()])
        for parser in parsers:
            if _reads_probe_call(parser, answer, template):
                return TemplateFormat(template, parser)
    if template.renderer == "generic":
        return InlineFormat(template)
    if model in MODEL_RENDERER_MAP:
        return _make_renderer_format(template, MODEL_RENDERER_MAP[model])

    cause = "writes tool calls in a format that sandgym cannot read" if answer else "has no usable format for tools"
    log.warning(
        "the chat template of %s %s, so the model is asked for JSON in <tool_call> tags, which it may not have been "
        "trained on. Set renderer to choose a format, or to generic to accept this one",
        model,
        cause,
    )
    return InlineFormat(template)


def _render_probe_call(template: Template) -> str | None:
    """Return the answer in which the template writes a call, or None unless it also shows tools and results."""
    conversation = [PROBE_QUESTION, Message("assistant", "", (PROBE_CALL,))]
    try:
        prompt = template.render([PROBE_QUESTION], [PROBE_TOOL])
        with_call = template.render(conversation, [PROBE_TOOL], add_generation_prompt=False)
        with_result = template.render([*conversation, PROBE_RESULT], [PROBE_TOOL])
    except Exception:  # a chat template is arbitrary code, and can raise anything
        return None
    if PROBE_CALL.name not in prompt or PROBE_RESULT.content not in with_result:
        return None
    return template.extract_answer(prompt, with_call)


def _reads_probe_call(parser: ToolCallParser, answer: str, template: Template) -> bool:
    calls = parser.parse(answer, template.encode(answer), [PROBE_TOOL]).calls
    return [(call.name, json.loads(call.arguments)) for call in calls] == [(PROBE_CALL.name, PROBE_ARGUMENTS)]


def _list_parsers(template: Template) -> Iterator[ToolCallParser]:
    """Yield each parser that the tokenizer has the control tokens for. Of the library's, the likeliest is first."""
    from renderers.base import MODEL_RENDERER_MAP

    yield from (HermesParser(), HarmonyParser(), QWEN_XML, GLM)
    names = sorted(set(MODEL_RENDERER_MAP.values()) - {"gpt-oss"})  # that one would download its vocabulary
    likeliest = template.stored_tool_format or MODEL_RENDERER_MAP.get(template.tokenizer.name_or_path)
    for name in sorted(names, key=lambda name: name != likeliest):
        with suppress(ConfigError):
            yield _make_renderer_parser(template, name, {})


def _make_renderer_parser(template: Template, name: str, options: Mapping[str, Any]) -> RendererParser:
    from renderers.base import create_renderer
    from renderers.configs import config_from_name

    try:
        # Keeping earlier reasoning in the context lets the episode train as one row.
        config = config_from_name(name).model_copy(update={"thinking_retention": "all"})
        renderer = create_renderer(template.tokenizer, config, chat_template_kwargs=options)
    except (AssertionError, ValueError) as error:
        raise ConfigError(f"renderer: '{name}' does not fit: {shorten_error(error)}") from error
    return RendererParser(name, [template.decode([token]) for token in renderer.get_stop_token_ids()], renderer)


def _make_renderer_format(template: Template, name: str) -> RendererFormat:
    """Create the format of the renderer `name`, and warn if its first prompt is not the chat template's."""
    tool_format = RendererFormat(template, _make_renderer_parser(template, name, template.options))
    if _render_probe_call(template):
        ours = tool_format.encode_conversation([PROBE_QUESTION], [PROBE_TOOL]).text
        theirs = template.encode_conversation([PROBE_QUESTION], [PROBE_TOOL]).text
        same = count_common_prefix(ours, theirs)
        if ours != theirs:
            log.warning(
                "renderer: %s writes %r where the model's chat template has %r",
                name,
                ours[same : same + 60],
                theirs[same : same + 60],
            )
    return tool_format
