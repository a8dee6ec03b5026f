"""Reading HumanEval's functions and their tests from the installed package `human-eval`."""

import ast
import gzip
import json
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata

from sandgym.errors import ConfigError

DATA_FILE = "human_eval/data/HumanEval.jsonl.gz"


@dataclass(frozen=True)
class Function:
    """A correct function. Its docstrings are apart from its `source`, so that reading the code takes few tokens."""

    number: int
    name: str
    source: str
    description: str
    tests: str
    """Python code that fails unless the function, which it finds under its name, is right."""
    visible_tests: str
    """The same, with every second assertion left out."""


def read_functions() -> list[Function]:
    """Read all of HumanEval. Raises ConfigError if it is not installed."""
    try:
        path = metadata.distribution("human-eval").locate_file(DATA_FILE)
    except metadata.PackageNotFoundError:
        raise ConfigError("the repair tasks are made from HumanEval; run: pip install human-eval==1.0.3") from None
    with gzip.open(str(path), "rt", encoding="utf-8") as lines:
        return [_make_function(number, json.loads(line)) for number, line in enumerate(lines)]


def _make_function(number: int, row: dict[str, str]) -> Function:
    name = row["entry_point"]
    source = row["prompt"] + row["canonical_solution"]
    docstrings = {
        node: node.value.value
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
    }
    tests = f"{row['test']}\n\ncheck({name})\n"
    [check] = [node for node in ast.parse(tests).body if isinstance(node, ast.FunctionDef) and node.name == "check"]
    assertions = [node for node in check.body if isinstance(node, ast.Assert) and "candidate" in ast.unparse(node)]
    return Function(
        number=number,
        name=name,
        source=_remove_statements(source, docstrings),
        description="\n\n".join(docstrings.values()).strip() + "\n",
        tests=tests,
        visible_tests=_remove_statements(tests, assertions[1::2]),
    )


def _remove_statements(source: str, statements: Iterable[ast.stmt]) -> str:
    """Return `source` without the lines of `statements`, and without blank lines."""
    removed = {number for node in statements for number in range(node.lineno, (node.end_lineno or 0) + 1)}
    lines = enumerate(source.split("\n"), 1)
    return "".join(f"{line}\n" for number, line in lines if number not in removed and line.strip())
