"""Follows a shell script line by line, to tell whether a line lies inside a heredoc or a quoted string."""

import re

TOKEN = re.compile(
    r"""\\.|<<<|<<-?[ \t]*(?P<delimiter>(?:'[^']*'|"[^"]*"|\\.|[^\s;&|<>()'"\\])+)"""
    r"""|\$?\(\(|\$\(|\$[{[']|(?<![^\s;&|(])\#|['"`()}\]]"""
)
CLOSERS = {"'": "'", "$'": "'", '"': '"', "`": "`", "(": ")", "$(": ")", "((": ")", "$((": ")", "${": "}", "$[": "]"}
QUOTES = "'", "$'", '"', "`"
COMMAND_CONTEXTS = "", "(", "$(", "`"  # where `<<` starts a heredoc, and `#` a comment


class ShellLexer:
    """Keeps track of what is still open after the lines that it has been fed."""

    def __init__(self) -> None:
        self._openers: list[str] = []
        self._opened_within_word = False
        self._delimiters: list[str] = []  # of the heredocs that have yet to end

    @property
    def in_heredoc(self) -> bool:
        return bool(self._delimiters)

    @property
    def in_quotes(self) -> bool:
        """Whether a string is open. The apostrophe of "it's" is taken for a mistake, and not for the start of one."""
        return self._context in QUOTES and not (self._context == "'" and self._opened_within_word)

    @property
    def _context(self) -> str:
        return self._openers[-1] if self._openers else ""

    def feed(self, line: str) -> None:
        """Read the script's next line."""
        if self._delimiters:
            ends_substitution = self._context == "$(" and line.strip().startswith(f"{self._delimiters[0]})")
            if ends_substitution or line.strip() == self._delimiters[0]:
                del self._delimiters[0]
            if not ends_substitution:
                return
        position = 0
        while match := TOKEN.search(line, position):
            if match[0] == "#" and self._context in COMMAND_CONTEXTS:
                return
            position = match.end() if self._take_token(match) else match.start() + 1

    def _take_token(self, match: re.Match[str]) -> bool:
        """Act on a token. Returns False if it means nothing where it stands."""
        token = match[0]
        context = self._context
        if token == CLOSERS.get(context):
            self._openers.pop()
            return True
        if token.startswith("\\"):
            return context != "'"
        if context in ("'", "$'") or (context == '"' and token not in ("`", "$(", "$((", "${")):
            return False
        if match["delimiter"] and context in COMMAND_CONTEXTS:
            self._delimiters.append(re.sub(r"""['"\\]""", "", match["delimiter"]))
        elif token in CLOSERS:
            self._opened_within_word = match.string[max(0, match.start() - 1)].isalnum()
            is_arithmetic = token.endswith("((") or (token == "(" and context.endswith("(("))
            self._openers += ["((" if is_arithmetic else token] * max(1, token.count("("))
        return context in COMMAND_CONTEXTS or not match["delimiter"]
