"""`tasks mutate`: bug-fixing tasks from a repository with pytest tests. Its code runs only in sandboxes."""

import asyncio
import hashlib
import importlib.metadata
import importlib.util
import logging
import os
import random
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sandgym.envs import sets
from sandgym.envs.mutations import Mutation, mutations_of
from sandgym.envs.suite import PYTEST, Report, run_suite
from sandgym.errors import ConfigError, SandboxError
from sandgym.loops.config import Config
from sandgym.loops.watcher import Watcher
from sandgym.providers.base import DEFAULT_WORKDIR, Provider
from sandgym.providers.processes import to_the_end
from sandgym.providers.router import Router

log = logging.getLogger(__name__)

# History and build products would hold the original code. Other hidden files may hold secrets.
LEFT_OUT = shutil.ignore_patterns(".*", "__pycache__", "*.pyc", "venv", "node_modules", "*.whl", "*.tar.gz", "*.orig")
LEFT_OUT_AT_TOP = "build", "dist"
NOT_SOURCE = re.compile(
    r"(^|/)(tests?|testing|docs?|examples?|bench\w*)/|(^|/)(test_\w*|\w*_test|tests?|conftest|setup|noxfile)\.py$"
)
MOST_BYTES = 200 * 2**20
PYTEST_MODULES = "pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py"
TOOLS = ".tools/pytest.zip"
# Compiled by the sandbox's own Python, or every run of the tests would spend a second on it.
PACK_TOOLS = "cd /tmp/tools && python3 -m compileall -q -b . ; python3 -m zipfile -c /tmp/pytest.zip *"
FIRST_RUN_SECONDS = 600
FAILURES_SHOWN = 3


async def mutate(repo: Path, out: Path, count: int, image: str | None, config: Config, watcher: Watcher) -> int:
    """Write a set of up to `count` tasks, and say how many. If cut off, it writes those that it has."""
    sets.check_free(out)
    provider, entries = Router(config.provider, config.images), list[sets.Entry]()
    with tempfile.TemporaryDirectory() as scratch:
        base = _copy(repo, Path(scratch, "base"))
        sources = dict(_sources(base))
        mutations = [mutation for path, text in sources.items() for mutation in mutations_of(path, text)]
        if not mutations:
            raise ConfigError(f"{repo}: it has no Python functions to change, outside its tests")
        random.Random(config.seed).shuffle(mutations)
        path = ":".join(f"{DEFAULT_WORKDIR}/{folder}" for folder in ("src", "", TOOLS))
        header = sets.Header.parse(
            {"grader": "suite", "image": image, "env": {"PYTHONPATH": path}, "sources": [*sources]}, "--image"
        )
        try:
            watcher.phase("running the tests as they are")
            header = await _baseline(provider, header, base, repo)
            watcher.phase(f"trying up to {len(mutations)} mutations")
            width = min(config.concurrency, os.cpu_count() or 1)  # more would only stretch the tests' times
            # In batches and in order, so that timing does not decide which are kept.
            for first in range(0, len(mutations), 4 * width):
                batch = mutations[first : first + 4 * width]
                reports = await _try_all(
                    provider, header, base, [{m.path: m.applied(sources[m.path])} for m in batch], width
                )
                entries += filter(
                    None, (_entry(m, sources[m.path], r, header) for m, r in zip(batch, reports, strict=True))
                )
                watcher.phase(f"{len(entries)} tasks from {first + len(batch)} of {len(mutations)} mutations")
                if len(entries) >= count:
                    break
        finally:
            if entries:
                sets.write_set(out, header, entries[:count], base)
            await to_the_end(provider.close())
    if not entries:
        raise ConfigError(f"{repo}: no mutation broke a test; do the tests import the code from the repository?")
    return len(entries[:count])


def _copy(repo: Path, base: Path) -> Path:
    if not repo.is_dir():
        raise ConfigError(f"{repo}: expected a repository's folder; unpack an archive first")
    size, ignored = 0, _ignored_by_git(repo)

    def ignore(folder: str, names: list[str]) -> set[str]:
        nonlocal size
        skipped = LEFT_OUT(folder, names) | (set(LEFT_OUT_AT_TOP) if Path(folder) == repo else set())
        skipped |= {
            name for name in names if Path(folder, name) in ignored or Path(folder, name, "pyvenv.cfg").exists()
        }
        skipped |= {name for name in names if sets.is_set(Path(folder, name))}
        size += sum(Path(folder, name).lstat().st_size for name in set(names) - skipped)
        if size > MOST_BYTES:
            raise ConfigError(f"{repo}: it is over the limit of {MOST_BYTES // 2**20} MB")
        return skipped

    try:
        return shutil.copytree(repo, base, symlinks=True, ignore=ignore)
    except OSError as error:
        raise ConfigError(f"{repo}: cannot copy it: {error!s:.300}") from None


def _ignored_by_git(repo: Path) -> set[Path]:
    if not ((repo / ".git").exists() and shutil.which("git")):
        return set()
    # A repository's config can name a monitor program, which would run on the host.
    command = [
        "git",
        "-c",
        "core.fsmonitor=false",
        "ls-files",
        "-z",
        "--others",
        "--ignored",
        "--exclude-standard",
        "--directory",
    ]
    listed = subprocess.run(command, cwd=repo, capture_output=True).stdout.split(b"\0")
    return {repo / os.fsdecode(name) for name in listed if name and not name.endswith(b"version.py")}


def _sources(base: Path) -> Iterator[tuple[str, str]]:
    for path in sorted(base.rglob("*.py")):
        name = str(path.relative_to(base))
        if path.is_file() and not path.is_symlink() and not NOT_SOURCE.search(name):
            with suppress(UnicodeDecodeError):
                yield name, path.read_bytes().decode()


async def _baseline(provider: Provider, header: sets.Header, base: Path, repo: Path) -> sets.Header:
    """Add pytest to `base` if the sandbox lacks it, and find the tests that pass twice."""
    for warning in await provider.check(header.sandbox()):
        log.warning(warning)
    await provider.plan([header.sandbox()], 1)
    async with provider.open(header.sandbox()) as box:
        if (await box.exec("python3 -c 'import pytest'")).exit_code:
            await box.upload(_own_pytest(), "/tmp/tools")
            await box.exec(PACK_TOOLS, timeout=FIRST_RUN_SECONDS)
            (base / TOOLS).parent.mkdir()
            (base / TOOLS).write_bytes(await box.download("/tmp/pytest.zip", limit=MOST_BYTES) or b"")
    start = time.monotonic()
    first, second = await _try_all(
        provider, header.model_copy(update={"seconds": FIRST_RUN_SECONDS}), base, [{}, {}], 1
    )
    if not (required := first.passed & second.passed):
        raise ConfigError(
            f"{repo}: none of its tests passes in a sandbox; if it needs packages, give an --image that has them. "
            f"pytest said: {first.output.strip()[-600:]}"
        )
    log.info("%d tests pass as it is, and %d that do not are left out", len(required), len(first.failures))
    return header.model_copy(
        update={"required": tuple(sorted(required)), "seconds": round(20 + 5 * (time.monotonic() - start))}
    )


def _own_pytest() -> dict[str, bytes]:
    files = {}
    for module in PYTEST_MODULES:
        spec = importlib.util.find_spec(module)
        if not (spec and spec.origin):
            raise ConfigError("the sandbox has no pytest; install it beside sandgym, or give an --image that has it")
        origin = Path(spec.origin)
        home = origin.parents[1] if spec.submodule_search_locations else origin.parent
        for path in origin.parent.rglob("*.py") if spec.submodule_search_locations else [origin]:
            files[str(path.relative_to(home))] = path.read_bytes()
    for name in ("pytest", "pluggy"):  # pytest's header looks their versions up
        version = importlib.metadata.version(name)
        files[f"{name}-{version}.dist-info/METADATA"] = f"Name: {name}\nVersion: {version}\n".encode()
    return files


async def _try_all(
    provider: Provider, header: sets.Header, base: Path, changes: list[dict[str, str]], width: int
) -> list[Report]:
    room = asyncio.Semaphore(width)

    async def attempt(files: dict[str, str]) -> Report:
        async with room, provider.open(header.sandbox()) as box:
            try:
                await box.upload(base, ".")
                await box.upload(files, ".")
                # A mutant that is slow would pass or fail by the machine's load.
                return await run_suite(box, header.seconds / 4)
            except SandboxError as error:
                return Report(frozenset(), {}, str(error))

    try:
        async with asyncio.TaskGroup() as group:
            attempts = [group.create_task(attempt(files)) for files in changes]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [done.result() for done in attempts]


def _entry(mutation: Mutation, source: str, report: Report, header: sets.Header) -> sets.Entry | None:
    """None if no test notices the bug, or if it hangs or kills the suite."""
    broken = [name for name in header.required if name not in report.passed]
    if not broken or not report.finished or not report.failures.keys() >= set(broken):
        return None
    lines = []
    for name in broken[:FAILURES_SHOWN]:
        message = re.sub(r" at 0x[0-9a-f]+", "", report.failures[name].partition("\n")[0])[:200]
        gives_it_away = any(line.strip() in message for line in (mutation.before, mutation.after))
        lines.append(f"- {name}" + ("" if gives_it_away or not message else f": {message}"))
    lines += [f"- and {len(broken) - FAILURES_SHOWN} more"] if len(broken) > FAILURES_SHOWN else []
    restored = re.sub(r"[\\/&]", r"\\\g<0>", mutation.before)
    return sets.Entry(
        id=f"bug-{hashlib.sha256(repr(mutation).encode()).hexdigest()[:10]}",
        instruction=(
            "A bug has crept into this Python project, and these tests now fail:\n\n" + "\n".join(lines) + "\n\n"
            f"Fix it in the existing source files; changes to tests do not count. To run the tests: {PYTEST}"
        ),
        files={mutation.path: mutation.applied(source)},
        solution=shlex.join(["env", "LC_ALL=C", "sed", "-i", f"{mutation.line}s/.*/{restored}/", f"./{mutation.path}"]),
    )
