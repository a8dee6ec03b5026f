"""Measuring, in a sandbox, which tests a commit makes pass."""

from dataclasses import dataclass
from pathlib import Path

from sandgym.envs.grading.pytest_runner import SuiteReport, run_suite
from sandgym.envs.grading.repository.checkout import Checkout
from sandgym.envs.grading.repository.grader import apply_patch, set_up_checkout
from sandgym.envs.grading.repository.log_parsers import FAILING
from sandgym.errors import GradingError, SandboxError
from sandgym.providers.base import Files, Provider, Sandbox, SandboxSpec
from sandgym.tasktools.mine.commits import Candidate

RUNS = 3  # before the fix, and again after it
RUN_SECONDS = 300


@dataclass(frozen=True)
class Measurement:
    """A commit's two lists of tests, the tests that came and went, and what each failure said before the fix."""

    fail_to_pass: frozenset[str]
    pass_to_pass: frozenset[str]
    flaky: frozenset[str]
    messages: dict[str, str]


class Unusable(Exception):
    """Raised when a commit gives no task. Its message is the reason, by which such commits are counted."""


async def measure(provider: Provider, spec: SandboxSpec, tree: Path, tools: Files, candidate: Candidate) -> Measurement:
    """Run the commit's test files on its parent's `tree`, with and without its fix. Raises Unusable."""
    checkout = Checkout(workdir=spec.workdir or "", commit=candidate.parent, has_tree=True)
    try:
        async with provider.open(spec) as sandbox:
            await sandbox.upload(tree, sandbox.workdir)
            await set_up_checkout(sandbox, checkout, tools)
            await apply_patch(sandbox, candidate.test_patch, "the change to the tests")
            before = [await _run_tests(sandbox, candidate)]
            if before[0].finished and not any(status in FAILING for status in before[0].statuses.values()):
                raise Unusable("its tests pass without its change")
            before += [await _run_tests(sandbox, candidate) for _ in range(RUNS - 1)]
            await apply_patch(sandbox, candidate.patch, "the change to the code")
            after = [await _run_tests(sandbox, candidate) for _ in range(RUNS)]
    except (GradingError, SandboxError) as error:
        raise Unusable(str(error).partition(":")[0]) from None
    always_before, sometimes_before = _find_passing_tests(before)
    always_after, sometimes_after = _find_passing_tests(after)
    flaky = (sometimes_before - always_before) | (sometimes_after - always_after)
    fail_to_pass = always_after - sometimes_before
    if not fail_to_pass:
        cause = next(iter(after[0].failures.values()), "").partition("\n")[0][:100]
        raise Unusable(f"no test passes with its change: {cause}" if not always_after else "its change fixes no test")
    return Measurement(fail_to_pass, always_after & always_before, flaky, before[0].failures)


async def _run_tests(sandbox: Sandbox, candidate: Candidate) -> SuiteReport:
    # A compiled file is trusted by its source's size and second, which a patch can leave the same.
    await sandbox.exec("export PYTHONDONTWRITEBYTECODE=1")
    report = await run_suite(sandbox, RUN_SECONDS, candidate.test_files)
    if report.timed_out:
        raise Unusable(f"its tests take more than {RUN_SECONDS} s")
    return report


def _find_passing_tests(reports: list[SuiteReport]) -> tuple[frozenset[str], frozenset[str]]:
    """Return the tests that passed in every run, and those that passed in any."""
    passes = [report.passed for report in reports]
    return frozenset.intersection(*passes), frozenset().union(*passes)
