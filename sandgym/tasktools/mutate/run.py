"""`tasks mutate`: bug-fixing tasks from a repository with pytest tests. Its code runs only in sandboxes."""

import asyncio
import hashlib
import logging
import os
import random
import re
import shlex
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from sandgym.envs.datasets.commands import make_heredoc
from sandgym.envs.datasets.set_format import SetHeader, TaskRecord
from sandgym.envs.grading.pytest_runner import PYTEST, SuiteReport, run_suite
from sandgym.errors import ConfigError, SandboxError, unwrap_exception_group
from sandgym.loops.config import Config
from sandgym.loops.reporting.callbacks import Callback
from sandgym.providers.base import Provider
from sandgym.providers.router import Router
from sandgym.tasktools.mutate.operators import Mutation, list_mutations
from sandgym.tasktools.mutate.repository import copy_repository, read_source_files
from sandgym.tasktools.python_tools import PYTHON_PATH, add_python_tools
from sandgym.tasktools.set_writer import open_set
from sandgym.utils.aio import run_shielded

log = logging.getLogger(__name__)

FIRST_RUN_SECONDS = 600
MAX_FAILURES_SHOWN = 3


async def mutate(
    repo: Path, out: Path, count: int, image: str | None, packages: Sequence[str], config: Config, callback: Callback
) -> int:
    """Write a set of up to `count` tasks, and return how many. If interrupted, it writes those found so far."""
    provider = Router(config.provider, config.images)
    records: list[TaskRecord] = []
    with open_set(out) as writer:
        base = copy_repository(repo, writer.folder / "base")
        sources = dict(read_source_files(base))
        mutations = [mutation for path, text in sources.items() for mutation in list_mutations(path, text)]
        if not mutations:
            raise ConfigError(f"{repo}: it has no Python functions to change, outside its tests")
        random.Random(config.seed).shuffle(mutations)
        header = SetHeader.parse(
            {"grader": "suite", "image": image, "env": {"PYTHONPATH": PYTHON_PATH}, "sources": [*sources]}, "--image"
        )
        try:
            callback.on_phase("running the tests as they are")
            await add_python_tools(provider, header.make_sandbox_spec(), base, packages)
            header = await _run_baseline(provider, header, base, repo)
            callback.on_phase(f"trying up to {len(mutations)} mutations")
            concurrency = min(config.concurrency, os.cpu_count() or 1)  # more would only slow each run of the tests
            # In batches and in order, so that timing does not decide which are kept.
            batch_size = 4 * concurrency
            for start in range(0, len(mutations), batch_size):
                batch = mutations[start : start + batch_size]
                records += await _try_mutations(provider, header, base, sources, batch, concurrency)
                callback.on_phase(f"{len(records)} tasks from {start + len(batch)} of {len(mutations)} mutations")
                if len(records) >= count:
                    break
        finally:
            try:
                for record in records[:count]:
                    writer.add(record)
                if records:
                    writer.finish(header)
            finally:
                await run_shielded(provider.close())
    if not records:
        raise ConfigError(f"{repo}: no mutation broke a test; do the tests import the code from the repository?")
    return writer.count


async def _run_baseline(provider: Provider, header: SetHeader, base: Path, repo: Path) -> SetHeader:
    """Run the unchanged suite twice. Returns `header` with the tests that passed both times, and a time limit."""
    started_at = time.monotonic()
    first, second = await _run_suites(provider, header, base, [{}, {}], 1, FIRST_RUN_SECONDS)
    required = first.passed & second.passed
    if not required:
        raise ConfigError(
            f"{repo}: none of its tests passes in a sandbox; if it needs packages, name them with --package, or give "
            f"an --image that has them. pytest said: {_summarize_failures(first) or first.output.strip()[-600:]}"
        )
    log.info("%d tests pass as it is", len(required))
    if first.failures:
        log.warning(
            "%d tests or files do not pass, and are left out: %s. If they need a package, name it with --package",
            len(first.failures),
            _summarize_failures(first),
        )
    seconds = round(20 + 5 * (time.monotonic() - started_at))
    return header.model_copy(update={"required": tuple(sorted(required)), "seconds": seconds})


def _summarize_failures(report: SuiteReport) -> str:
    """List the commonest reasons for which tests did not pass."""
    reasons = Counter(message.partition("\n")[0][:150] for message in report.failures.values())
    return "; ".join(f"{reason} ({count})" for reason, count in reasons.most_common(MAX_FAILURES_SHOWN))


async def _try_mutations(
    provider: Provider,
    header: SetHeader,
    base: Path,
    sources: Mapping[str, str],
    mutations: Sequence[Mutation],
    concurrency: int,
) -> list[TaskRecord]:
    """Run the suite on each mutation, and return the tasks of those that give one, in order."""
    mutants = [{mutation.path: mutation.apply(sources[mutation.path])} for mutation in mutations]
    # The short limit drops slow mutants, which would pass or fail by the machine's load.
    reports = await _run_suites(provider, header, base, mutants, concurrency, header.seconds / 4)
    records = []
    for mutation, report in zip(mutations, reports, strict=True):
        if record := _build_record(mutation, sources[mutation.path], report, header):
            records.append(record)
    return records


async def _run_suites(
    provider: Provider,
    header: SetHeader,
    base: Path,
    mutants: list[dict[str, str]],
    concurrency: int,
    seconds: float,
) -> list[SuiteReport]:
    """Run the suite once for each mutant, in a fresh sandbox. A mutant is the files to copy over `base`."""
    slots = asyncio.Semaphore(concurrency)

    async def run_mutant(files: dict[str, str]) -> SuiteReport:
        async with slots, provider.open(header.make_sandbox_spec()) as sandbox:
            try:
                await sandbox.upload(base, ".")
                await sandbox.upload(files, ".")
                return await run_suite(sandbox, seconds)
            except SandboxError as error:
                return SuiteReport({}, {}, str(error))

    with unwrap_exception_group():
        async with asyncio.TaskGroup() as group:
            runs = [group.create_task(run_mutant(files)) for files in mutants]
    return [run.result() for run in runs]


def _build_record(mutation: Mutation, source: str, report: SuiteReport, header: SetHeader) -> TaskRecord | None:
    """Build the task of fixing a mutation. Returns None if no test notices it, or if it hangs or kills the suite."""
    broken_tests = [name for name in header.required if name not in report.passed]
    all_ran = report.finished and all(name in report.failures for name in broken_tests)
    if not broken_tests or not all_ran:
        return None
    lines = []
    for name in broken_tests[:MAX_FAILURES_SHOWN]:
        message = re.sub(r" at 0x[0-9a-f]+", "", report.failures[name].partition("\n")[0])[:200]
        reveals_bug = any(line.strip() in message for line in (mutation.before, mutation.after))
        lines.append(f"- {name}: {message}" if message and not reveals_bug else f"- {name}")
    if len(broken_tests) > MAX_FAILURES_SHOWN:
        lines.append(f"- and {len(broken_tests) - MAX_FAILURES_SHOWN} more")
    return TaskRecord(
        id=f"bug-{hashlib.sha256(repr(mutation).encode()).hexdigest()[:10]}",
        instruction=(
            "A bug has crept into this Python project, and these tests now fail:\n\n" + "\n".join(lines) + "\n\n"
            f"Fix it in the existing source files; changes to tests do not count. To run the tests: {PYTEST}"
        ),
        files={mutation.path: mutation.apply(source)},
        solution=_make_solution_command(mutation),
    )


def _make_solution_command(mutation: Mutation) -> str:
    """Make the command that puts the line back. One with a quote in it goes in a heredoc, as a model can copy that."""
    escaped_line = re.sub(r"[\\/&]", r"\\\g<0>", mutation.before)
    script = f"{mutation.line}s/.*/{escaped_line}/"
    sed = ["env", "LC_ALL=C", "sed", "-i"]
    if "'" in script:
        return make_heredoc(shlex.join([*sed, "-f", "-", f"./{mutation.path}"]), script)
    return shlex.join([*sed, script, f"./{mutation.path}"])
