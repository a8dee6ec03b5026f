"""Grading a whole program by its outputs. Only the inputs enter the sandbox, and the host compares the results."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from sandgym.envs.grading.graders import Grade
from sandgym.errors import GradingError
from sandgym.providers.base import Shell
from sandgym.utils.settings import Settings

WORKER = Path(__file__).with_name("program_tests_worker.py")
RESULTS = "/logs/verifier/out.json"
MAX_RESULT_BYTES = 2**27
MAX_BATCH_CHARACTERS = 2**23
# The limit is on CPU time, so that a busy machine fails no program. This bounds one that sleeps.
WALL_TIME_FACTOR = 5


class ProgramTests(Settings):
    """A program's inputs and expected outputs: text for stdin and stdout, or the JSON of a function's calls."""

    inputs: list[str]
    outputs: list[str]
    function: str = ""
    """The function to call, or the method of `Solution`. An input is then its list of arguments."""
    may_be_wrapped: bool = False
    """Whether each output is a list of one item, which in TACO and APPS stands for that item."""


@dataclass(frozen=True)
class ProgramTestsGrader:
    """Gives 1 if solution.py gives every expected output, each within `seconds` of CPU time."""

    read_tests: Callable[[], bytes]
    seconds: float

    def total_seconds_for(self, test_count: int) -> float:
        """Return the most seconds that grading so many tests can take."""
        return 60 + test_count * (1 + self.seconds * WALL_TIME_FACTOR)

    async def __call__(self, shell: Shell) -> Grade:
        tests = await asyncio.to_thread(lambda: ProgramTests.model_validate(json.loads(self.read_tests())))
        await shell.upload({"worker.py": WORKER.read_bytes()}, "/tests")
        start = 0
        while start < len(tests.inputs):
            batch = _choose_batch(tests, start)
            results = await self._run(shell, [tests.inputs[index] for index in batch], tests.function)
            for index, result in zip(batch, results, strict=True):
                failure = await asyncio.to_thread(_explain_failure, tests, index, result)
                if failure:
                    return Grade(0, f"test {index + 1} of {len(tests.inputs)}: {failure}")
            start = batch.stop
        return Grade(1)

    async def _run(self, shell: Shell, inputs: list[str], function: str) -> list[Any]:
        """Run the program on each input. Returns a result for each: its `output`, or an `error`."""
        seconds = {"cpu_seconds": self.seconds, "wall_seconds": self.seconds * WALL_TIME_FACTOR}
        await shell.upload({"given.json": json.dumps({"inputs": inputs, "function": function, **seconds})}, "/tests")
        run = await shell.exec(f"rm -f {RESULTS}; python3 -IB /tests/worker.py run", limit=1000)
        try:
            results = json.loads(await shell.download(RESULTS, limit=MAX_RESULT_BYTES) or "null")
        except (ValueError, RecursionError):
            results = None
        if not isinstance(results, list) or len(results) != len(inputs):
            raise GradingError(f"python3 could not run the tests: {run.output}")
        return results


def _choose_batch(tests: ProgramTests, start: int) -> range:
    """Choose the next tests to run. Batches grow, as most wrong programs fail early, and are bounded in size."""
    end = start + 1
    characters = 0
    while end < min(len(tests.inputs), 4 * start + 1):
        characters += len(tests.inputs[end]) + len(tests.outputs[end])
        if characters > MAX_BATCH_CHARACTERS:
            break
        end += 1
    return range(start, end)


def _explain_failure(tests: ProgramTests, index: int, result: Any) -> str | None:
    expected = tests.outputs[index]
    match result:
        case {"output": str(output)}:
            is_right = _is_same_value(output, expected, tests) if tests.function else is_same_output(output, expected)
            return None if is_right else f"expected {expected!r:.200}, and got {output!r:.200}"
        case {"error": str(error)}:
            return error[-1000:]
    return "it gave no result"


def is_same_output(output: str, expected: str) -> bool:
    """Compare as LiveCodeBench does: line by line, stripped, and lines of numbers as exact decimals."""
    output_lines = output.strip().split("\n")
    expected_lines = expected.strip().split("\n")
    return len(output_lines) == len(expected_lines) and all(map(_is_same_line, output_lines, expected_lines))


def _is_same_line(line: str, expected: str) -> bool:
    if line.strip() == expected.strip():
        return True
    try:
        return [Decimal(word) for word in line.split()] == [Decimal(word) for word in expected.split()]
    except ArithmeticError:
        return False


def _is_same_value(output: str, expected: str, tests: ProgramTests) -> bool:
    try:
        value = json.loads(output)
    except (ValueError, RecursionError):
        return False
    return json.loads(expected) in ([value, [value]] if tests.may_be_wrapped else [value])
