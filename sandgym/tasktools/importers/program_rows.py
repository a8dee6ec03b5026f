"""Rows whose tests are inputs and outputs: TACO, APPS, CodeContests, LiveCodeBench and DeepCoder."""

import ast
import base64
import io
import json
import pickle
import re
import warnings
import zlib
from contextlib import suppress
from typing import Any, NoReturn

from sandgym.envs.datasets.commands import make_heredoc
from sandgym.envs.datasets.set_format import TaskRecord
from sandgym.envs.grading.builtin.program_tests import ProgramTests
from sandgym.tasktools.importers.columns import TEST_COLUMNS, Columns, Row, TableSurvey, parse_cell

FIELDS = {
    "id": ("task_id", "id", "question_id", "problem_id", "hash_id"),
    "prompt": ("question", "question_content", "description", "problem", "prompt", "text", "instruction"),
    "tests": ("input_output", "unit_tests", "private_test_cases", "private_tests", *TEST_COLUMNS),
    "public_tests": ("public_test_cases", "public_tests"),
    "generated_tests": ("generated_tests",),
    "solution": ("solutions", "solution"),
    "starter_code": ("starter_code",),
    "entry_point": ("fn_name", "func_name", "entry_point"),
    "metadata": ("metadata",),
}
TEST_FIELDS = "public_tests", "tests", "generated_tests"
PYTHON_2_NAMES = re.compile(r"\b(raw_input|xrange)\(")
CODE_BLOCK = re.compile(r"```\w*\n(.*?)```", re.DOTALL)
CODE_CONTESTS_PYTHON_3 = 3, "PYTHON3"
MAX_PACKED_TEST_BYTES = 2**29


class ProgramRows:
    """The RowFormat of tasks that ask for a program, or a function, with the expected outputs."""

    def __init__(self, table: TableSurvey) -> None:
        self.columns = Columns(table, FIELDS, required=("prompt",))
        self.header: dict[str, Any] = {"grader": "programs", "seconds": 6}

    @staticmethod
    def recognizes(table: TableSurvey) -> bool:
        """Return whether the table has inputs and outputs, and no column of test code."""
        for name in table.find("tests", TEST_COLUMNS):
            try:
                cases, _ = _list_cases(parse_cell(table.examples.get(name), name), name)
            except (ValueError, RecursionError):
                return False
            return bool(cases)
        return any(table.find(field, FIELDS[field]) for field in TEST_FIELDS)

    def convert(self, row: Row, task_id: str) -> tuple[TaskRecord, ProgramTests]:
        prompt = self.columns.read(row, "prompt").strip()
        if not prompt:
            raise ValueError(f"{self.columns.name('prompt')}: it is empty")
        tests = self._read_tests(row)
        starter_code = self.columns.read(row, "starter_code").strip()
        if tests.function:
            request = f"Write `{tests.function}` in solution.py."
        else:
            request = "Write a Python program in solution.py that reads standard input, and prints the answer."
        if starter_code:
            request += f" It starts as:\n\n```python\n{starter_code}\n```"
        solution = _choose_python_solution(self.columns.read_cell(row, "solution")[1])
        record = TaskRecord(
            id=task_id,
            instruction=f"{prompt}\n\n{request}",
            files={"solution.py": starter_code and starter_code + "\n"},
            solution=make_heredoc("cat > solution.py", solution) if solution else None,
            test_count=len(tests.inputs),
        )
        return record, tests

    def _read_tests(self, row: Row) -> ProgramTests:
        function = self.columns.read(row, "entry_point").strip().removeprefix("Solution().")
        with suppress(ValueError, AttributeError):  # other sets keep other things there
            function = self.columns.read_data(row, "metadata").get("func_name") or function
        cases = []
        for field in TEST_FIELDS:
            column, cell = self.columns.read_cell(row, field)
            if cell is not None:
                column_cases, column_function = _list_cases(_parse_tests(cell, column), column)
                cases += [(column, *case) for case in column_cases]
                function = column_function or function
        if not cases:
            raise ValueError(f"{self.columns.name('tests')}: it has no tests")
        if not (isinstance(function, str) and (function.isidentifier() or not function)):
            raise ValueError(f"{cases[0][0]}: {function!r:.60} is not a function's name")
        if function:
            return _make_call_tests(cases, function)
        inputs = [_to_stream_text(given, column) for column, given, _ in cases]
        outputs = [_to_stream_text(expected, column) for column, _, expected in cases]
        if not any(map(str.strip, outputs)):
            raise ValueError(f"{cases[0][0]}: every expected output is empty, so an empty program would pass")
        return ProgramTests(inputs=inputs, outputs=outputs)


class _DataUnpickler(pickle.Unpickler):
    """Loads plain data. A pickle can run code only through the globals that it names, which are all refused."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}, and only plain data is read")


def _parse_tests(cell: Any, column: str) -> Any:
    """Parse a cell of tests. LiveCodeBench packs its larger ones as base64 of zlib of a pickle of JSON text."""
    if not isinstance(cell, str) or cell.lstrip().startswith(("[", "{")):
        return parse_cell(cell, column)
    try:
        packed = zlib.decompressobj().decompress(base64.b64decode(cell), MAX_PACKED_TEST_BYTES)
        if len(packed) == MAX_PACKED_TEST_BYTES:
            raise ValueError(f"it is over the limit of {MAX_PACKED_TEST_BYTES // 2**20} MB")
        unpacked = _DataUnpickler(io.BytesIO(packed)).load()
    except Exception as error:  # a damaged pickle can raise nearly any kind
        raise ValueError(f"{column}: it is neither JSON nor LiveCodeBench's packed tests: {error}") from None
    return parse_cell(unpacked, column)


def _list_cases(tests: Any, column: str) -> tuple[list[tuple[Any, Any]], Any]:
    """Return each input with its output, and any function that the tests name."""
    match tests:
        case {"inputs": [*inputs], "outputs": [*outputs]} | {"input": [*inputs], "output": [*outputs]}:
            if len(inputs) != len(outputs):
                raise ValueError(f"{column}: it has {len(inputs)} inputs, and {len(outputs)} outputs")
            return list(zip(inputs, outputs, strict=True)), tests.get("fn_name")
        case [*cases] if all(isinstance(case, dict) and {"input", "output"} <= case.keys() for case in cases):
            function = next((case["fn_name"] for case in cases if case.get("fn_name")), None)
            return [(case["input"], case["output"]) for case in cases], function
    raise ValueError(f"{column}: expected `inputs` and `outputs`, or a list of tests with an `input` and an `output`")


def _make_call_tests(cases: list[tuple[str, Any, Any]], function: str) -> ProgramTests:
    inputs = []
    outputs = []
    for column, arguments, expected in cases:
        if isinstance(arguments, str):  # LiveCodeBench's form: a line of JSON for each argument, and for the result
            arguments = [parse_cell(line, column) for line in arguments.strip().split("\n") if line]
            expected = parse_cell(expected, column)
        if not isinstance(arguments, list):
            raise ValueError(f"{column}: an input of {function} is not a list of arguments")
        inputs.append(arguments)
        outputs.append(expected)
    is_wrapped = all(isinstance(expected, list) and len(expected) == 1 for _, _, expected in cases)
    try:
        input_texts = list(map(json.dumps, inputs))
        output_texts = list(map(json.dumps, outputs))
    except TypeError as error:
        raise ValueError(f"{cases[0][0]}: {error}") from None
    return ProgramTests(inputs=input_texts, outputs=output_texts, function=function, may_be_wrapped=is_wrapped)


def _to_stream_text(value: Any, column: str) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise ValueError(f"{column}: a test holds {value!r:.60}, which is not text, and the row names no function")
    return "\n".join(map(str, lines)).replace("\r\n", "\n")


def _choose_python_solution(cell: Any) -> str | None:
    """Return the first of a row's solutions that is Python 3."""
    with suppress(ValueError):
        cell = json.loads(cell) if isinstance(cell, str) else cell
    match cell:
        case {"language": [*languages], "solution": [*texts]}:
            cell = [
                text for language, text in zip(languages, texts, strict=False) if language in CODE_CONTESTS_PYTHON_3
            ]
    for text in cell if isinstance(cell, list) else [cell]:
        if isinstance(text, str) and text.strip() and not PYTHON_2_NAMES.search(text):
            code = (CODE_BLOCK.findall(text) or [text])[-1]
            with (
                suppress(SyntaxError, ValueError, RecursionError, MemoryError),
                warnings.catch_warnings(action="ignore"),
            ):
                ast.parse(code)
                return str(code)
    return None
