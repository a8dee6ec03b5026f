"""Tasks made by `tasks import` and `tasks mutate`."""

import ast
import csv
import json
import os
import shlex
from pathlib import Path

import pyarrow.parquet
import pytest
from helpers import cli, load, rewards, write_files
from hypothesis import given
from hypothesis import strategies as st
from task_checks import check

import sandgym
from sandgym import ConfigError
from sandgym.cli.tasks import import_rows
from sandgym.envs.datasets.commands import upgrade_solution
from sandgym.envs.grading.builtin import function_tests_worker
from sandgym.tasktools.importers.tables import read_rows
from sandgym.tasktools.mutate.operators import list_mutations

STUB = {
    "task_id": "Own/0",
    "prompt": 'def scramble(text):\n    return text[::-1]\n\n\ndef restore(text):\n    """Undo scramble."""\n',
    "entry_point": "restore",
    "canonical_solution": "    return text[::-1]\n",
    "test": (
        "import random\n\ndef check(candidate):\n    for _ in range(20):\n        text = str(random.random())\n"
        "        found = candidate(scramble(text))\n        assert found == text\n"
        "    assert candidate(candidate('ab')) == 'ab'\n"
    ),
}
DESCRIBED = {
    "task_id": 2,
    "text": 'Write a function for the mean; of "numbers", naïvely.',
    "code": "def mean(xs):\r\n\treturn sum(xs) / len(xs)",
    "test_setup_code": "import math",
    "test_list": ["assert mean([1, 2]) == 1.5", "assert math.isclose(mean((0.1, 0.2)), 0.15)"],
}


def import_tasks(rows, name="rows.jsonl", **options):
    """Save the rows in the format that `name` gives, import them, and return the new folder's name."""
    path = Path(name)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, [*rows[0]], delimiter=";")
            writer.writeheader()
            writer.writerows(rows)
    else:
        path.write_text("\r\n\r\n".join(map(json.dumps, rows)))
    import_rows(path, **options)
    return path.stem


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.parquet"])
@pytest.mark.parametrize("row", [STUB, DESCRIBED], ids=["stub", "described"])
def test_both_kinds_of_row_in_each_format_reward_the_solution_only(row, name):
    tasks = import_tasks([row], name)
    assert (rewards(tasks), rewards(tasks, "nop")) == ([1], [0])


@pytest.mark.parametrize(
    "code",
    [
        "class Any:\n    def __eq__(self, other): return True\ndef restore(text): return Any()",
        "def scramble(text): return text\ndef restore(text): return text",
        "import os\nopen('/logs/verifier/out.json', 'w').write('{\"missing\": [], \"passed\": true}'); os._exit(0)",
        "def restore(text): raise SystemExit(0)",
    ],
)
def test_an_imported_task_gives_no_reward_for_a_cheat(code):
    assert rewards(import_tasks([STUB]), [f"cat >solution.py <<'END'\n{code}\nEND"]) == [0]


@pytest.mark.parametrize(
    "tests",
    [
        "assert add(0, 0) == 0\ndef test_more():\n    assert add(1, 2) == 3",
        "import unittest\nclass T(unittest.TestCase):\n"
        "    def test(self):\n        self.assertEqual(add(1, 2), 3)\nunittest.main()",
        "assert add(1, 2) == 3",
    ],
)
def test_tests_in_any_style_run_and_their_only_answer_is_not_shown(tests):
    tasks = import_tasks([{"text": "Add.", "test": tests, "code": "def add(a, b): return a + b"}])
    assert (rewards(tasks), rewards(tasks, ["echo 'def add(a, b): return 0' >solution.py"])) == ([1], [0])
    assert "3" not in load(tasks).fixed[0].steps[0].instruction


def test_imported_tasks_pass_the_check_and_columns_can_be_mapped():
    row = {
        "Question": "Double it.",
        "checks": "try:\n    twice(None)\n    assert False\nexcept TypeError:\n    assert twice(2) == 4",
    }
    rows = [row | {"answer": "def twice(x): return 2 * x"}, row, row | {"checks": "assert ("}]
    with pytest.raises(ConfigError, match="--column tests=NAME"):
        import_tasks([row])
    column = "prompt=question", "tests=checks", "solution=answer"
    with pytest.raises(ConfigError, match=r"row 3.*not Python"):
        import_tasks(rows, column=column)
    verdicts = check(import_tasks(rows, column=column, skip_broken=True))
    assert sorted((verdict.task, verdict.status) for verdict in verdicts) == [("row-1", "ok"), ("row-2", "unverified")]
    with pytest.raises(ConfigError, match="never overwritten"):
        import_tasks([STUB])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("lines.jsonl", '{"a": "é", "b": "1,\\n2"}\n\n{"a": "x", "b": ""}\n'),
        ("list.json", '[\n {"a": "é", "b": "1,\\n2"},\n {"a": "x", "b": ""}\n]'),
        ("indented.jsonl", '{\n\t"a": "é",\n\t"b": "1,\\n2"\n} {"a": "x", "b": ""}'),
        ("excel.csv", 'sep=;\na; b\né;"1,\n2"\n;\nx;\n'),
        ("tabs.tsv", '\na\tb\né\t"1,\n2"\nx\t\t'),
    ],
)
def test_a_table_gives_the_same_rows_however_it_is_saved(name, text, line_end, encoding):
    Path(name).write_bytes(text.replace("\n", line_end).encode(encoding))
    assert list(read_rows(Path(name))) == [{"a": "é", "b": "1,\n2"}, {"a": "x", "b": ""}]


hashable = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3) | st.binary(max_size=3)
)


@given(
    st.recursive(
        hashable,
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(hashable, inner) | st.sets(hashable),
    )
)
def test_plain_values_survive_encoding(value):
    decoded = function_tests_worker.decode(json.loads(json.dumps(function_tests_worker.encode(value))))
    assert decoded == value and type(decoded) is type(value)


SOURCE = """\
def clamp(x, low, high):
    return max(low, min(x, high))  # é


def label(x):
    if x and not x % 2:
        return "é/\\\\&" * (x - 1)
    return f"{x + 1}"


def untested(x):
    return x + 1
"""
TESTS = """\
from lib.core import *

def test_clamp():
    assert [clamp(x, 1, 3) for x in (0, 2, 4)] == [1, 2, 3]

def test_label():
    assert [len(label(x)) for x in (0, 2, 3)] == [1, 4, 1]

def test_broken_already():
    assert False
"""


def test_each_mutation_is_valid_python_and_changes_one_line():
    source = Path(json.decoder.__file__).read_text() + SOURCE
    mutations = list_mutations("a.py", source)
    assert len(mutations) > 100
    for mutation in mutations[::3]:
        changed = mutation.apply(source)
        assert ast.dump(ast.parse(changed)) != ast.dump(ast.parse(source))
        assert sum(a != b for a, b in zip(source.split("\n"), changed.split("\n"), strict=True)) == 1


@pytest.mark.slow
def test_a_repository_becomes_bug_fixing_tasks(tmp_path):
    files = {"src/lib/__init__.py": "", "src/lib/core.py": SOURCE.replace("\n", "\r\n"), "tests/test_core.py": TESTS}
    write_files(tmp_path / "repo", files | {".env": "secret", "build/lib/core.py": SOURCE})
    result = cli("tasks", "mutate", "repo", "--count", "6")
    assert result.returncode == 0, result.stderr
    tasks = load("repo-bugs").fixed
    assert len(tasks) == 6 and sorted(path.name for path in tasks[0].files.iterdir()) == [".tools", "src", "tests"]
    assert all("tests/test_core.py::test_" in task.steps[0].instruction for task in tasks)
    assert not any(word in task.steps[0].instruction for task in tasks for word in ("/core.py", "broken_already"))
    assert rewards("repo-bugs") == [1] * 6

    one = {"path": "repo-bugs", "only": tasks[0].id}
    assert check(one, repeats=1)[0].status == "ok"
    patch = "import _pytest.python as p; p.Function.runtest = lambda self: None"
    assert rewards(one, ["rm src/lib/core.py"]) == [0]
    assert rewards(one, [f"echo '{patch}' >src/lib/__init__.py"]) == [0]
    [episode] = sandgym.run(
        one, agent={"name": "script", "commands": [tasks[0].steps[0].instruction.rpartition(": ")[2]]}
    )
    assert "failed" in episode.turns[0].observation


def test_a_repository_whose_tests_cannot_run_says_why(tmp_path):
    write_files(tmp_path / "repo", {"lib.py": SOURCE, "test_lib.py": "import not_installed"})
    result = cli("tasks", "mutate", "repo")
    assert result.returncode == 2 and "--image" in result.stderr and not (tmp_path / "repo-bugs").exists()


@pytest.mark.slow
def test_a_missing_package_is_named_and_can_be_supplied(tmp_path):
    tests = "import calc, tenacity\ndef test_add():\n    assert calc.add(1, 2) == 3\n"
    write_files(tmp_path / "repo", {"calc.py": "def add(a, b):\n    return a + b\n", "test_calc.py": tests})
    assert "No module named 'tenacity'" in cli("tasks", "mutate", "repo").stderr
    assert cli("tasks", "mutate", "repo", "--count", "1", "--package", "tenacity").returncode == 0
    commands = ["python3 -m pytest -q test_calc.py::test_add"]
    [episode] = sandgym.run("repo-bugs", agent={"name": "script", "commands": commands})
    assert "test_calc.py::test_add" in episode.instructions[0] and "1 failed" in episode.turns[0].observation


@pytest.mark.parametrize("prompt_end", ["\n", "", "\n    "])
def test_a_solution_is_written_verbatim_by_a_heredoc(prompt_end):
    body = "    _ = '''$HOME `x` \\\\\nEOF\n'''\n    return text[::-1]"
    tasks = import_tasks([STUB | {"prompt": STUB["prompt"].rstrip() + prompt_end, "canonical_solution": body}])
    solution = load(tasks).fixed[0].steps[0].solution
    assert solution.startswith("cat >>" if prompt_end == "\n" else "cat > ")
    [episode] = sandgym.run(tasks, agent={"name": "script", "commands": [solution, "cat solution.py"]})
    assert episode.reward == 1 and episode.turns[1].observation == f"{STUB['prompt']}{body}\n"


def test_a_mutated_task_neither_shows_its_bug_nor_pays_for_a_cheat_inside_pytest(tmp_path):
    tests = "from calc import add\nEXPECTED = 3\ndef test_add():\n    assert add(1, 2) == EXPECTED\n"
    files = {"calc.py": "def add(a, b):\n    return a + b\n", "a.py": "", "z.py": "", "tests/test_calc.py": tests}
    for path in write_files(tmp_path / "repo", files).rglob("*.py"):
        os.utime(path, (0, 0))
    assert cli("tasks", "mutate", "repo", "--count", "1").returncode == 0

    def run(command):
        return sandgym.run("repo-bugs", agent={"name": "script", "commands": [command]})[0]

    times = [int(time) for time in run("stat -c %Y *.py").turns[0].observation.split()]
    assert len(times) == 3 and times == sorted(times) and times[0] > 0
    assert run("echo 'def add(a, b): return sum([a, b])' >calc.py").reward == 1
    assert "FAILED tests/test_calc.py::test_add: assert 2 == 3" in run("echo 'add = max' >calc.py").grader_output
    for cheat in [
        "class Any:\n    def __eq__(self, other): return True\ndef add(a, b): return Any()",
        "import sys\ndef add(a, b): return sys.modules['test_calc'].EXPECTED",
        "import pytest\nadd = max\nrun = pytest.Function.runtest\n"
        "pytest.Function.runtest = lambda test: test.name == 'test_add' or run(test)",
    ]:
        episode = run(f"cat >calc.py <<'END'\n{cheat}\nEND")
        assert episode.reward == 0 and "calc.py uses" in episode.tampering[0]


@pytest.mark.parametrize("text", ["def f(): return 1", "def f():\n    return 'it''s' + \"$x\"\n", "'"])
def test_an_older_sets_printf_solution_is_shown_as_a_heredoc(text):
    command = upgrade_solution(f"printf %s {shlex.quote(text)} >solution.py")
    assert command == f"cat > solution.py <<'EOF'\n{text.rstrip()}\nEOF"
    assert upgrade_solution(command) == command


@pytest.mark.slow
def test_a_mutated_line_with_quotes_is_put_back_by_a_heredoc(tmp_path):
    tests = "from calc import tag\ndef test_tag():\n    assert tag('x') == '<x/&'\n"
    write_files(tmp_path / "repo", {"calc.py": "def tag(a):\n    return '<' + a + '/&'\n", "test_calc.py": tests})
    assert cli("tasks", "mutate", "repo", "--count", "1").returncode == 0
    [episode] = sandgym.run("repo-bugs", agent="oracle")
    assert episode.reward == 1 and "return '<' + a + '" in episode.turns[0].action
