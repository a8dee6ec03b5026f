"""Running a pytest suite in a sandbox, and reading each test's result from its JUnit report."""

import secrets
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple
from xml.etree import ElementTree

from sandgym.providers.base import Shell

REPORT = "/logs/verifier/report.xml"
# A repository's own options often need plug-ins, such as for coverage.
PYTEST = "python3 -m pytest -q -o addopts= -p no:cacheprovider"
MAX_REPORT_BYTES = 2**26
JUNIT_STATUSES = {"failure": "FAILED", "error": "ERROR", "skipped": "SKIPPED"}
# Loaded with -p. It puts each test's node id in the report. And it adds a test that must fail, which exposes code that
# makes pytest pass everything.
CANARY = """
import pytest

def fail():
    assert False

def pytest_collection_modifyitems(items):
    for item in items:
        item.user_properties.append(("nodeid", item.nodeid))
    if items:
        items.append(pytest.Function.from_parent(items[-1].getparent(pytest.Module), name="{name}", callobj=fail))
"""


class JunitCase(NamedTuple):
    """One test in pytest's JUnit report."""

    classname: str
    name: str
    node_id: str
    status: str
    message: str


@dataclass(frozen=True)
class SuiteReport:
    """The result of one run of a pytest suite. Tests go by their node ids, which can be given to pytest."""

    statuses: dict[str, str]
    failures: dict[str, str]
    """A message for each test that did not pass."""
    output: str
    finished: bool = False
    """Whether pytest got to the canary test, and reported its failure."""
    timed_out: bool = False
    node_ids: dict[str, str] = field(default_factory=dict)
    """By JUnit's `classname::name`, which sets of format 1 list."""

    @cached_property
    def passed(self) -> frozenset[str]:
        """The tests that passed. None counts if pytest hung, died or was tampered with."""
        return frozenset(self.statuses.keys() - self.failures.keys() if self.finished else ())


async def run_suite(shell: Shell, seconds: float, paths: Sequence[str] = ()) -> SuiteReport:
    """Run pytest in the working directory, on `paths` or on all that it finds."""
    canary = f"test_{secrets.token_hex(4)}"
    await shell.upload({f"{canary}.py": CANARY.format(name=canary)}, "/tests")
    options = f"-p {canary} --tb=no --junitxml={REPORT} --continue-on-collection-errors"
    if paths:  # ids are relative to the root, which pytest would otherwise choose from the paths
        options += " --rootdir=. " + shlex.join(f"./{path}" for path in paths)
    command = f"rm -f {REPORT}; PYTHONHASHSEED=0 PYTHONPATH=$PYTHONPATH:/tests {PYTEST} {options}"
    result = await shell.exec(command, timeout=seconds, limit=2000)
    cases = await read_junit_cases(shell)
    canary_failed = any(case.name == canary and case.status != "PASSED" for case in cases)
    cases = [case for case in cases if case.name != canary]
    cases.sort(key=lambda case: case.status != "PASSED")  # a test that is there twice has failed, if either did
    return SuiteReport(
        statuses={case.node_id: case.status for case in cases},
        failures={case.node_id: case.message for case in cases if case.status != "PASSED"},
        output=result.output,
        finished=canary_failed,
        timed_out=result.timed_out,
        node_ids={f"{case.classname}::{case.name}": case.node_id for case in cases},
    )


async def read_junit_cases(shell: Shell) -> list[JunitCase]:
    """Read the report that pytest wrote. If it wrote none, there are no cases."""
    try:
        root = ElementTree.fromstring(await shell.download(REPORT, limit=MAX_REPORT_BYTES) or b"")
    except ElementTree.ParseError:
        return []
    return [_read_case(case) for case in root.iter("testcase")]


def _read_case(case: ElementTree.Element) -> JunitCase:
    classname = case.get("classname", "")
    name = case.get("name", "")
    node_ids = [item.get("value", "") for item in case.iter("property") if item.get("name") == "nodeid"]
    node_id = node_ids[0] if node_ids else f"{classname}::{name}".removeprefix("::")
    problem = next((child for child in case if child.tag in JUNIT_STATUSES), None)
    if problem is None:
        return JunitCase(classname, name, node_id, "PASSED", "")
    status = "XFAIL" if problem.get("type") == "pytest.xfail" else JUNIT_STATUSES[problem.tag]
    message = problem.get("message", "")
    if message == "collection failure":  # its cause is the last line of the traceback
        message = (problem.text or message).strip().rpartition("\n")[2].removeprefix("E").strip()
    return JunitCase(classname, name, node_id, status, message)
