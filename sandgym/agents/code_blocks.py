"""Reading a shell command from a Markdown code block, and writing one into it."""

import re
import textwrap
from collections.abc import Sequence

from sandgym.agents.shell_lexer import ShellLexer
from sandgym.envs.coplayers import ASK

SHELL_LANGUAGES = ("", "bash", "sh", "shell")
OPENING_FENCE = re.compile(r"(`{3,})[ \t]*([\w+-]*)\s*$")  # the backticks and the language, at the end of a line


def parse_command(answer: str) -> str | None:
    """Return the first closed, non-empty shell code block, or None."""
    lines = answer.replace("\r\n", "\n").split("\n")
    start = 0
    while start < len(lines):
        match = OPENING_FENCE.search(lines[start][-80:])  # the slice bounds the search on a very long line
        start += 1
        if not match:
            continue
        is_shell = match[2].lower() in SHELL_LANGUAGES
        is_question = "".join(lines[start : start + 1]).lstrip().startswith(f"{ASK} ")
        end = _find_closing_fence(lines, start, match[1], is_shell=is_shell and not is_question)
        if end is None:
            return None
        command = textwrap.dedent("\n".join(lines[start:end])).strip()
        if is_shell and command:
            return command
        start = end + 1
    return None


def _find_closing_fence(lines: Sequence[str], start: int, fence: str, *, is_shell: bool) -> int | None:
    """Return the index of the line that closes a block. A fence in a heredoc or in quotes is part of the command."""
    lexer = ShellLexer()
    first_in_quotes = None
    for index in range(start, len(lines)):
        line = lines[index]
        if line.strip().startswith(fence) and not line.strip(" \t`") and not lexer.in_heredoc:
            if not lexer.in_quotes:
                return index
            first_in_quotes = first_in_quotes or index
        if is_shell:
            lexer.feed(line)
    return first_in_quotes  # the shell will refuse the quote that is never closed


def format_code_block(command: str) -> str:
    """Wrap a command in a code block that `parse_command` reads back, whatever backticks it contains."""
    longest_backtick_run = max(map(len, re.findall("`+", command)), default=0)
    fence = "`" * max(3, longest_backtick_run + 1)
    return f"{fence}bash\n{command}\n{fence}"
