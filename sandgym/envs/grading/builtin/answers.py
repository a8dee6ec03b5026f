"""Grading a reply by its final answer."""

import re
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction

from sandgym.envs.grading.graders import Grade

BOX = re.compile(r"\\boxed\s*\{")
MAX_BOX_CHARACTERS = 1000
PLAIN_NUMBER = re.compile(r"[-+]?([1-9]\d{0,2}(,\d{3})+|[1-9]\d*|0?)(\.\d+|/\d+)?")
# LaTeX that changes only the look of an answer. What the groups hold is kept.
DECORATION = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}|\{(,)\}|\\[!,;]|\\?[$%]")
TRUTH_WORDS = "yes", "no", "true", "false"


@dataclass(frozen=True)
class AnswerGrader:
    """Gives 1 if the reply's last \\boxed{}, or else the whole reply, is `answer`.

    Plain numbers are compared by value, and other answers as text, whatever their spacing.
    """

    answer: str

    async def __call__(self, reply: str) -> Grade:
        boxed = list_boxed_answers(reply)
        given = boxed[-1] if boxed else reply
        if _normalize(given) == _normalize(self.answer):
            return Grade(1)
        return Grade(0, f"expected {self.answer!r:.200}, and got {given!r:.200}")


def list_boxed_answers(text: str) -> list[str]:
    """Return what each \\boxed{} in `text` holds, leaving out those that are empty or not closed."""
    answers = []
    for box in BOX.finditer(text):
        rest = text[box.end() : box.end() + MAX_BOX_CHARACTERS]
        depth = 1
        for position, character in enumerate(rest):
            depth += (character == "{") - (character == "}")
            if depth == 0:
                answers.append(rest[:position].strip())
                break
    return [answer for answer in answers if answer]


def _normalize(answer: str) -> str | Fraction:
    text = " ".join((DECORATION.sub(r"\1\2", answer) or answer).split()).removesuffix(".")
    if text.lower() in TRUTH_WORDS:
        return text.lower()
    if PLAIN_NUMBER.fullmatch(text):
        with suppress(ValueError, ZeroDivisionError):
            return Fraction(text.replace(",", ""))
    return re.sub(r" (?!\w)|(?<!\w) ", "", text)  # a space counts only between two words
