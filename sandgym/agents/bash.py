"""An agent for any chat model: one shell command a turn, in a code block."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import ClassVar

from pydantic import field_validator

from sandgym.envs.coplayers import ASK, SUBMIT
from sandgym.envs.env import Env
from sandgym.errors import PolicyLimit
from sandgym.policy.chat import Chat, Reply
from sandgym.records import Message, Turn
from sandgym.utils.settings import Settings

SYSTEM = f"""\
You work in a Linux shell. Answer with one command in a code block, like this:

```bash
ls
```

You will then see its output. When the task is done, answer with the command `{SUBMIT}`."""
HOW_TO_ASK = f"\n\nTo ask me something, use the command `{ASK} QUESTION`."
NO_COMMAND = "No command found. Answer with one command in a ```bash code block."
CUT_OFF = "Your answer was too long and was cut off. Answer with one short command."

SHELL_LANGUAGES = ("", "bash", "sh", "shell")
OPENING_FENCE = re.compile(r"(`{3,})[ \t]*([\w+-]*)\s*$")  # the backticks and the language, at the end of a line


def parse_command(answer: str) -> str | None:
    """Return the first closed, non-empty shell code block, or None."""
    for language, code in _find_code_blocks(answer):
        command = textwrap.dedent(code).strip()
        if language.lower() in SHELL_LANGUAGES and command:
            return command
    return None


def _find_code_blocks(text: str) -> Iterator[tuple[str, str]]:
    """Yield the language and the code of each closed Markdown code block."""
    open_fence = ""
    language = ""
    code_lines: list[str] = []
    for line in text.replace("\r\n", "\n").split("\n"):
        if not open_fence:
            if match := OPENING_FENCE.search(line[-80:]):  # the slice bounds the search on a very long line
                open_fence, language = match.groups()
                code_lines = []
        elif _is_closing_fence(line, open_fence):
            yield language, "\n".join(code_lines)
            open_fence = ""
        else:
            code_lines.append(line)


def _is_closing_fence(line: str, open_fence: str) -> bool:
    return line.strip().startswith(open_fence) and not line.strip(" \t`")


def format_code_block(command: str) -> str:
    """Wrap a command in a code block that `parse_command` reads back, whatever backticks it contains."""
    longest_backtick_run = max(map(len, re.findall("`+", command)), default=0)
    fence = "`" * max(3, longest_backtick_run + 1)
    return f"{fence}bash\n{command}\n{fence}"


def format_observation(turn: Turn) -> str:
    """Return what the model is shown of a turn: its output, and any exit code other than 0."""
    output = turn.observation.rstrip("\n")
    lines = [output] if output else []
    if turn.exit_code:
        lines.append(f"[exit code {turn.exit_code}]")
    return "\n".join(lines) or "[no output]"


class BashAgent(Settings):
    """Asks the model for one shell command a turn, and shows it the output."""

    can_branch: ClassVar[bool] = True
    system: str = SYSTEM
    """The system prompt. Unset, it tells the model to answer with one command in a code block; empty, there is none."""
    examples: tuple[str, ...] = ()
    """Few-shot messages that are shown before the task: a user's, then the assistant's, and so on in pairs."""

    @field_validator("examples")
    @classmethod
    def _require_pairs(cls, examples: tuple[str, ...]) -> tuple[str, ...]:
        if len(examples) % 2:
            raise ValueError("each user message needs a reply after it")
        return examples

    def replies_for(self, commands: Sequence[str]) -> list[str]:
        """Return the replies with which a model would run `commands` and submit."""
        return [format_code_block(command) for command in (*commands, SUBMIT)]

    async def run(self, env: Env, chat: Chat) -> None:
        """Run the model's commands until its submission is accepted or it runs out of turns."""
        messages = [Message("system", self.system)] if self.system else []
        for question, answer in zip(self.examples[::2], self.examples[1::2], strict=True):
            messages += [Message("user", question), Message("assistant", answer)]
        messages.append(Message("user", env.instruction + (HOW_TO_ASK if env.has_user else "")))
        while True:
            reply = await chat.complete(messages)
            turn = await _act(env, reply)
            if turn is None:
                return
            if not env.turns_left:
                raise PolicyLimit("tokens" if reply.cut else "turns")
            messages += [reply.message, Message("user", format_observation(turn))]


async def _act(env: Env, reply: Reply) -> Turn | None:
    """Spend a turn on the reply's command. Returns None if it submits the work, and that is accepted."""
    command = parse_command(reply.content)
    if command is None:
        return env.note(CUT_OFF if reply.cut else NO_COMMAND)
    if command == SUBMIT:
        return env.note(CUT_OFF) if reply.cut else await env.submit()
    if env.has_user and command.startswith(f"{ASK} "):
        return await env.ask(command.removeprefix(f"{ASK} "))
    return await env.step(command)
