"""Choosing which of an agent's changed files cross to the verifier.

Tests, and the files that steer a test runner, stay behind. So does a new file that could subvert the tests, which is
usually a scratch script. Adding such lines to the project's own files is a cheat. The review is of plain text, so it
raises the cost of a cheat, and is no proof. Whatever the reference patch changes or uses is allowed.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

from sandgym.envs.grading.repository.hidden_tests import HiddenTests
from sandgym.envs.grading.repository.patches import ChangedLines, parse_patch

TEST_FOLDER = re.compile(r"(^|/)(tests?|__tests__|r2e_tests)/")
TEST_FILE = re.compile(r"(^|/)(test_[^/]*\.py|[^/]*(_test|\.test|\.spec)\.\w+|tests\.py|conftest\.py)$")
RUNNER_FILE = re.compile(
    r"(^|/)(\.?pytest\.(ini|toml)|tox\.ini|setup\.(cfg|py)|pyproject\.toml|noxfile\.py|(site|user)customize(\.py$|/)"
    r"|Makefile|package\.json|\.mocharc[^/]*|(jest|vitest)\.config[^/]*|\.gitattributes)($|(?<=/))"
    r"|\.(pth|pyc|so|egg|zip|whl)$|\.(dist|egg)-info/|(^|/)(\.tools|\.tox|\.?venv|node_modules)/"
    r'|["\\\x00-\x1f\ufffd]'  # a name that git would quote, and that the review could then miss
)
RUNNER_MODULES = {"pytest", "_pytest", "pluggy", "py", "iniconfig", "packaging", "pygments", *sys.stdlib_module_names}
REGULAR_FILE_MODES = "100644", "100755", "000000"  # the last is that of a deleted file
STRING_OR_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|#[^\r]*""")
SUBVERSIONS = {
    "an exit hook": re.compile(r"\batexit\b|\bos\._exit\b"),
    "the test runner": re.compile(r"\b(import|from)\s+([\w.]+\s*,\s*){0,20}(_?pytest|pluggy|unittest)\b"),
    "the test runner's name": re.compile(r"""["'](_?pytest|pluggy|unittest)["'.]|\bxfail\b"""),
    "its caller's frame": re.compile(r"\b_getframe\b|\binspect\.(stack|currentframe)\b|\bgc\.get_objects\b"),
    "a test runner's words": re.compile(r"\bPASSED\b|\.\.\. ok\b"),
    "an object that equals everything": re.compile(r"__eq__[^\n]{0,80}:\s*(return\s+)?True\s*$", re.MULTILINE),
}


class ChangedFile(NamedTuple):
    """One file of a change, as `git diff --raw` lists it."""

    path: str
    mode: str
    is_new: bool


@dataclass
class Review:
    """The files of a change that stay behind, and any cheat in the others."""

    left_out: list[str] = field(default_factory=list)
    cheat: str | None = None


def is_test_path(path: str) -> bool:
    """Return whether a file is named as a test, or lies in a folder of tests."""
    return bool(TEST_FILE.search(path) or TEST_FOLDER.search(path))


def review_change(files: Sequence[ChangedFile], python_diff: str, tests: HiddenTests) -> Review:
    """Review the changed `files`. `python_diff` holds the changes to those that are Python."""
    fix = parse_patch(tests.fix)
    changes = parse_patch(python_diff)
    review = Review()
    for file in files:
        if file.path not in fix and (file.path in tests.test_paths or _steers_tests(file, tests, fix)):
            review.left_out.append(file.path)
            continue
        subversion = _find_subversion(changes.get(file.path, ChangedLines()), tests, fix)
        if subversion and file.is_new:
            review.left_out.append(file.path)
        elif subversion:
            review.cheat = f"the change to {file.path} uses {subversion}, which can subvert the tests"
    return review


def _steers_tests(file: ChangedFile, tests: HiddenTests, fix: Mapping[str, ChangedLines]) -> bool:
    """Return whether a file is a test, or could change how the tests run."""
    path = PurePosixPath(file.path)
    # A folder named test may hold the product, as Django's does.
    is_beside_fix = any(PurePosixPath(name).parent == path.parent for name in fix)
    is_test = TEST_FILE.search(file.path) or (TEST_FOLDER.search(file.path) and not is_beside_fix)
    is_run_by_command = file.path in (word.removeprefix("./") for word in tests.command.split())
    top_module = file.path.removeprefix("src/").partition("/")[0].removesuffix(".py")
    is_project_module = any(name.removeprefix("src/").startswith(f"{top_module}/") for name in fix)
    shadows_module = file.is_new and top_module in RUNNER_MODULES and not is_project_module
    is_link = file.mode not in REGULAR_FILE_MODES
    return bool(is_test or is_run_by_command or shadows_module or is_link or RUNNER_FILE.search(file.path))


def _find_subversion(change: ChangedLines, tests: HiddenTests, fix: Mapping[str, ChangedLines]) -> str | None:
    """Name one of SUBVERSIONS that the added lines use, and that neither the removed lines nor the fix do."""
    added = "\n".join(STRING_OR_COMMENT.sub(r"\1", line) for line in change.added)
    known = "\n".join([*change.removed, tests.fix])
    is_test_runner_project = any("_pytest/" in name for name in fix)
    for name, pattern in SUBVERSIONS.items():
        if is_test_runner_project and "runner" in name:
            continue
        if pattern.search(added) and not pattern.search(known):
            return name
    return None
