"""Makes untrusted text, such as a sandbox's or a build's output, safe to print."""


def escape_controls(text: str) -> str:
    """Spell out every control character but the newline, so that the text cannot control the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
