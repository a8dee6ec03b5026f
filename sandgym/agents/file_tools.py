"""The `view` and `edit` tools, whose names, parameters and docstrings the model sees.

They read and write through the agent's shell, so that its permissions and its working directory apply.
"""

import asyncio
import base64
import re
import secrets
import shlex
from contextlib import suppress

from pydantic import PositiveInt

from sandgym.agents.text_file import FileProblem, TextFile
from sandgym.envs.env import Env
from sandgym.providers.shell.clipping import clip_text
from sandgym.records import Turn

MAX_FILE_BYTES = 16 * 2**20
READ_TRIES = 3

READ_SCRIPT = """\
({{ set +xv; }} 2>/dev/null; f={path}
[[ -e $f ]] || {{ echo 'There is no such file.'; exit 1; }}
[[ -f $f ]] || {{ echo 'That is not a regular file.'; exit 1; }}
[[ -r $f ]] || {{ echo 'Permission denied.'; exit 1; }}
size=$(wc -c <"$f")
((size <= {limit})) || {{ echo 'The file is larger than {limit} bytes. Use the shell.'; exit 1; }}
echo {marker} $size; head -c "$size" <"$f" | base64; echo {marker})"""
WRITE_SCRIPT = '(f={path}; mkdir -p -- "$(dirname -- "$f")" && printf %s {text} >|"$f")'
# It writes into the file itself, which keeps its mode, its owner and its links.
SPLICE_SCRIPT = """\
(f={path}; t=$(mktemp) || exit; trap 'rm -f "$t"' EXIT
{{ head -c {start} <"$f" && printf %b {data} && tail -c +{after} <"$f"; }} >|"$t" && cat "$t" >|"$f")"""


async def view(env: Env, path: str, first_line: PositiveInt = 1, lines: PositiveInt = 200) -> Turn:
    """Show part of a file, with line numbers."""
    try:
        file = TextFile(await _read_file(env, path))
    except FileProblem as problem:
        return await _fail(env, problem)
    text = _number_lines(file, first_line, lines, env.limits.observation_bytes)
    return env.note(text, f"view {shlex.quote(path)} {first_line} {lines}")


async def edit(env: Env, path: str, new: str, old: str = "") -> Turn:
    """Replace the text `old`, which must occur once in the file, with `new`. Without `old`, write the whole file."""
    if not old:
        return await env.step(WRITE_SCRIPT.format(path=shlex.quote(path), text=shlex.quote(new)))
    try:
        splice = await asyncio.to_thread(TextFile(await _read_file(env, path)).plan_edit, old, new)
    except FileProblem as problem:
        return await _fail(env, problem)
    data = _quote_for_printf(splice.data)
    return await env.step(
        SPLICE_SCRIPT.format(path=shlex.quote(path), start=splice.start, data=data, after=splice.end + 1)
    )


async def _read_file(env: Env, path: str) -> bytes:
    marker = secrets.token_hex(8)
    script = READ_SCRIPT.format(path=shlex.quote(path), limit=MAX_FILE_BYTES, marker=marker)
    for _ in range(READ_TRIES):  # a background job's output can land in the middle
        result = await env.sandbox.exec(script, timeout=env.limits.command_seconds, limit=2 * MAX_FILE_BYTES)
        if result.exit_code:
            raise FileProblem(result.output.strip().rpartition("\n")[2][-200:] or "The file could not be read.")
        with suppress(ValueError):
            *_, body, _ = result.output.split(marker)  # under `set -x`, the script itself comes first
            size, _, encoded = body.partition("\n")
            data = base64.b64decode(encoded.replace("\n", ""), validate=True)
            if len(data) == int(size):
                return data
    raise FileProblem("The file could not be read, as other output got in the way. Use the shell.")


async def _fail(env: Env, problem: FileProblem) -> Turn:
    return await env.step(f"(echo {shlex.quote(str(problem))}; exit 1)")


def _number_lines(file: TextFile, first_line: int, count: int, max_bytes: int) -> str:
    """Number the wanted lines, as many as fit in `max_bytes`, and say what is left."""
    line_count = file.count_lines()
    if first_line > line_count:
        return f"[the file has {line_count} lines]"
    shown: list[str] = []
    bytes_left = max_bytes
    for number, line in enumerate(file.show_lines(first_line - 1, count), first_line):
        numbered = f"{number:6}\t{clip_text(line, max_bytes)}\n"
        bytes_left -= len(numbered.encode())
        if shown and bytes_left < 0:
            break
        shown.append(numbered)
    next_line = first_line + len(shown)
    if next_line <= line_count:
        shown.append(f"[lines {next_line} to {line_count} follow]\n")
    if file.has_crlf:
        shown.append("[the file has CRLF line endings, which edit keeps]\n")
    return "".join(shown)


def _quote_for_printf(data: bytes) -> str:
    """Return the argument from which `printf %b` writes `data`."""
    text = data.decode(errors="surrogateescape")
    return shlex.quote(re.sub("[\\\\\0\r\udc80-\udcff]", lambda match: f"\\0{ord(match[0]) & 0xFF:03o}", text))
