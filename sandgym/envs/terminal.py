"""Turns a command's output into an observation: what a terminal would show of it, within a limit."""

import asyncio
import re

from sandgym.providers.shell.clipping import clip_text, join_around_cut

RAW_OUTPUT_BYTES = 2**20  # how much is fetched, since most of a progress bar's frames are overwritten
CUT_MARKER = re.compile(r"\n\[\.\.\. (\d{1,18}) bytes cut \.\.\.\]\n")
COLOUR = re.compile(r"\x1b\[[0-9;]{0,64}m")
NEEDS_RENDERING = re.compile(r"\r(?!\n)|[\x08\x1b]")
TOKEN = re.compile(
    r"(?P<text>[^\r\n\x08\x1b]+)"
    r"|\x1b\[(?P<argument>[0-?]{0,64})[ -/]?(?P<command>[@-~])"
    r"|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[()][0-~]|\x1b[78=>M]"  # titles, links and modes, which show nothing
    r"|[\r\n\x08\x1b]"
)
MAX_INLINE_CHARACTERS = 20_000  # more could hold up the event loop
MAX_COLUMN = 1000  # to which the cursor can be sent
MAX_EDITED_LINE = 10_000  # overwriting a longer line would take quadratic time, so it starts a new one


async def make_observation(raw_output: str, limit: int) -> str:
    """Render output that was fetched with RAW_OUTPUT_BYTES, and keep its first and last bytes, `limit` in all."""
    if len(raw_output) > MAX_INLINE_CHARACTERS:
        return await asyncio.to_thread(_render_and_clip, raw_output, limit)
    return _render_and_clip(raw_output, limit)


def _render_and_clip(raw_output: str, limit: int) -> str:
    marker = CUT_MARKER.search(raw_output) if len(raw_output.encode()) > RAW_OUTPUT_BYTES else None
    if not marker:
        return clip_text(render_output(raw_output), limit)
    head = render_output(raw_output[: marker.start()]).encode()
    tail = render_output(raw_output[marker.end() :]).encode()
    kept_head = head[: limit // 2]
    kept_tail = tail[limit // 2 - limit :]
    bytes_cut = int(marker[1]) + len(head) - len(kept_head) + len(tail) - len(kept_tail)
    return join_around_cut(kept_head, bytes_cut, kept_tail).decode(errors="replace")


def render_output(output: str) -> str:
    """Apply carriage returns, backspaces and cursor movements, and drop colours. Plain CRLF text stays as it is."""
    output = COLOUR.sub("", output)
    if not NEEDS_RENDERING.search(output):
        return output
    screen = _Screen()
    for token in TOKEN.finditer(output):
        if token["text"]:
            screen.write(token["text"])
        elif token["command"]:
            screen.run_command(token["command"], int(token["argument"]) if token["argument"].isdigit() else 0)
        else:
            screen.run_control(token[0])
    return "\n".join(screen.lines)


class _Screen:
    """A terminal with no width and no height, and so with nothing to scroll away or to clear."""

    def __init__(self) -> None:
        self.lines = [""]
        self._row = 0
        self._column = 0

    def write(self, text: str) -> None:
        line = self._get_line_to_edit()
        start = self._column
        self._column += len(text)
        self.lines[self._row] = line[:start].ljust(min(start, MAX_COLUMN)) + text + line[self._column :]

    def run_control(self, character: str) -> None:
        if character == "\r":
            self._column = 0
        elif character == "\x08":
            self._column = max(0, self._column - 1)
        elif character == "\n":
            self._row += 1
            self._column = 0
            if self._row == len(self.lines):
                self.lines.append("")

    def run_command(self, command: str, argument: int) -> None:
        """Carry out an ANSI control sequence, if it moves the cursor or erases."""
        count = argument or 1
        if command in "AF":
            self._row = max(0, self._row - count)
        elif command in "BE":
            self._row = min(len(self.lines) - 1, self._row + count)
        elif command == "K" or (command == "J" and not argument):
            line = self._get_line_to_edit()
            what_stays = {0: line[: self._column], 1: line[self._column :].rjust(len(line))}
            self.lines[self._row] = what_stays.get(argument, "")
            if command == "J":
                del self.lines[self._row + 1 :]
        columns = {"C": self._column + count, "D": self._column - count, "G": count - 1, "E": 0, "F": 0}
        if command in columns:
            self._column = max(0, min(columns[command], MAX_COLUMN))

    def _get_line_to_edit(self) -> str:
        if len(self.lines[self._row]) > MAX_EDITED_LINE:
            self._row = len(self.lines) - 1
            self.run_control("\n")
        return self.lines[self._row]
