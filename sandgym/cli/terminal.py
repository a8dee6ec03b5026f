"""Showing what a sandbox or a build wrote."""


def printable(text: str) -> str:
    """With control characters spelled out, so that it cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
