"""Grading the agent's functions with tests that run in another sandbox.

In the verifier's sandbox, each call of the agent's function is looked up in a table. Calls that
the table lacks are made in the agent's sandbox, and the tests run again. Only plain values cross, so no exit,
patched comparison or look at the stack can help the agent, and the expected answers never enter its sandbox.
"""

import asyncio
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandgym.envs.grading.builtin.host_packages import zip_host_pytest
from sandgym.envs.grading.graders import Grade
from sandgym.errors import GradingError
from sandgym.providers.base import Shell

WORKER = Path(__file__).with_name("function_tests_worker.py")
MAX_ROUNDS = 50  # a call whose arguments come from another's result takes one more


@dataclass(frozen=True)
class FunctionTestsGrader:
    """Gives 1 if the Python code `tests` passes, with each of `names` bound to that function in solution.py."""

    tests: str
    names: tuple[str, ...]
    seconds: float

    async def __call__(self, agent_shell: Shell, verifier_shell: Shell) -> Grade:
        if re.search(r"\b(import|from)\b.*\bpytest\b", self.tests):
            await verifier_shell.upload({"pytest.zip": await asyncio.to_thread(zip_host_pytest)}, "/tests")
        results_by_call: dict[str, Any] = {}
        for _ in range(MAX_ROUNDS):
            request = {"tests": self.tests, "names": self.names, "results_by_call": results_by_call}
            report, output = await self._run_worker(verifier_shell, "test", request)
            missing_calls = report["missing"] if report else []
            if not missing_calls:
                failure = report["failure"] if report else f"the tests did not finish: {output}"
                if not results_by_call:  # nothing of the agent's has run yet
                    problem = (
                        f"fail before they call the agent's code: {failure}" if failure else "call none of its code"
                    )
                    raise GradingError(f"the tests {problem}")
                return Grade(0, failure) if failure else Grade(1)
            results, output = await self._run_worker(agent_shell, "call", missing_calls)
            if not isinstance(results, list) or len(results) != len(missing_calls):
                return Grade(0, f"solution.py gave no results: {output}")
            results_by_call.update(zip(missing_calls, results, strict=True))
        return Grade(0, f"the tests still made new calls after {MAX_ROUNDS} rounds")

    async def _run_worker(self, shell: Shell, mode: str, request: Any) -> tuple[Any, str]:
        """Run the worker in a sandbox. Returns its JSON response, or None if it gave no valid one, and its output."""
        await shell.upload({"worker.py": WORKER.read_bytes(), "given.json": json.dumps(request)}, "/tests")
        command = f"rm -f /logs/verifier/out.json; PYTHONHASHSEED=0 python3 -B /tests/worker.py {mode}"
        result = await shell.exec(command, timeout=self.seconds, limit=2000)
        output = f"it took more than {self.seconds:g} s" if result.timed_out else result.output
        try:
            return json.loads(await shell.download("/logs/verifier/out.json") or "null"), output
        except (ValueError, RecursionError):
            return None, output
