"""Running a repository task's tests in the verifier's sandbox, to get each one's status."""

import asyncio
from dataclasses import dataclass

from sandgym.envs.grading.pytest_runner import REPORT, read_junit_cases, run_suite
from sandgym.envs.grading.repository.hidden_tests import HiddenTests
from sandgym.envs.grading.repository.log_parsers import FAILING, add_truncated_ids, load_parser, read_statuses
from sandgym.errors import GraderTimeout, GradingError
from sandgym.providers.base import Shell

LOG = "/logs/verifier/tests.log"
MAX_LOG_BYTES = 2**26
NOT_FOUND_EXIT_CODES = 126, 127
# The images of SWE-bench, SWE-Gym and SWE-smith have this environment.
ACTIVATE = "if [ -d /opt/miniconda3/envs/testbed ]; then source /opt/miniconda3/bin/activate testbed; fi"


@dataclass(frozen=True)
class RunReport:
    """Each test's status, the end of the run's output, and any reason not to believe the statuses."""

    statuses: dict[str, str]
    output: str
    doubt: str | None = None


async def run_tests(shell: Shell, tests: HiddenTests, seconds: float) -> RunReport:
    """Run the task's command and parse its log or, if it has no command, run pytest on the listed tests' files."""
    if tests.command:
        return await _run_command(shell, tests, seconds)
    files = sorted({name.partition("::")[0] for name in (*tests.fail_to_pass, *tests.pass_to_pass)})
    report = await run_suite(shell, seconds, files)
    if report.timed_out:
        raise GraderTimeout(f"the tests took more than {seconds:g} s")
    if "No module named pytest" in report.output:
        raise GradingError("the sandbox has no pytest")
    doubt = None if report.finished else "pytest did not finish"
    return RunReport(add_truncated_ids(report.statuses), report.output, doubt)


async def _run_command(shell: Shell, tests: HiddenTests, seconds: float) -> RunReport:
    # A report of pytest's own shows whether the tests that the log names did run.
    wants_report = tests.command.count("pytest ") == 1 and "junit" not in tests.command
    options = "--color=no"
    if tests.parser == "builtin":
        options += " -rA"
    if wants_report:
        options += f" --junitxml={REPORT}"
    script = [
        ACTIVATE,
        'command -v pytest >/dev/null || pytest() { python3 -m pytest "$@"; }',
        f"(export PIP_NO_INDEX=1\n{tests.install}\n) >/dev/null 2>&1",
        f'export PYTEST_ADDOPTS="$PYTEST_ADDOPTS {options}"',
        tests.command,
    ]
    await shell.upload({"run.sh": "\n".join(script) + "\n"}, "/tests")
    result = await shell.exec(f"bash /tests/run.sh </dev/null >{LOG} 2>&1", timeout=seconds)
    if result.timed_out:
        raise GraderTimeout(f"the tests took more than {seconds:g} s")
    log = (await shell.download(LOG, limit=MAX_LOG_BYTES) or b"").decode(errors="replace")
    statuses = await asyncio.to_thread(lambda: read_statuses(log, load_parser(tests.parser, tests.instance_id)))
    output = log[-1500:]
    if not statuses and (result.exit_code in NOT_FOUND_EXIT_CODES or "No module named pytest" in output):
        raise GradingError(f"the test command cannot run: {output[-300:].strip()}")
    if wants_report:
        return RunReport(statuses, output, await _find_unreported_test(shell, tests))
    is_unexplained = result.exit_code and not any(status in FAILING for status in statuses.values())
    return RunReport(statuses, output, f"the tests ended with exit code {result.exit_code}" if is_unexplained else None)


async def _find_unreported_test(shell: Shell, tests: HiddenTests) -> str | None:
    """Name a test that has to pass, and that pytest's report lacks."""
    cases = [case for case in await read_junit_cases(shell) if case.status not in FAILING]
    functions = {case.name.partition("[")[0] for case in cases}
    for name in tests.fail_to_pass:
        _, is_pytest_id, function = name.partition("[")[0].rpartition("::")
        if is_pytest_id and function not in functions:
            return f"pytest's own report has no pass for {name}"
    return None
