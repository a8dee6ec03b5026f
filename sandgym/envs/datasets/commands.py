"""The shell commands that generated tasks have as their solutions. A warm start imitates them, quotes and all."""

import re
import shlex

# How the first release wrote a function's solution.
PRINTF_SOLUTION = re.compile(r"printf %s ((?:'[^']*'|\"'\")+) >solution\.py")


def make_heredoc(command: str, text: str) -> str:
    """Return `command` with `text` as its input, exactly as it is."""
    delimiter = "EOF"
    while delimiter in text:
        delimiter += "_"
    body = text.removesuffix("\n")
    return f"{command} <<'{delimiter}'\n{body}\n{delimiter}"


def upgrade_solution(command: str) -> str:
    """Turn an older set's `printf` of a quoted file into a heredoc. Any other command stays as it is."""
    match = PRINTF_SOLUTION.fullmatch(command)
    return make_heredoc("cat > solution.py", shlex.split(match[1])[0]) if match else command
