"""gpt-oss's Harmony format, in which a reply is several messages, each on a channel:

<|channel|>analysis<|message|>REASONING<|end|><|start|>assistant<|channel|>final<|message|>ANSWER
<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>

It is read as text, since OpenAI's own library downloads its vocabulary on first use.
"""

import re

BODY = "<|message|>"
CALL = "<|call|>"
FIRST_HEADER = re.compile(r"\s*(<\|start\|>assistant)?(\s*to=\S+\s*)?<\|channel\|>")
MESSAGE_END = re.compile(r"<\|(?:end|call|return)\|>")
RECIPIENT = re.compile(r"\bto=functions\.([^\s<]+)")
CALL_MESSAGE = re.compile(r"<\|start\|>to=functions\.([^\s<]+)<\|message\|>(.*?)<\|end\|>", re.DOTALL)


def is_harmony(text: str) -> bool:
    """Return whether a reply begins with the header of a Harmony message."""
    return bool(FIRST_HEADER.match(text[:200]))


def split_reasoning(text: str) -> tuple[str, str]:
    """Split a reply into its reasoning and its answer, which is the final channel and any call for `split_calls`."""
    thoughts = []
    answer = ""
    for message in MESSAGE_END.split(text):
        header, has_body, body = message.partition(BODY)
        recipient = RECIPIENT.search(header)
        if recipient and has_body:
            answer += f"<|start|>{recipient[0]}{BODY}{body}<|end|>"
        elif "<|channel|>final" in header:
            answer += body
        else:
            thoughts.append(body)
    return "\n\n".join(thoughts).strip(), answer.strip()


def split_calls(answer: str) -> tuple[str, list[tuple[str, str]]]:
    """Split an answer from `split_reasoning` into its text, and each call's name and arguments."""
    return CALL_MESSAGE.sub("", answer), CALL_MESSAGE.findall(answer)
