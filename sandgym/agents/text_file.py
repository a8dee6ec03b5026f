"""A file's bytes as the text that a model is shown, and the bytes that an edit of that text stands for.

The model sees no byte order mark and no CR before a newline, and U+FFFD for each byte that is not UTF-8. It writes its
edits in the same terms, and all three survive them.
"""

import codecs
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

BOM = "\ufeff"
REPLACEMENT = "\ufffd"
UNDECODABLE = re.compile("[\ud800-\udfff]")
WORD = re.compile("[A-Za-z\ud800-\udfff\ufffd]+")
ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


class FileProblem(Exception):
    """Why a file cannot be shown or edited, in words for the model."""


@dataclass(frozen=True)
class Splice:
    """A change that puts `data` in place of the bytes from `start` to `end`."""

    start: int
    end: int
    data: bytes


class TextFile:
    """The contents of a text file. Raises FileProblem for any other."""

    def __init__(self, data: bytes) -> None:
        self._encoding = ENCODINGS.get(data[:2], "utf-8")
        try:
            self._raw = data.decode(self._encoding, "surrogateescape")
        except UnicodeDecodeError:
            raise FileProblem("The file is not text.") from None
        if "\0" in self._raw:
            raise FileProblem("The file is not text.")

    @property
    def has_crlf(self) -> bool:
        return "\r\n" in self._raw

    def count_lines(self) -> int:
        """Count the lines as grep and compilers do."""
        text = self._raw.removeprefix(BOM)
        return text.count("\n") + (text[-1:] not in ("", "\n"))

    def show_lines(self, start: int, count: int) -> Iterator[str]:
        """Yield up to `count` lines as the model is shown them, from the one with index `start`."""
        end = min(start + count, self.count_lines())
        for line in self._raw.removeprefix(BOM).split("\n", end)[start:end]:
            yield _show(line.removesuffix("\r"))

    def plan_edit(self, old: str, new: str) -> Splice:
        """Return the splice that replaces the one occurrence of `old` with `new`."""
        if "\r" in old:  # the model means the line endings themselves
            start = _find_once(self._raw, old)
            end = start + len(old)
        else:
            shown = _show(self._raw)
            position = _find_once(shown, old)
            start, end = (self._to_raw_position(shown, index) for index in (position, position + len(old)))
            new = self._adapt_to_file(new, start, end)
        start_byte = len(self._encode(self._raw[:start]))
        return Splice(start_byte, start_byte + len(self._encode(self._raw[start:end])), self._encode(new))

    def _to_raw_position(self, shown: str, position: int) -> int:
        line_start = shown.rfind("\n", 0, position) + 1
        rest = self._raw.split("\n", shown.count("\n", 0, position))[-1]
        return len(self._raw) - len(rest) + position - line_start

    def _adapt_to_file(self, new: str, start: int, end: int) -> str:
        """Give `new` the line endings and the undecodable bytes of the text that it replaces."""
        raw_old = self._raw[start:end]
        newline_index = self._raw.find("\n", start)
        if newline_index < 0:
            newline_index = self._raw.rfind("\n")
        newline = "\r\n" if self._raw[max(0, newline_index - 1) : newline_index + 1] == "\r\n" else "\n"
        new_lines = _split_lines(new.replace("\r\n", "\n") if newline == "\r\n" else new)
        # A line that the edit keeps is written as it was, whatever its ending.
        unused_lines = defaultdict[str, deque[str]](deque)
        for line in _split_lines(raw_old):
            unused_lines[_show(line)].append(line)
        kept_lines = [unused_lines[line].popleft() if unused_lines[line] else None for line in new_lines]
        if UNDECODABLE.search(self._raw):
            removed = "".join(chain.from_iterable(unused_lines.values()))
            added = "".join(line for line, kept in zip(new_lines, kept_lines, strict=True) if not kept)
            raw_words = self._match_words(added, removed)
            new_lines = [WORD.sub(lambda word: raw_words.get(word[0], word[0]), line) for line in new_lines]
        return "".join(kept or line.replace("\n", newline) for line, kept in zip(new_lines, kept_lines, strict=True))

    def _match_words(self, added: str, removed: str) -> dict[str, str]:
        """Return what each word with U+FFFD in the added lines stands for, which is its like in the removed ones."""
        candidates = defaultdict[str, set[str]](set)
        for word in WORD.findall(removed):
            candidates[_show(word)].add(word)
        wanted = {word for word in WORD.findall(added) if REPLACEMENT in word}
        is_other_encoding = UNDECODABLE.sub("", self._raw).isascii()
        mixes_encodings = is_other_encoding and not added.replace(REPLACEMENT, "").isascii()
        if mixes_encodings or any(len(candidates[word]) != 1 for word in wanted):
            raise FileProblem("The file is not UTF-8. Change only words of ASCII in it, or use the shell.")
        return {word: candidates[word].pop() for word in wanted}

    def _encode(self, text: str) -> bytes:
        return text.encode(self._encoding, "surrogateescape" if self._encoding == "utf-8" else "surrogatepass")


def _show(raw: str) -> str:
    return UNDECODABLE.sub(REPLACEMENT, raw.replace("\r\n", "\n"))


def _split_lines(text: str) -> list[str]:
    """Split after each newline. `splitlines` would also split at a form feed, among others."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _find_once(text: str, old: str) -> int:
    position = text.find(old)
    if position < 0:
        raise FileProblem("The old text is not in the file.")
    if text.find(old, position + 1) >= 0:
        raise FileProblem("The old text is in the file more than once.")
    return position
