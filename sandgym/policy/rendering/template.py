"""Turning messages into token ids with any Hugging Face chat template.

A message may contain the text of a control token, as when a command prints "<|im_end|>". That text must not become the
token, or output could forge a turn. So it is escaped before the template renders, and encoded as ordinary text after.
"""

import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from sandgym.errors import ConfigError
from sandgym.policy.rendering.openai_format import to_openai_message
from sandgym.policy.rendering.reasoning import REASONING_MARKERS, find_open_marker, split_reasoning
from sandgym.records import Message, ToolCall, ToolSpec
from sandgym.utils.sequences import count_common_prefix

if TYPE_CHECKING:
    from sandgym.policy.rendering.tool_formats import ToolFormat

STORED_SETTINGS = "sandgym"  # the key in a checkpoint's tokenizer_config.json
REASONING_FIELDS = "reasoning_content", "thinking"  # of a message, in different templates
# Marks placeholders and escapes in the text that a template renders. Random, so that no command's output can forge it.
SENTINEL = f"x{secrets.token_hex(8)}x"


@dataclass(frozen=True)
class Encoded:
    """A piece of a prompt, as token ids and as text."""

    ids: tuple[int, ...]
    text: str


class Template:
    """A model's tokenizer and chat template."""

    stop: frozenset[int]
    """All tokens that end a reply."""
    end_of_turn_id: int
    """The stop token that the template itself puts after a reply, or failing that the end-of-sequence token."""

    def __init__(
        self, tokenizer: Any, options: Mapping[str, Any], stop: Iterable[int] = (), renderer: str = "auto"
    ) -> None:
        """Check the chat template. `options` are passed to it, and `stop` lists further tokens that end a reply."""
        if not tokenizer.chat_template:
            raise ConfigError(f"model: {tokenizer.name_or_path} has no chat template; use an instruction-tuned variant")
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ConfigError(f"model: {tokenizer.name_or_path} has no tokenizer.json")
        self.tokenizer = tokenizer
        stored = tokenizer.init_kwargs.get(STORED_SETTINGS, {})
        self.options = {**stored.get("template_options", {}), **options}
        self.renderer: str = stored.get("renderer", "auto") if renderer == "auto" else renderer
        self.stored_tool_format: str | None = stored.get("tool_format")

        # Control tokens are all added tokens, such as <think>. Some of them, such as <|im_end|>, are also special.
        controls = {id_: token for id_, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self._control_ids = {token.content: id_ for id_, token in controls.items()}
        self._control_pattern = _compile_alternatives(self._control_ids)
        self._special_pattern = _compile_alternatives(token.content for token in controls.values() if token.special)

        # The same tokenizer with no control tokens, for text that merely looks like one.
        self._text_tokenizer = Tokenizer(tokenizer.backend_tokenizer.model)
        self._text_tokenizer.normalizer = tokenizer.backend_tokenizer.normalizer
        self._text_tokenizer.pre_tokenizer = tokenizer.backend_tokenizer.pre_tokenizer

        try:
            self._has_system_role = SENTINEL in self.render([Message("system", SENTINEL), Message("user", "a")])
        except TemplateError:
            self._has_system_role = False

        end_of_turn_id = self._find_end_of_turn_token()
        self._closes_replies = end_of_turn_id is not None  # GLM's does not: the next role's token ends a reply
        candidates = (*stop, tokenizer.eos_token_id, end_of_turn_id)
        stop_ids = [token for token in candidates if token is not None]
        if not stop_ids:
            raise ConfigError(f"model: {tokenizer.name_or_path} has no token that ends a reply")
        self.stop = frozenset(stop_ids)
        self.end_of_turn_id = stop_ids[-1]

        if self.renderer != "auto":
            _ = self.tool_format  # so that a renderer which does not fit the model is refused now

    def _find_end_of_turn_token(self) -> int | None:
        """Return the special token that the template puts right after a reply, if there is one."""
        model = self.tokenizer.name_or_path
        try:
            text = self.render([Message("user", "a"), Message("assistant", SENTINEL)], add_generation_prompt=False)
        except TemplateError as error:
            raise ConfigError(f"model: the chat template of {model} fails: {error}") from None
        if SENTINEL not in text:
            raise ConfigError(f"model: the chat template of {model} does not take plain text")
        match = self._special_pattern.match(text.partition(SENTINEL)[2].lstrip())
        return self._control_ids[match[0]] if match else None

    @cached_property
    def tool_format(self) -> "ToolFormat":
        """How conversations that have tools are encoded and parsed."""
        from sandgym.policy.rendering.format_detection import make_tool_format

        return make_tool_format(self)

    @cached_property
    def stop_with_tools(self) -> frozenset[int]:
        """`stop`, and the tokens that end a reply with calls, which not every generation config lists."""
        stop_tokens = self.tool_format.parser.stop_tokens
        return self.stop | {self._control_ids[token] for token in stop_tokens if token in self._control_ids}

    @cached_property
    def answer_prefix(self) -> str:
        """What a reply with no reasoning must begin with, such as the end of a section that the prompt opens."""
        question = Message("user", "a")
        prompt = self.render([question])
        conversation = self.render([question, Message("assistant", SENTINEL)], add_generation_prompt=False)
        before_answer = conversation.partition(SENTINEL)[0]
        if before_answer.startswith(prompt):
            return before_answer.removeprefix(prompt)
        return REASONING_MARKERS.get(find_open_marker(prompt), "")

    def encode_conversation(self, messages: Sequence[Message], tools: Sequence[ToolSpec] = ()) -> Encoded:
        """Encode a whole conversation, up to where the next reply begins."""
        if not self._has_system_role and messages[0].role == "system":
            merged = Message("user", "\n\n".join(message.content for message in messages[:2]))
            messages = [merged, *messages[2:]]
        return self.encode_escaped(self.render(messages, tools))

    def bridge(
        self,
        reply: Sequence[int],
        messages: Sequence[Message],
        tools: Sequence[ToolSpec] = (),
        calls: Sequence[ToolCall] = (),
    ) -> Encoded | None:
        """Encode the `messages` that follow a sampled `reply`, which made `calls`, up to where the next reply begins.

        The text is cut from a placeholder conversation. Rendering the real one would rewrite earlier replies, since
        many templates drop their reasoning. Returns None if the template does not show replies verbatim.
        """
        placeholder = f"{SENTINEL}reply"
        stand_in_calls = tuple(replace(call, arguments=json.dumps({"a": placeholder})) for call in calls)
        stand_in = Message("assistant", "" if calls else placeholder, stand_in_calls)
        _, is_shown, text = self.render([Message("user", "a"), stand_in, *messages], tools).rpartition(placeholder)
        stop = self.stop_with_tools if tools or calls else self.stop
        if calls:  # the rest of the last call is in the reply too
            ends = (match for match in self._control_pattern.finditer(text) if self._control_ids[match[0]] in stop)
            text = text[next((match.start() for match in ends), len(text)) :]
        if not (is_shown and text):
            return None

        first_token = self._control_pattern.match(text.lstrip())
        if first_token and reply and reply[-1] in stop:
            first_id = self._control_ids[first_token[0]]
            # gpt-oss, for one, ends a reply with another token than its template puts after earlier ones.
            closes_reply = self._closes_replies and (first_id == self.end_of_turn_id or not calls)
            if first_id == reply[-1] or closes_reply:  # the reply already has its closing token
                encoded = self.encode_escaped(text.lstrip())
                return Encoded(encoded.ids[1:], encoded.text[first_token.end() :])
        return self.encode_escaped(text)

    def extract_answer(self, prompt: str, conversation: str) -> str:
        """Return what a rendered `conversation` adds to the rendered `prompt` of its last reply, less any reasoning."""
        ids = self.encode(conversation)
        start = count_common_prefix(self.encode(prompt), ids)
        return split_reasoning(self.decode(ids[start:]), self.decode(ids[:start]))[1]

    def encode(self, text: str) -> tuple[int, ...]:
        """Encode trusted text, in which the text of a control token becomes that token."""
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: Sequence[int]) -> str:
        """Decode tokens verbatim, special ones included."""
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def render(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec] = (), *, add_generation_prompt: bool = True
    ) -> str:
        """Apply the chat template. The result may hold escapes, so encode it with `encode_escaped`."""
        options = {**self.options, "tools": list(tools)} if tools else self.options
        text = self.tokenizer.apply_chat_template(
            self.escape_messages(messages), tokenize=False, add_generation_prompt=add_generation_prompt, **options
        )
        return str(text)

    def render_reply(self, reply: Message, reasoning: str, tools: Sequence[ToolSpec] = ()) -> tuple[str, str]:
        """Render the prompt of a stand-in question, and then the conversation in which `reply` answers it."""
        options = {**self.options, "tools": list(tools)} if tools else self.options
        messages = self.make_exchange(reply, reasoning)
        render = partial(self.tokenizer.apply_chat_template, tokenize=False, **options)
        return render(messages[:1], add_generation_prompt=True), render(messages, add_generation_prompt=False)

    def make_exchange(self, reply: Message, reasoning: str) -> list[dict[str, Any]]:
        """Make the escaped messages of a stand-in question and `reply`, with `reasoning` under each of its names."""
        question, answer = self.escape_messages([Message("user", "a"), reply])
        return [question, answer | dict.fromkeys(REASONING_FIELDS if reasoning else (), reasoning)]

    def escape_messages(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """Convert messages to the dicts that templates take, escaping text that looks like a control token."""
        escaped = [to_openai_message(message) for message in messages]
        for message in escaped:
            # The model and the system prompt may write tags such as <think>, but a command's output may not.
            pattern = self._control_pattern if message["role"] in ("user", "tool") else self._special_pattern
            message["content"] = pattern.sub(_escape, message["content"])
            for call in message.get("tool_calls", ()):
                function = call["function"]
                with suppress(ValueError, RecursionError):
                    function["arguments"] = json.loads(self._special_pattern.sub(_escape, function["arguments"]))
        return escaped

    def encode_escaped(self, text: str) -> Encoded:
        """Encode rendered text: the template's control tokens as such, and the escaped ones as ordinary text."""
        if SENTINEL not in text:
            return Encoded(self.encode(text), text)
        ids: list[int] = []
        for piece in self._control_pattern.split(text):
            if piece in self._control_ids:
                ids.append(self._control_ids[piece])
            else:
                ids += self._encode_without_controls(_unescape(piece))
        return Encoded(tuple(ids), _unescape(text))

    def _encode_without_controls(self, text: str) -> list[int]:
        tokenizer = self._text_tokenizer
        ids = []
        for token in tokenizer.encode(text).ids:
            token_text = tokenizer.id_to_token(token) or ""
            if token_text in self._control_ids:  # a unigram vocabulary can still match one as a word, so spell it out
                ids += [piece.id for character in token_text for piece in tokenizer.model.tokenize(character)]
            else:
                ids.append(token)
        return ids


def _compile_alternatives(texts: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that captures any of `texts`, longest first. With no texts, it never matches."""
    alternatives = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    return re.compile(f"({alternatives or '(?!)'})")


def _escape(match: re.Match[str]) -> str:
    return f"{SENTINEL}{match[0].encode().hex()}x"


def _unescape(text: str) -> str:
    return re.sub(f"{SENTINEL}([0-9a-f]+)x", lambda match: bytes.fromhex(match[1]).decode(), text)
