"""The filters on a list of episodes. The index makes SQL of them, and the viewer its form and a report's search."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from sandgym.records import Outcome

SQL_TESTS = {
    "contains": "instr({column}, ?)",
    "equals": "{column} = ?",
    "at_least": "{column} >= ?",
    "at_most": "{column} <= ?",
}


@dataclass(frozen=True)
class Filter:
    """A test of one of the index's columns. `key` names it in a link. A column for `contains` is in lower case."""

    key: str
    label: str
    column: str
    test: Literal["contains", "equals", "at_least", "at_most"]
    choices: tuple[str, ...] = ()
    only_from_links: bool = False
    """Whether the form leaves it out until a link has set it."""

    def parse(self, text: str) -> str | float:
        """Convert what was typed to the value that the column is tested against."""
        if self.test == "contains":
            return text.lower()
        if self.test == "equals":
            return text
        try:
            return float(text)
        except ValueError:
            return math.nan  # which matches nothing


FILTERS = (
    Filter("text", "Text or episode id", "text", "contains"),
    Filter("task", "Task", "task_text", "contains"),
    Filter("task_id", "Exact task", "task", "equals", only_from_links=True),
    Filter("kind", "Exact kind", "kind", "equals", only_from_links=True),
    Filter("result", "Result", "result", "equals", ("solved", "failed", "aborted")),
    Filter("outcome", "Outcome", "outcome", "equals", get_args(Outcome)),
    Filter("problem", "Problem", "problems", "contains", ("cut_off", "no_command", "tampering", "broke_grading")),
    Filter("split", "Split", "split", "equals", ("train", "eval")),
    Filter("from", "From step", "step", "at_least"),
    Filter("to", "To step", "step", "at_most"),
    Filter("least", "Least reward", "reward", "at_least"),
    Filter("most", "Most reward", "reward", "at_most"),
)


def build_condition(query: Mapping[str, str]) -> tuple[str, list[str | float]]:
    """Return the SQL condition for the filters that `query` sets, and its parameters."""
    active = [item for item in FILTERS if query.get(item.key)]
    condition = " AND ".join(SQL_TESTS[item.test].format(column=item.column) for item in active)
    return condition or "1", [item.parse(query[item.key]) for item in active]
