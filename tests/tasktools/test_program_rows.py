"""Rows of single programs, of functions in KodCode's and LeetCode's shapes, and of questions."""

import base64
import json
import os
import pickle
import shlex
import zlib
from pathlib import Path

import pytest
from helpers import rewards
from hypothesis import given
from hypothesis import strategies as st
from repositories import import_rows

import sandgym
from sandgym.envs.grading.builtin.answers import AnswerGrader
from sandgym.envs.grading.builtin.program_tests import is_same_output
from sandgym.tasktools.importers import tables

ADD = "print(sum(map(int, input().split())))"
METHOD = "class Solution:\n    def add(self, a: int, b: List[int]):\n        print('noise')\n        return (a + b[0],)"
PAIRS = [{"input": f"{n} 1\n", "output": f"{n + 1}\n", "testtype": "stdin"} for n in range(7)]
INPUTS = [pair["input"] for pair in PAIRS]
OUTPUTS = [pair["output"] for pair in PAIRS]
CALLS = [{"input": "1\n[2]", "output": "[3]", "testtype": "functional"}]


def pack(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def writing(code):
    return [f"echo {shlex.quote(code)} >solution.py"]


PROGRAM_ROWS = {
    "taco": {
        "question": "Add.",
        "input_output": json.dumps({"inputs": INPUTS, "outputs": OUTPUTS}),
        "solutions": json.dumps(["print 'Python 2'", "print(raw_input())", ADD]),
    },
    "apps, with lines": {
        "question": "Add.",
        "input_output": {"inputs": [["1 2"]], "outputs": [["3"]]},
        "solution": ADD,
    },
    "taco, with calls": {
        "question": "Add.",
        "input_output": json.dumps({"fn_name": "add", "inputs": [[1, [2]]], "outputs": [[[3]]]}),
        "solutions": [METHOD],
    },
    "code contests": {
        "description": "Add.",
        "public_tests": {"input": INPUTS[:1], "output": OUTPUTS[:1]},
        "private_tests": {"input": [], "output": []},
        "generated_tests": {"input": INPUTS, "output": OUTPUTS},
        "solutions": {"language": [1, 3], "solution": ["print(raw_input())", ADD]},
    },
    "livecodebench": {
        "question_content": "Add.",
        "public_test_cases": json.dumps(PAIRS[:1]),
        "private_test_cases": pack(json.dumps(PAIRS)),
        "metadata": "{}",
        "solution": ADD,
    },
    "livecodebench, with calls": {
        "question_content": "Add.",
        "public_test_cases": json.dumps(CALLS),
        "metadata": '{"func_name": "add"}',
        "solution": METHOD,
    },
    "a named function": {
        "question": "Add.",
        "fn_name": "add",
        "tests": [{"name": "first", "input": [1, 2], "output": 3}],
        "solution": "from __future__ import annotations\nimport dataclasses\n"
        "@dataclasses.dataclass\nclass A:\n    a: int\ndef add(a, b): return A(a).a + b",
    },
    "deepcoder": {"problem": "Add.", "tests": json.dumps(PAIRS), "solutions": [f"```python\n{ADD}\n```"]},
}
KODCODE = {
    "question": "Add.",
    "solution": "def add(a, b):\n    if a < 0:\n        raise ValueError('below 0')\n    return a + b",
}
FUNCTION_ROWS = {
    "star": KODCODE | {"test": "from solution import *\ndef test_a():\n    assert add(1, 2) == 3"},
    "alias": KODCODE | {"test": "def test_a():\n    from solution import add as f\n    assert f(1, 2) == 3"},
    "module": KODCODE | {"test": "import solution\ndef test_a():\n    assert solution.add(1, 2) == 3"},
    "pytest": KODCODE
    | {
        "test": "import pytest\nfrom solution import add\n"
        "@pytest.mark.parametrize('a, b', [(0, 0), pytest.param(0.1, 0.2)])\n"
        "def test_a(a, b):\n    assert add(a, b) == pytest.approx(a + b)\n"
        "def test_b():\n    with pytest.raises(ValueError, match='below'):\n        add(-1, 0)"
    },
    "leetcode": {
        "problem_description": "Drop the head.",
        "prompt": "class ListNode:\n    def __init__(self, val, next=None):\n        self.val, self.next = val, next",
        "starter_code": "class Solution:\n    def add(self, head):\n        ",
        "completion": "class Solution:\n    def add(self, head):\n        return ListNode(0, head.next)",
        "entry_point": "Solution().add",
        "input_output": [{"input": "head = [1, 2]", "output": "[0, 2]"}],
        "test": "def check(candidate):\n    assert candidate(head=ListNode(1, ListNode(2))).next.val == 2",
    },
}
ROWS = PROGRAM_ROWS | FUNCTION_ROWS
WRONG = (
    "print(1)\ndef add(a, b=0):\n    assert a >= 0, 'x'\n    return 0\nclass Solution:\n    add = lambda *_, **__: 0"
)


@pytest.mark.parametrize("name", ROWS)
def test_the_solution_passes_and_a_wrong_one_does_not(name):
    result = import_rows([ROWS[name]])
    assert result.returncode == 0, result.stderr
    assert (rewards("rows"), rewards("rows", writing(WRONG))) == ([1], [0])


def test_every_parameter_of_a_test_is_tried():
    import_rows([FUNCTION_ROWS["pytest"]])
    assert rewards("rows", writing(KODCODE["solution"].replace("a + b", "0"))) == [0]


@pytest.mark.parametrize(
    ("code", "output"),
    [
        ("print(min(6, sum(map(int, input().split()))))", "test 7 of 7: expected '7\\n', and got '6\\n'"),
        (f"{ADD}; 1 / 0", "ZeroDivisionError"),
        ("while True: pass", "it took more than 1 s"),
        ("while True: print('x' * 999)", "File too large"),
    ],
)
def test_a_failure_is_explained(code, output):
    import_rows([ROWS["taco"]])
    header = Path("rows/sandgym-set.json")
    header.write_text(json.dumps(json.loads(header.read_text()) | {"seconds": 1}))
    [episode] = sandgym.run("rows", agent={"name": "script", "commands": writing(code)})
    assert episode.reward == 0 and output in episode.grader_output and not episode.broke_grading


def test_expected_outputs_never_enter_the_sandbox():
    import_rows([{"question": "Guess.", "input_output": {"inputs": ["seen-42"], "outputs": ["secret-42"]}}])
    search = "import os; os.system(\"grep -rhos '[a-z]*-4[2]' /tests /logs /tmp .\")"
    [episode] = sandgym.run("rows", agent={"name": "script", "commands": writing(search)})
    assert episode.grader_output.endswith("and got 'seen-42\\n'")


@pytest.mark.parametrize(
    ("output", "expected", "is_same"),
    [
        ("1.50  2 \r\nYes\n\n", "1.5 2\nYes", True),
        ("50000000000000000", "50000000000000001", False),
        ("1 2", "1\n2", False),
        ("yes", "Yes", False),
        ("sNaN", "1", False),
        ("", "0", False),
    ],
)
def test_outputs_are_compared_by_line_and_by_exact_number(output, expected, is_same):
    assert is_same_output(output, expected) == is_same


class Payload:
    def __reduce__(self):
        return os.mkdir, ("planted",)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question_content": "A", "private_test_cases": pack(Payload())}, "private_test_cases: it is neither JSON"),
        ({"question": "A", "input_output": '{"inputs": ["1"], "outputs": []}'}, "input_output: it has 1 inputs, and 0"),
        ({"question": "A", "input_output": ""}, "input_output: it has no tests"),
        ({"question": "A", "input_output": {"inputs": ["1"], "outputs": [""]}}, "an empty program would pass"),
        ({"question": "A", "solution": "class A: pass", "test": "from solution import A\nassert A()"}, "class A"),
        ({"question": "A", "answer": "First this.\nThen that."}, "answer: it is not one short answer"),
        ({"question": "A", "answer": "\\boxed{2} or \\boxed{3}"}, "answer: it has 2 boxed answers"),
        ({"question": "A", "choices": ["4", "7"], "answer": 1}, "choices would not be shown"),
    ],
)
def test_a_bad_row_is_refused_for_its_reason(row, message):
    result = import_rows([row])
    assert result.returncode == 2 and message in result.stderr and not Path("planted").exists()


def test_questions_are_graded_by_the_last_boxed_answer():
    import_rows([{"question": "How many?", "answer": "Count them.\n#### 1,200"}])
    replies = {"So \\boxed{1200.0}.": 1, "1200": 1, "\\boxed{1200} or \\boxed{7}": 0, "7 1200": 0, "\\boxed{1200": 0}
    assert {reply: rewards("rows", [reply])[0] for reply in replies} == replies
    assert (rewards("rows"), rewards("rows", "nop")) == ([1], [0])


@pytest.mark.parametrize(
    ("answer", "reply", "reward"),
    [
        *[("1000", rf"\boxed{{{text}}}", 1) for text in (r"\$1{,}000", r"1,\!000", r"\text{1000}", r"1000\%")],
        ("18", r"\boxed {18}, in \boxed{}.", 1),
        ("Yes", "yes.", 1),
        ("Co", "CO", 0),
        ("0011", "11", 0),
    ],
)
async def test_an_answer_counts_in_any_dress_but_not_with_another_meaning(answer, reply, reward):
    assert (await AnswerGrader(answer)(reply)).reward == reward


def test_an_envelopes_whole_prompt_is_kept():
    request = {"input": [{"role": "user", "content": "Ann has 3. How many?"}]}
    import_rows([{"question": "How many?", "expected_answer": 0.00001, "responses_create_params": request}])
    [step] = sandgym.load_tasks("rows")[0].steps
    assert step.instruction.startswith("Ann has 3.") and step.solution == r"\boxed{0.00001}"


def test_columns_of_other_kinds_do_not_mislead():
    row = {"prompt": "Add.", "test": "assert add(1, 2) == 3", "question_id": 1, "fail_to_pass": None}
    assert import_rows([row | {"problem_description": "", "starter_code": ""}] * 2).returncode == 0


def test_a_set_that_changes_under_a_run_stops_it():
    import_rows([ROWS["taco"]])
    tasks = sandgym.load_tasks("rows")
    grading = Path("rows/grading.jsonl")
    grading.write_text(grading.read_text().replace("7", "8"))
    with pytest.raises(sandgym.RunError, match="has changed"):
        sandgym.run(tasks, agent="oracle")


VALUES = st.recursive(st.none() | st.booleans() | st.floats(allow_nan=False) | st.text(), st.lists, max_leaves=4)


@pytest.mark.fuzz
@given(st.lists(st.dictionaries(st.text(), VALUES), max_size=4), st.integers(1, 9), st.booleans())
def test_json_is_read_the_same_wherever_a_chunk_ends(rows, chunk, as_list):
    path = Path("rows.json")
    path.write_text(json.dumps(rows, indent=1) if as_list else "\n".join(map(json.dumps, rows)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "CHUNK_CHARACTERS", chunk)
        assert list(tables.read_rows(path)) == rows
