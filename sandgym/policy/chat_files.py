"""The files that say how to talk to a model: its tokenizer, chat template and generation config."""

import copy
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from sandgym.policy.models import load_generation_config
from sandgym.policy.rendering.template import SENTINEL, STORED_SETTINGS, Template
from sandgym.records import Message

log = logging.getLogger(__name__)


def make_template(
    name: str, tokenizer: Any, hf_config: Any, options: Mapping[str, Any], renderer: str = "auto"
) -> Template:
    """Create the model's `Template`, with the stop tokens from its generation config."""
    stop_ids = load_generation_config(name, hf_config).eos_token_id
    if isinstance(stop_ids, int):
        stop_ids = [stop_ids]
    template = Template(tokenizer, options, stop_ids or (), renderer)
    if _writes_unknown_reasoning(template):
        log.warning(
            "the chat template of %s marks reasoning in a way that sandgym does not know, so agents will take it for "
            "part of the answer, and may run what it drafts. Turn reasoning off in template_options",
            name,
        )
    return template


def _writes_unknown_reasoning(template: Template) -> bool:
    """Have the template write a reply with reasoning, and test whether that is left in the answer."""
    try:
        prompt, conversation = template.render_reply(Message("assistant", "b"), reasoning=SENTINEL)
    except Exception:  # a chat template is arbitrary code, and can raise anything
        return False
    return SENTINEL in template.extract_answer(prompt, conversation)


def save_chat_files(template: Template, temperature: float, folder: Path) -> None:
    """Write files with which other programs prompt and sample a checkpoint as training did, with nothing to set.

    The base model's own would bring back its top-k, top-p and repetition penalty, and the template's own defaults.
    """
    options = json.loads(json.dumps(template.options, default=str))  # YAML reads a date as an object
    tokenizer = copy.copy(template.tokenizer)
    tokenizer.chat_template = _with_defaults(tokenizer.chat_template, options)
    has_used_tools = "tool_format" in vars(template)
    stored = {
        "template_options": options,
        "renderer": template.renderer,
        "tool_format": template.tool_format.parser.name if has_used_tools else template.stored_tool_format,
    }
    tokenizer.init_kwargs = tokenizer.init_kwargs | {STORED_SETTINGS: stored}
    tokenizer.save_pretrained(folder)

    # transformers would otherwise take the top 50.
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
    GenerationConfig(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=sorted(template.stop_with_tools if has_used_tools else template.stop),
        pad_token_id=tokenizer.pad_token_id,
        **sampling,
    ).save_pretrained(folder)


def _with_defaults(chat_template: str | Mapping[str, str], options: Mapping[str, Any]) -> Any:
    """Make `options` the defaults of a chat template, or of each of several named ones."""
    if not isinstance(chat_template, str):
        return {name: _with_defaults(text, options) for name, text in chat_template.items()}
    for name in filter(str.isidentifier, options):
        value = options[name]
        # Jinja reads Python's literals. The plus keeps a newline that the template begins with.
        chat_template = f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif +%}}{chat_template}"
    return chat_template
