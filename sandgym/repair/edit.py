"""`./edit START NEW` finds the first line of solution.py that begins with START, and makes START's last token NEW.

So `./edit 'if n <' '<='` turns `if n < 3:` into `if n <= 3:`. The change is kept only if the tests then pass.
As START must begin a line, nobody can guess at a bug without reading the code. This runs in the sandbox, many times
an episode, so it imports next to nothing.
"""

import _signal  # type: ignore[import-not-found]
import sys

MAX_CPU_SECONDS = 0.5
PASSED = "The tests pass."
WORD_CHARACTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"
OPERATOR_CHARACTERS = "-+*/<>=!"


def raise_timeout(*_: object) -> None:
    raise TimeoutError


def find_failure(source: str) -> str:
    """Run test.py on `source`, and return the name of the error that it ends with, or ""."""
    module = sys.modules["solution"] = type(sys)("solution")
    _signal.signal(_signal.SIGVTALRM, raise_timeout)
    _signal.setitimer(_signal.ITIMER_VIRTUAL, MAX_CPU_SECONDS)
    try:
        exec(source, vars(module))
        with open("test.py") as tests:
            exec(tests.read(), {})
    except BaseException as error:
        return type(error).__name__
    finally:
        _signal.setitimer(_signal.ITIMER_VIRTUAL, 0)
    return ""


def list_line_starts(source: str) -> list[int]:
    """List where each line begins, after its indentation."""
    starts = []
    offset = 0
    for line in source.split("\n"):
        starts.append(offset + len(line) - len(line.lstrip()))
        offset += len(line) + 1
    return starts


def find_line(source: str, text: str) -> int | None:
    """Return where the first line that starts with `text` begins."""
    return next((start for start in list_line_starts(source) if source.startswith(text, start)), None)


def drop_last_token(text: str) -> str:
    """Take a word, an operator, or else one character off the end of `text`."""
    return min(text.rstrip(WORD_CHARACTERS), text.rstrip(OPERATOR_CHARACTERS), text[:-1], key=len)


def replace_token(source: str, start: str, new: str) -> str | None:
    """Replace the last token of `start` in the first line that begins so. Returns None if no line does."""
    start = start.strip()
    offset = find_line(source, start)
    if offset is None or not start:
        return None
    return source[:offset] + drop_last_token(start) + new + source[offset + len(start) :]


def edit(start: str, new: str) -> str:
    """Try a replacement, and return what to tell the agent."""
    with open("solution.py") as file:
        source = replace_token(file.read(), start, new)
    if source is None:
        return "Failed: not found."
    if failure := find_failure(source):
        return f"Failed: {failure}."
    with open("solution.py", "w") as file:
        file.write(source)
    return PASSED


if __name__ == "__main__":
    print(edit(*sys.argv[1:]) if len(sys.argv) == 3 else "Failed: use ./edit START NEW")
