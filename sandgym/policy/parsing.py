"""Turning sampled tokens into a `Reply`.

An engine stops only at a stop token. Where `ReplyOptions` end a reply earlier, the tokens after that point are dropped.
What is left is just what an engine that had stopped there would have sampled, with the same log-probs.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING

from sandgym.policy.engine import Completion, Request
from sandgym.policy.rendering.reasoning import split_reasoning
from sandgym.policy.reply import Reply, ReplyOptions, find_stop_string
from sandgym.records import ToolSpec

if TYPE_CHECKING:
    from sandgym.policy.rendering.template import Template

PROMPT_END_TOKENS = 24  # enough for a marker that opens reasoning, even byte by byte
MARKER_TOKENS = 12  # enough for the end of a marker that closes a call, likewise
CALL_END = re.compile(r"call(.end)?.?>\s*$")  # as in </tool_call>, <tool_call|> and <|tool_call_end|>
MAX_CALL_ENDS = 8  # each is tried by parsing the reply again


@dataclass(frozen=True)
class ReplyParser:
    """Parses the completions of one request."""

    template: "Template"
    request: Request
    tools: Sequence[ToolSpec]
    options: ReplyOptions

    def parse(self, completion: Completion) -> tuple[Reply, Completion]:
        """Return the reply, and the part of `completion` that it is made of."""
        reply = self._parse_ids(completion.ids)
        if self.options.stop:
            reply = self._end_at_stop_string(completion.ids, reply)
        if self.options.max_calls == 1 and (len(reply.tool_calls) > 1 or reply.problem):
            reply = self._end_after_first_call(completion.ids[: reply.tokens], reply)
        length = reply.tokens
        if length == len(completion.ids):
            return replace(reply, cut=completion.finish == "length" and not reply.stop_string), completion
        ids, logprobs, versions = completion.ids[:length], completion.logprobs[:length], completion.versions[:length]
        return reply, Completion(ids=ids, logprobs=logprobs, versions=versions, finish="stop")

    def _parse_ids(self, ids: tuple[int, ...], text_length: int | None = None) -> Reply:
        """Decode tokens, set their reasoning apart, and if there are tools, read the calls in the answer."""
        template = self.template
        text_ids = ids[:-1] if ids and ids[-1] in self.request.stop else ids
        text = template.decode(text_ids)
        prompt_end = template.decode(self.request.prompt[-PROMPT_END_TOKENS:])
        reasoning, answer = split_reasoning(text[:text_length], prompt_end)
        reply = Reply(text, False, answer, reasoning, prompt_tokens=len(self.request.prompt), tokens=len(ids))
        if not self.tools or self.options.max_calls == 0:
            return reply
        parsed = template.tool_format.parser.parse(answer, self._find_answer_ids(text_ids, answer), self.tools)
        turn = self.request.turn
        calls = tuple(replace(call, id=f"call_{turn}_{index}") for index, call in enumerate(parsed.calls))
        return replace(reply, content=parsed.content, tool_calls=calls, problem=parsed.problem)

    def _find_answer_ids(self, ids: tuple[int, ...], answer: str) -> tuple[int, ...]:
        """Return the tokens of a reply's answer: as sampled if it ends the reply, so that text stays text."""
        answer = answer.strip()

        def decode_from(index: int) -> str:
            return self.template.decode(ids[index:]).strip()

        start = bisect_left(range(len(ids)), True, key=lambda index: len(decode_from(index)) <= len(answer))
        return ids[start:] if decode_from(start) == answer else self.template.encode(answer)

    def _end_at_stop_string(self, ids: tuple[int, ...], reply: Reply) -> Reply:
        """Keep the tokens up to the one that completes the answer's first stop string, if it has one."""
        hit = find_stop_string(reply.text, self.options.stop, _find_answer_start(reply))
        if hit is None:
            return reply
        position, string = hit
        length = bisect_left(
            range(len(ids)), True, key=lambda end: string in self.template.decode(ids[:end])[position:]
        )
        return replace(self._parse_ids(ids[:length], position), stop_string=string)

    def _end_after_first_call(self, ids: tuple[int, ...], reply: Reply) -> Reply:
        """Keep the fewest tokens that hold the first call. A format that closes all its calls together keeps all."""
        decode = self.template.decode
        lengths = range(1, len(ids) + 1)
        call_ends = (end for end in lengths if CALL_END.search(decode(ids[max(0, end - MARKER_TOKENS) : end])))
        for end in islice(call_ends, MAX_CALL_ENDS):
            shorter = self._parse_ids(ids[:end])
            if len(shorter.tool_calls) == 1:
                return shorter
        return replace(reply, tool_calls=reply.tool_calls[:1])


def _find_answer_start(reply: Reply) -> int:
    """Return where in a reply's text its answer begins."""
    if not reply.reasoning:
        return 0
    if not (reply.content or reply.tool_calls):
        return len(reply.text)
    reasoning_end = max(0, reply.text.find(reply.reasoning)) + len(reply.reasoning)
    first_line = reply.content.partition("\n")[0]
    return max(reasoning_end, reply.text.find(first_line, reasoning_end))
