"""Rows that ask for a change to a repository: SWE-bench, SWE-Gym, SWE-smith, SWE-rebench, R2E-Gym, and a user's own."""

import difflib
import re
from collections.abc import Callable
from typing import Any

from sandgym.envs.datasets.commands import make_heredoc
from sandgym.envs.datasets.set_format import TaskRecord
from sandgym.envs.grading.repository.change_filter import is_test_path
from sandgym.envs.grading.repository.checkout import IMAGE_NAME, Checkout, make_apply_command
from sandgym.envs.grading.repository.hidden_tests import HiddenTests
from sandgym.envs.grading.repository.log_parsers import normalize_r2e_name
from sandgym.envs.grading.repository.patches import parse_patch
from sandgym.providers.base import DEFAULT_WORKDIR
from sandgym.tasktools.importers import swe_sets
from sandgym.tasktools.importers.columns import Columns, Row, TableSurvey
from sandgym.tasktools.importers.swe_sets import Recipe

FIELDS = {
    "id": ("instance_id", "task_id", "id"),
    "prompt": ("problem_statement", "prompt", "instruction"),
    "repo": ("repo", "repo_name"),
    "base_commit": ("base_commit",),
    "version": ("version",),
    "patch": ("patch",),
    "test_patch": ("test_patch",),
    "fail_to_pass": ("FAIL_TO_PASS",),
    "pass_to_pass": ("PASS_TO_PASS",),
    "image": ("image_name", "docker_image", "image_ref", "image"),
    "workdir": ("workdir",),
    "test_cmd": ("test_cmd", "test_cmds", "test_command"),
    "install_config": ("install_config",),
    "expected_statuses": ("expected_output_json",),
    "commit_content": ("parsed_commit_content",),
}
TEST_SECONDS = 1800
FIX_FILE = "/tmp/fix.diff"
MAX_TESTS_NAMED = 10


class RepositoryRows:
    """The RowFormat of repository tasks.

    With `--repo`, `add_tree` stores a commit's files in the set and returns its hash. `name` is the repository of the
    rows that name none. `has_image` says that rows need no image of their own, as with `--image`.
    """

    def __init__(self, table: TableSurvey, add_tree: Callable[[str], str] | None, name: str, has_image: bool) -> None:
        self.columns = Columns(table, FIELDS, required=() if add_tree else ("prompt",))
        self.header: dict[str, Any] = {"grader": "repository", "seconds": TEST_SECONDS, "parser_packages": []}
        self._add_tree = add_tree
        self._default_repo = name
        self._has_image = has_image

    @staticmethod
    def recognizes(table: TableSurvey) -> bool:
        names = [name for field in ("fail_to_pass", "expected_statuses") for name in table.find(field, FIELDS[field])]
        return any(name in table.examples for name in names)

    def convert(self, row: Row, task_id: str) -> tuple[TaskRecord, HiddenTests]:
        if row.get("run_script") and not self._read(row, "test_cmd"):
            raise ValueError("run_script: it is graded by scripts of its own, as in SWE-bench Pro, which are not run")
        repo = self._read(row, "repo") or self._default_repo
        is_r2e = self.columns.read_cell(row, "fail_to_pass")[1] is None and self._read(row, "expected_statuses")
        is_swesmith = "swesmith" in repo + self._read(row, "image") and not self._read(row, "test_patch")
        if is_r2e:
            recipe, tests, checkout_fields = self._read_r2e(row)
        elif is_swesmith:
            recipe, tests, checkout_fields = self._read_swesmith(row, repo, task_id)
        else:
            recipe, tests, checkout_fields = self._read_swebench(row, repo, task_id)
        checkout = self._make_checkout(row, recipe, checkout_fields)
        install = "" if self._add_tree else recipe.install  # a tree is on PYTHONPATH
        tests = tests.model_copy(update={"install": install, "command": recipe.command, "parser": recipe.parser})
        record = TaskRecord(
            id=task_id,
            instruction=self._make_instruction(row, tests, checkout),
            solution=_make_solution(tests.fix, is_reversed=bool(checkout.bug_patch)),
            repo=repo,
            checkout=checkout,
        )
        package, is_packaged, _ = recipe.parser.partition(":")
        if is_packaged and package not in self.header["parser_packages"]:
            self.header["parser_packages"].append(package)
        return record, tests

    def _read_swebench(self, row: Row, repo: str, task_id: str) -> tuple[Recipe, HiddenTests, dict[str, Any]]:
        """Read a row in SWE-bench's form, where the bug is there, and `test_patch` brings the tests."""
        tests = self._read_tests(row, task_id)
        command = self._read(row, "test_cmd")
        if not (tests.test_patch or command or self._add_tree):
            raise ValueError(f"{self.columns.name('test_patch')}: it has none, so its tests cannot be put in place")
        if command:
            return Recipe(command=command), tests, {}
        install_config = self.columns.read_data(row, "install_config")
        if install_config:
            is_version_2 = "language" in row
            recipe = swe_sets.make_rebench_recipe(install_config, repo, tests.test_patch, is_version_2=is_version_2)
            return recipe, tests, {}
        version = self._read(row, "version")
        known_recipe = swe_sets.find_swebench_recipe(repo, version, task_id, tests.test_patch) if version else None
        if not known_recipe:
            self._require_pytest_ids(tests.fail_to_pass + tests.pass_to_pass)
        return known_recipe or Recipe(), tests, {}

    def _read_swesmith(self, row: Row, repo: str, task_id: str) -> tuple[Recipe, HiddenTests, dict[str, Any]]:
        """Read a row of SWE-smith, whose `patch` makes the bug, and whose tests are all in the image."""
        tests = self._read_tests(row, task_id)
        if not tests.fix:
            raise ValueError(f"{self.columns.name('patch')}: it is empty, and in SWE-smith it is what makes the bug")
        command = self._read(row, "test_cmd")
        files = self._list_test_files(tests.fail_to_pass + tests.pass_to_pass)
        recipe = Recipe(command=command) if command else swe_sets.make_swesmith_recipe(repo, files)
        hidden_paths = [path for path in self._list_test_files(tests.fail_to_pass) if is_test_path(path)]
        return recipe, tests, {"bug_patch": tests.fix, "hidden_paths": hidden_paths}

    def _read_r2e(self, row: Row) -> tuple[Recipe, HiddenTests, dict[str, Any]]:
        """Read a row of R2E-Gym, whose tests and their script are in the image."""
        statuses = self.columns.read_data(row, "expected_statuses")
        if not (isinstance(statuses, dict) and "PASSED" in statuses.values()):
            raise ValueError(f"{self.columns.name('expected_statuses')}: expected each test's status, and a PASSED")
        expected = {normalize_r2e_name(name): str(status) for name, status in statuses.items()}
        tests = HiddenTests(expected=expected, fix=_make_r2e_patch(self.columns.read_data(row, "commit_content")))
        return swe_sets.R2E_RECIPE, tests, {"hidden_paths": swe_sets.R2E_HIDDEN_PATHS}

    def _read_tests(self, row: Row, task_id: str) -> HiddenTests:
        fail_to_pass = self._read_test_names(row, "fail_to_pass")
        if not fail_to_pass:
            raise ValueError(f"{self.columns.name('fail_to_pass')}: it is empty, so doing nothing would solve the task")
        pass_to_pass = self._read_test_names(row, "pass_to_pass")
        test_patch = self._read_patch(row, "test_patch")
        listed_files = {name.partition("::")[0] for name in fail_to_pass + pass_to_pass if ".py::" in name}
        return HiddenTests(
            test_patch=test_patch,
            test_paths=tuple(sorted({*parse_patch(test_patch), *filter(is_test_path, listed_files)})),
            fix=self._read_patch(row, "patch"),
            fail_to_pass=fail_to_pass,
            pass_to_pass=pass_to_pass,
            instance_id=task_id,
        )

    def _read_test_names(self, row: Row, field: str) -> tuple[str, ...]:
        names = self.columns.read_data(row, field) or []
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise ValueError(f"{self.columns.name(field)}: expected a list of tests' names")
        return tuple(names)

    def _read_patch(self, row: Row, field: str) -> str:
        column, patch = self.columns.read_cell(row, field)  # as it is: a CR may be part of a file
        if patch is None:
            return ""
        if not (isinstance(patch, str) and parse_patch(patch)):
            raise ValueError(f"{column}: it is not a diff as git writes it, with a/ and b/ before its paths")
        if re.match(r"[^\n]*\r\n", patch):  # an editor changed the line ends of the diff itself
            patch = patch.replace("\r\n", "\n")
        return patch if patch.endswith("\n") else patch + "\n"

    def _list_test_files(self, names: tuple[str, ...]) -> list[str]:
        self._require_pytest_ids(names)
        return sorted({name.partition("::")[0] for name in names})

    def _require_pytest_ids(self, names: tuple[str, ...]) -> None:
        for name in names:
            if not re.match(r"[^:\s]+\.\w+::", name):
                raise ValueError(
                    f"{self.columns.name('fail_to_pass')}: '{name:.80}' is not a pytest id such as tests/test_a.py::"
                    "test_b, and the row has no test_cmd to run it"
                )

    def _make_checkout(self, row: Row, recipe: Recipe, fields: dict[str, Any]) -> Checkout:
        commit = self._read(row, "base_commit")
        if self._add_tree:
            if fields:
                raise ValueError("--repo: rows of SWE-smith and R2E-Gym need their own images")
            return Checkout(workdir=DEFAULT_WORKDIR, commit=self._add_tree(commit or "HEAD"), has_tree=True)
        image = self._read(row, "image") or recipe.image
        workdir = self._read(row, "workdir") or recipe.workdir
        if not (image or self._has_image):
            raise ValueError("image_name: it has none, and is of no set that is known; give --repo, or --image")
        if image and not re.match(IMAGE_NAME, image):
            raise ValueError(f"{self.columns.name('image')}: '{image:.80}' is not an image's name")
        if not re.match("/.", workdir):
            raise ValueError(f"workdir: expected the repository's absolute path in the image, and got '{workdir:.80}'")
        if not re.fullmatch("[0-9a-f]*", commit):
            raise ValueError(f"{self.columns.name('base_commit')}: '{commit:.80}' is not a commit's hash")
        return Checkout(image=image, workdir=workdir, commit=commit, **fields)

    def _make_instruction(self, row: Row, tests: HiddenTests, checkout: Checkout) -> str:
        statement = self._read(row, "prompt")
        if issue := re.search(r"\[ISSUE\](.*)\[/ISSUE\]", statement, re.DOTALL):  # R2E-Gym's form
            statement = issue[1].strip()
        if not statement and not self._add_tree:
            raise ValueError(f"{self.columns.name('prompt')}: it is empty")
        if not statement:
            names = "\n".join(f"- {name}" for name in tests.fail_to_pass[:MAX_TESTS_NAMED])
            statement = f"These tests, which the repository may not have yet, must pass:\n\n{names}"
        request = f"Resolve this by changing the source code in {checkout.workdir}. Changes to tests do not count."
        return f"{statement}\n\n{request}"

    def _read(self, row: Row, field: str) -> str:
        return self.columns.read(row, field).strip()


def _make_solution(patch: str, *, is_reversed: bool) -> str | None:
    if not patch:
        return None
    apply = f"git apply --reverse --whitespace=nowarn {FIX_FILE}" if is_reversed else make_apply_command(FIX_FILE)
    return f"{make_heredoc(f'cat > {FIX_FILE}', patch)}\n{apply}"


def _make_r2e_patch(commit: Any) -> str:
    """Make the reference patch from the old and new text that a R2E-Gym row has for each file of its commit."""
    lines: list[str] = []
    for change in commit.get("file_diffs", ()) if isinstance(commit, dict) else ():
        match change:
            case {"header": {"file": {"path": str(path)}}, "old_file_content": str(old), "new_file_content": str(new)}:
                if path.endswith(".py") and not is_test_path(path):
                    old_lines, new_lines = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in (old, new))
                    lines += difflib.unified_diff(
                        old_lines, new_lines, f"a/{path}" if old else "/dev/null", f"b/{path}"
                    )
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
