"""Rows whose tests are Python code that calls the agent's functions: HumanEval, MBPP, KodCode and LeetCode."""

import ast
import builtins
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from sandgym.envs.datasets.commands import make_heredoc
from sandgym.envs.datasets.set_format import TaskRecord
from sandgym.tasktools.importers.columns import TEST_COLUMNS, Columns, Row, TableSurvey
from sandgym.tasktools.importers.dead_checks import find_dead_checks
from sandgym.tasktools.importers.solution_imports import remove_solution_imports

FIELDS = {
    "id": ("task_id", "id"),
    "prompt": ("prompt", "text", "instruction", "question", "problem"),
    "tests": TEST_COLUMNS,
    "entry_point": ("entry_point",),
    "solution": ("canonical_solution", "code", "solution", "completion"),
    "setup": ("test_setup_code", "test_imports", "setup"),
    "starter_code": ("starter_code",),
}
# LeetCodeDataset's `prompt` is code: the imports and helpers that both the solution and the tests need.
LEETCODE_FIELDS = FIELDS | {"prompt": ("problem_description",), "setup": ("prompt",)}
METHOD_ENTRY_POINT = re.compile(r"Solution\(\)\.(\w+)")
DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


class FunctionRows:
    """The RowFormat of tasks that ask for a function in solution.py."""

    def __init__(self, table: TableSurvey) -> None:
        is_method = METHOD_ENTRY_POINT.fullmatch(str(table.examples.get("entry_point")))
        is_leetcode = is_method and "problem_description" in table.names
        self.columns = Columns(table, LEETCODE_FIELDS if is_leetcode else FIELDS, required=("prompt", "tests"))
        self.header: dict[str, Any] = {"grader": "calls", "seconds": 20}

    def convert(self, row: Row, task_id: str) -> tuple[TaskRecord, None]:
        fields = {field: self.columns.read(row, field) for field in FIELDS if field != "id"}
        for field in ("prompt", "tests"):
            if not fields[field].strip():
                raise ValueError(f"it has no {field}: its {self.columns.name(field)} is empty")
        return _build_record(task_id, **fields), None


def _build_record(
    task_id: str, prompt: str, tests: str, entry_point: str, solution: str, setup: str, starter_code: str
) -> TaskRecord:
    """Build one row's task. Its prompt is a stub to complete, as in HumanEval, or a description, as in MBPP."""
    entry_point = entry_point.strip()
    setup = _join_statement_list(setup)
    test_module = _parse_python(f"{setup}\n{_join_statement_list(tests)}", "tests")
    imported_names = remove_solution_imports(test_module, solution)
    problem = next(find_dead_checks(test_module), None)
    if problem:
        raise ValueError(problem)
    methods = _list_solution_methods(test_module, entry_point, solution)
    stub = None if methods else _parse_stub(prompt, entry_point)
    starting_code = prompt if stub else ""
    if methods:
        names = methods
        instruction = f"{prompt.strip()}\n\nWrite {_join_names(names)} in solution.py."
        if starter_code.strip():
            instruction += f" It starts as:\n\n```python\n{starter_code.strip()}\n```"
        preamble = f"{setup.strip()}\n\n\n" if setup.strip() else ""
        starting_code = preamble + starter_code
        solution = preamble + solution if solution.strip() else ""
    elif stub:
        names = [entry_point]
        instruction = f"Complete `{entry_point}` in solution.py:\n\n```python\n{prompt.strip()}\n```"
        # The tests may use the stub's imports and helpers, which must not be the agent's to change.
        test_module.body[:0] = [node for node in stub.body if getattr(node, "name", None) != entry_point]
    else:
        names = [entry_point] if entry_point else _infer_entry_points(test_module, solution)
        names = list(dict.fromkeys([*names, *imported_names]))
        instruction = f"{prompt.strip()}\n\nWrite {_join_names(names)} in solution.py."
        example = _choose_example(test_module, names)
        if example:
            instruction += f" For example:\n\n```python\n{example}\n```"
    if not names:
        raise ValueError("its tests call no function that an agent could write")
    defines_check = any(isinstance(node, DEFINITIONS) and node.name == "check" for node in test_module.body)
    if defines_check and "check" not in _list_called_names(test_module):
        test_module.body += ast.parse(f"check({names[0]})").body
    return TaskRecord(
        id=task_id,
        instruction=instruction,
        files={"solution.py": starting_code},
        solution=_make_solution_command(solution, prompt if stub else "", entry_point) if solution.strip() else None,
        tests=ast.unparse(test_module),
        names=tuple(names),
    )


def _make_solution_command(solution: str, stub: str, entry_point: str) -> str:
    """Make the command that writes `solution` as a good agent would, since a warm start imitates it.

    A solution that is only the function's body is appended to the `stub`, which solution.py starts with.
    """
    redirect = ">"
    is_only_body = stub and not re.search(rf"^def {re.escape(entry_point)}\b", solution, re.MULTILINE)
    if is_only_body and stub.endswith("\n"):
        redirect = ">>"
    elif is_only_body:
        solution = stub.rstrip(" \t").removesuffix("\n") + "\n" + solution
    return make_heredoc(f"cat {redirect} solution.py", solution)


def _list_solution_methods(test_module: ast.Module, entry_point: str, solution: str) -> list[str]:
    """List the methods of the class `Solution` that the tests call, as in `Solution().twoSum`."""
    if METHOD_ENTRY_POINT.fullmatch(entry_point):
        return [entry_point]
    is_defined_by_tests = any(getattr(node, "name", None) == "Solution" for node in test_module.body)
    if entry_point or is_defined_by_tests or "Solution" not in _list_called_names(test_module):
        return []
    methods = re.findall(r"^\s+def (\w+)\(\s*self\b", solution, re.MULTILINE)
    used = {node.attr for node in ast.walk(test_module) if isinstance(node, ast.Attribute)}
    return [f"Solution().{name}" for name in dict.fromkeys(methods) if name in used]


def _join_names(names: list[str]) -> str:
    return " and ".join(f"`{name}`" for name in names)


def _choose_example(test_module: ast.Module, names: list[str]) -> str | None:
    """Return the first of several asserts, or else only a call: a lone test's answer would give the task away."""
    asserts = [node for node in test_module.body if isinstance(node, ast.Assert)]
    if len(asserts) > 1:
        return ast.unparse(asserts[0])
    for node in ast.walk(test_module):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in names:
            return ast.unparse(node)
    return None


def _parse_stub(prompt: str, entry_point: str) -> ast.Module | None:
    """Parse the prompt if it is code that starts the function. Returns None if it is a description."""
    if not entry_point:
        return None
    if not entry_point.isidentifier():
        raise ValueError(f"the entry point '{entry_point}' is neither a function's name nor Solution().method")
    if not re.search(rf"^def {entry_point}\b", prompt, re.MULTILINE):
        return None
    for ending in ("", "\n    pass"):
        with suppress(ValueError):
            return _parse_python(prompt + ending, "prompt")
    return None


def _infer_entry_points(test_module: ast.Module, solution: str) -> list[str]:
    """List the functions that the tests call and do not define. If the solution defines any, only those count.

    A built-in's name counts only if the solution defines it.
    """
    solution_functions = set(re.findall(r"^def (\w+)", solution, re.MULTILINE))
    defined = set(dir(builtins)) - solution_functions
    for node in ast.walk(test_module):
        if isinstance(node, ast.alias):
            defined.add(node.asname or node.name)
        elif isinstance(node, ast.arg):
            defined.add(node.arg)
        elif isinstance(node, DEFINITIONS):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
    undefined = [name for name in _list_called_names(test_module) if name not in defined]
    return [name for name in undefined if name in solution_functions] or undefined


def _list_called_names(tree: ast.AST) -> list[str]:
    functions = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    return list(dict.fromkeys(function.id for function in functions if isinstance(function, ast.Name)))


def _parse_python(code: str, field: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"its {field} are not Python: {error}") from None


def _join_statement_list(text: str) -> str:
    """Turn a printed list of statements, as a CSV cell holds it, into lines of code. Other text is unchanged."""
    if not text.lstrip().startswith("["):
        return text
    with suppress(ValueError, SyntaxError, MemoryError, TypeError):
        try:
            statements = json.loads(text)
        except ValueError:
            with_commas = re.sub(r"""(['"])\n (?=['"])""", r"\1, ", text.strip())  # NumPy prints arrays without them
            statements = ast.literal_eval(with_commas)
        return "\n".join(statements)
    return text
