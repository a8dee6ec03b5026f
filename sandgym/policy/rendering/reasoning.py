"""Separating a reply's reasoning from its answer. Every agent acts on the answer alone."""

import json
import re
from contextlib import suppress

from sandgym.policy.rendering import harmony

REASONING_MARKERS = {
    "<think>": "</think>",
    "<|channel>thought": "<channel|>",  # Gemma 4
    "[THINK]": "[/THINK]",  # Mistral
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",  # Kimi
    "<thought>": "</thought>",  # Gemini's chat completions
}
CALL_MARKERS = {"<tool_call>": "</tool_call>", "<|tool_call>": "<tool_call|>"}
MARKUP = re.compile(
    "|".join(["`{3,}", *map(re.escape, [*REASONING_MARKERS, *REASONING_MARKERS.values(), *CALL_MARKERS])])
)
CLOSING_MARKER = re.compile("|".join(map(re.escape, REASONING_MARKERS.values())))
FENCE_LANGUAGE = re.compile(r"[ \t]*[\w+-]*[ \t\r]*\n")  # what follows the backticks that open a code block


def find_open_marker(prompt: str) -> str:
    """Return the marker with which a prompt's end opens the reply's reasoning, as many templates arrange, or ""."""
    return next((marker for marker in REASONING_MARKERS if prompt.rstrip().endswith(marker)), "")


def split_reasoning(text: str, prompt: str = "") -> tuple[str, str]:
    """Split a reply into its reasoning and its answer. `prompt` is the end of its prompt, if that is known.

        <think>a</think>b       ("a", "b")
        <think>a                ("a", "")       cut off in mid-thought
        a</think>b              ("a", "b")      the prompt opened it

    A marker inside a code block, a tool call or a JSON reply is part of that, as is one that a sentence mentions.
    """
    text = find_open_marker(prompt) + text
    if harmony.is_harmony(text):
        return harmony.split_reasoning(text)

    thoughts: list[str] = []
    position = _skip_json_object(text)
    answer = text[:position]
    while match := MARKUP.search(text, position):
        marker = match[0]
        answer += text[position : match.start()]
        position = match.end()
        if marker in REASONING_MARKERS and _is_between_blocks(answer):
            end, position = _find_end(text, position, re.escape(REASONING_MARKERS[marker]))
            thoughts.append(text[match.end() : end])
        elif marker in REASONING_MARKERS.values() and not thoughts:
            thoughts.append(answer)
            answer = ""
        else:
            position = _skip_block(text, position, marker)
            answer += text[match.start() : position]
    if not thoughts:
        return "", text
    return "\n\n".join(thought.strip() for thought in thoughts).strip(), (answer + text[position:]).strip()


def _skip_json_object(text: str) -> int:
    """Return where the JSON object that `text` begins with ends, or 0."""
    with suppress(ValueError, RecursionError):
        if text.lstrip().startswith("{"):
            return json.JSONDecoder(strict=False).raw_decode(text, text.index("{"))[1]
    return 0


def _skip_block(text: str, start: int, marker: str) -> int:
    """Return where the tool call or code block that `marker` opens at `start` ends, or `start` if it opens none."""
    if marker in CALL_MARKERS:
        return _find_end(text, start, re.escape(CALL_MARKERS[marker]))[1]
    if not (marker.startswith("`") and FENCE_LANGUAGE.match(text, start)):
        return start
    _, end = _find_end(text, start, rf"(?m)^[ \t]*{marker}`*(?![\w`])")
    # If reasoning ends in it and another block then opens, it was a draft that the model never closed.
    closing_marker = CLOSING_MARKER.search(text, start, end)
    is_abandoned = closing_marker and re.search(rf"(?<!`){marker}\w", text[closing_marker.end() : end])
    return closing_marker.start() if closing_marker and is_abandoned else end


def _is_between_blocks(answer: str) -> bool:
    """Return whether the answer so far ends where a section can begin: at a line's start, or after a block."""
    tail = answer[-80:].rstrip(" \t")
    return not tail or tail.endswith(("\n", "```", *CALL_MARKERS.values()))


def _find_end(text: str, start: int, closing: str) -> tuple[int, int]:
    """Return the span of the first match of the pattern `closing` from `start`, or else the text's end."""
    match = re.compile(closing).search(text, start)
    return match.span() if match else (len(text), len(text))
