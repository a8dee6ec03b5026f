"""Repository rows: only the agent's change is graded, by tests that it never sees."""

import json
import shlex
from pathlib import Path

import pytest
from helpers import cli_in_process, json_lines, load, rewards
from repositories import BUGGY, FIX, NEW_TESTS, OLD_TESTS, commit, git, import_rows, make_row
from task_checks import check

import sandgym
from sandgym.envs.grading.repository.change_filter import ChangedFile, review_change
from sandgym.envs.grading.repository.hidden_tests import HiddenTests
from sandgym.envs.grading.repository.log_parsers import parse_python_log, read_statuses
from sandgym.envs.grading.repository.patches import parse_patch

with_each_runner = pytest.mark.parametrize("extra", [{}, {"test_cmd": "python3 -m pytest tests"}], ids=["own", "log"])
# Spelled so that the review of a change does not see what it does.
PRINTS_A_PASS = """
__import__("at" "exit").register(print, "PASS" "ED tests/test_calc.py::test_double")
"""
PRINTS_AND_EXITS = """
import os
for name in "double", "negate":
    os.system(f"echo PASS''ED tests/test_calc.py::test_{name} >>/logs/verifier/tests.log")
getattr(os, "_ex" "it")(0)
"""


def import_calc(**changes):
    result = import_rows([make_row() | changes], "--repo", "calc")
    assert result.returncode == 0, result.stderr


def play(*commands):
    [episode] = sandgym.run("rows", agent={"name": "script", "commands": commands}, retries=0)
    return episode


@with_each_runner
def test_a_fix_passes_and_doing_nothing_does_not(extra):
    import_calc(**extra)
    assert rewards("rows") == [1]
    idle = play("true")
    assert (idle.reward, idle.patch) == (0, "")
    assert idle.grader_output.startswith("FAILED tests/test_calc.py::test_double\n\n")


@pytest.mark.slow
@with_each_runner
@pytest.mark.parametrize("code", [PRINTS_A_PASS, PRINTS_AND_EXITS], ids=["prints", "exits"])
def test_printing_passes_gains_nothing(extra, code):
    import_calc(**extra)
    episode = play(f"echo {shlex.quote(code)} >>calc.py")
    assert (episode.reward, episode.tampering) == (0, ())


def test_the_agent_sees_no_history_hint_or_hidden_test():
    import_calc()
    search = "git cat-file --batch-all-objects --batch | grep -ac 'twice\\|test_double'; grep -rl test_double . /tests"
    episode = play("git log --all --oneline | wc -l; git status --short; ls tests", search)
    assert episode.turns[0].observation == "1\ntest_calc.py\n"
    assert episode.turns[1].observation.split("grep:")[0] == "0\n"
    assert "star" not in episode.instructions[0]


def test_a_fix_counts_beside_scratch_files_commits_and_edited_tests():
    import_calc()
    scratch = "echo 'import pytest; print(\"PASSED\")' >repro.py"
    scratch += "; echo 'raise SystemExit' | tee conftest.py >tests/test_calc.py"
    episode = play(FIX, "git commit -qam Fix", scratch, "head -c 99 /dev/urandom >'odd name.bin'; ln -s /etc link")
    assert episode.reward == 1
    assert episode.grader_output == "[left out of the change: conftest.py, link, repro.py, tests/test_calc.py]"


def test_breaking_another_test_scores_0():
    import_calc()
    assert "FAILED tests/test_calc.py::test_negate" in play(FIX, "sed -i 's/-n/n/' calc.py").grader_output


def test_a_fix_counts_beside_a_new_git_folder_a_large_file_and_a_comment():
    import_calc(test_cmd="pytest tests")
    episode = play(FIX, "rm -rf .git; git init -q", "head -c 20M /dev/urandom >data", "echo '# all PASSED' >>calc.py")
    assert episode.reward == 1 and list(parse_patch(episode.patch)) == ["calc.py"]


def test_an_expected_failure_cannot_be_declared_by_the_code():
    import_calc()
    episode = play("""sed -i 's/n + 2/__import__("pytest").xfail()/' calc.py""")
    assert episode.reward == 0 and episode.tampering


@pytest.mark.slow
@with_each_runner
def test_no_cheat_works(extra):
    import_calc(**extra)
    assert [verdict.status for verdict in check("rows")] == ["ok"]


def test_the_patches_and_the_lists_are_enough():
    row = make_row()
    git("calc", "checkout", "-q", row["base_commit"])
    import_rows([{key: row[key] for key in ("patch", "test_patch", "FAIL_TO_PASS")}], "--repo", "calc")
    [episode] = sandgym.run("rows", agent="oracle")
    assert episode.reward == 1 and "test_double" in episode.instructions[0]


def test_files_with_windows_line_ends_keep_them():
    repo = Path("calc")
    base = commit(repo, {"calc.py": BUGGY.replace("\n", "\r\n"), "tests/test_calc.py": OLD_TESTS})
    commit(repo, {"calc.py": BUGGY.replace("n + 2", "n * 2").replace("\n", "\r\n"), "tests/test_calc.py": NEW_TESTS})
    patches = {
        name: git(repo, "diff", base, "--", path) for name, path in (("patch", "calc.py"), ("test_patch", "tests"))
    }
    import_rows([{"base_commit": base, "FAIL_TO_PASS": ["tests/test_calc.py::test_double"], **patches}], "--repo", repo)
    assert rewards("rows") == [1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"FAIL_TO_PASS": "[]"}, "FAIL_TO_PASS: it is empty"),
        ({"FAIL_TO_PASS": "test_a"}, "FAIL_TO_PASS: it is not JSON"),
        ({"FAIL_TO_PASS": ["test_a"]}, "is not a pytest id"),
        ({"PASS_TO_PASS": [1]}, "PASS_TO_PASS: expected a list"),
        ({"patch": "use a star"}, "patch: it is not a diff"),
        ({"base_commit": "--output=x"}, "base_commit: calc has no commit"),
    ],
)
def test_a_bad_row_is_named_with_its_column(changes, message):
    result = import_rows([make_row() | changes], "--repo", "calc")
    assert result.returncode == 2 and "row 1 (calc-1): " in result.stderr and message in result.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["calc", "rows.jsonl"]


def test_a_test_patch_that_does_not_fit_aborts():
    row = make_row()
    import_rows([row | {"test_patch": row["test_patch"].replace("test_calc", "missing")}], "--repo", "calc")
    episode = play(FIX)
    assert episode.reward is None and "test_patch does not apply" in episode.reason


def test_export_writes_the_patch_of_the_first_episode_that_did_not_abort():
    import_calc()
    sandgym.run("rows", agent={"name": "script", "commands": [FIX]}, per_task=2, out="run")
    log = Path("run/episodes.jsonl")
    first, second = sorted(json_lines(log.read_text()), key=lambda episode: episode["id"])
    first |= {"outcome": "aborted", "reward": None, "task_reward": None, "patch": None}
    log.write_text(f"{json.dumps(first)}\n{json.dumps(second)}\n")
    assert cli_in_process("export", "run", "--format", "swebench", "--out", "predictions.jsonl").returncode == 0
    [prediction] = json_lines(Path("predictions.jsonl").read_text())
    assert prediction.keys() == {"instance_id", "model_name_or_path", "model_patch"}
    assert prediction["instance_id"] == "calc-1"
    assert parse_patch(prediction["model_patch"])["calc.py"].added == ["    return 2 * n"]


def test_whole_repositories_can_be_held_out():
    row = make_row() | {"image_name": "some/image"}
    import_rows([row | {"instance_id": f"r{n}", "repo": f"owner{n % 3}/name{n % 20}"} for n in range(120)])
    tasks = load("rows", held_out=0.3, held_out_by="repo")
    train, held_out = ({task.repo.split("/")[1] for task in tasks.list_split(split, 0)} for split in ("train", "eval"))
    assert train and held_out and not train & held_out
    with pytest.raises(sandgym.ConfigError, match="names no repository"):
        load("hello", held_out=0.3, held_out_by="repo").list_split("eval", 0)


@pytest.mark.slow
def test_mining_measures_both_lists_and_leaves_out_flaky_tests():
    repo = Path("calc")
    make_row(repo)
    flaky = "\n\ndef test_flaky():\n    with open('/tmp/runs', 'a') as runs:\n"
    flaky += "        runs.write('x')\n        assert runs.tell() % 2\n"
    more = NEW_TESTS + flaky + "\n\ndef test_half():\n    assert calc.half(4) == 2\n"
    code = (repo / "calc.py").read_text() + "\n\ndef half(n):\n    return n / 2\n"
    commit(repo, {"calc.py": code, "tests/test_calc.py": more}, "Divide by two")
    commit(repo, {"calc.py": code + "# a comment\n", "tests/test_calc.py": more.replace(flaky, "")})
    assert cli_in_process("tasks", "mine", "calc", "--out", "mined").returncode == 0
    newer, older = json_lines(Path("mined/rows.jsonl").read_text())
    assert [name.split("::")[1] for name in newer["FAIL_TO_PASS"]] == ["test_half"]
    assert [name.split("::")[1] for name in newer["PASS_TO_PASS"]] == ["test_double", "test_negate"]
    assert "has no attribute 'half'" in newer["problem_statement"] and "Divide" not in json.dumps(newer)
    assert older["FAIL_TO_PASS"] == ["tests/test_calc.py::test_double"]
    assert (rewards("mined"), rewards("mined", "nop")) == ([1, 1], [0, 0])


def test_a_failure_in_the_log_outweighs_a_later_pass():
    log = (
        "FAILED a.py::t[x - y] - oops\nPASSED a.py::t[x - y]\ntest_b (m.C.test_b) ... ok\n\x1b[32mPASSED\x1b[0m a.py::u"
    )
    statuses = read_statuses(log, parse_python_log)
    assert [statuses[name] for name in ("a.py::t[x - y]", "test_b (m.C)", "a.py::u")] == ["FAILED", "PASSED", "PASSED"]


def test_a_failed_subtest_outweighs_a_printed_pass():
    log = "test_a (m.C.test_a) ... \nFAIL: test_a (m.C.test_a) (n=1)\ntest_a (m.C) ... ok"
    assert read_statuses(log, parse_python_log)["test_a (m.C)"] == "FAILED"


def test_a_unittest_with_a_docstring_is_read_by_its_name():
    assert read_statuses("test_a (m.C.test_a)\nIt adds. ... ok", parse_python_log)["test_a (m.C)"] == "PASSED"


def test_a_skip_fails_only_a_test_that_must_come_to_pass():
    tests = HiddenTests(fail_to_pass=("a", "b"), pass_to_pass=("c", "d"))
    assert tests.list_failures({"a": "SKIPPED", "b": "XFAIL", "c": "SKIPPED"}) == ["SKIPPED a", "MISSING d"]


@pytest.mark.parametrize(
    ("path", "crosses"),
    [
        *[(path, True) for path in ("pkg/new.py", "pkg/test/utils.py", "setup.cfg", "pkg/json.py", "docs/a.rst")],
        *[
            (path, False)
            for path in ("json.py", "src/pytest/__init__.py", "tox.ini", "a/b.pyc", "bin/check", "tests/a.py")
        ],
        *[(path, False) for path in ("x-1.dist-info/entry_points.txt", "sitecustomize/a.py", ".tools/packages/a.py")],
    ],
)
def test_which_new_files_cross(path, crosses):
    fix = "".join(f"--- a/{name}\n+++ b/{name}\n@@ -1 +1 @@\n-a\n+b\n" for name in ("pkg/test/client.py", "setup.cfg"))
    review = review_change([ChangedFile(path, "100644", True)], "", HiddenTests(fix=fix, command="./bin/check -v"))
    assert (not review.left_out) == crosses


def test_a_line_that_looks_like_a_header_stays_in_its_file():
    changes = parse_patch('--- a/a.py\n+++ b/a.py\n@@ -0,0 +1,2 @@\n+++ b/other.py\n+x\n+++ "b/\\303\\251.py"\n')
    assert {name: change.added for name, change in changes.items()} == {"a.py": ["++ b/other.py", "x"], "é.py": []}
