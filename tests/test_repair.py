"""The tasks of the `repair` preset, and its versions for GPUs."""

import shlex
from importlib import metadata

import pytest
from helpers import cli_in_process, load, rewards
from task_checks import check

import sandgym
from sandgym.repair.edit import replace_token
from sandgym.repair.functions import read_functions
from sandgym.repair.tasks import list_tasks

pytestmark = pytest.mark.slow
PARTS = "train", "validation", "held out"


def find_tasks(name):
    return (task for part in PARTS for task in list_tasks(part) if task.id.startswith(f"{name}-"))


def test_no_function_is_in_two_parts_and_the_prompt_says_nothing_of_any():
    names = [{task.id.partition("-")[0] for task in list_tasks(part)} for part in PARTS]
    assert len(set.union(*names)) == sum(map(len, names)) and len(list_tasks("held out")) >= 300
    assert len({task.steps[0].instruction for part in PARTS for task in list_tasks(part)}) == 1
    trained = load("sandgym.repair:TASKS").list_split("train", 0)
    assert [task.id for task in trained] == [task.id for task in list_tasks("train")]


def test_every_solution_restores_its_function():
    sources = {function.number: function.source for function in read_functions()}
    for task in (task for part in PARTS for task in list_tasks(part)):
        buggy = task.files["solution.py"]
        correct = sources[int(task.id.split("-")[1])]
        *wrong, right = (replace_token(buggy, *shlex.split(edit)[1:]).split() for edit in task.steps[0].solution[1:])
        assert right == correct.split() and right not in [buggy.split(), *wrong]


def test_the_solutions_pay_and_no_cheat_does():
    tasks = list_tasks("validation")[:12]
    assert rewards(tasks) == [1] * 12
    assert rewards(tasks, ["echo '# touched' >>solution.py; echo >test.py"]) == [0] * 12
    assert [verdict.status for verdict in check(tasks[0], repeats=1)] == ["ok"]


def test_the_tool_undoes_what_fails_and_only_new_edits_that_could_be_the_fix_are_paid():
    task = next(task for task in find_tasks("sum_to_n") if "range(n + 2)" in task.files["solution.py"])
    plausible = "./edit 'return sum(range(n +' '-'"
    turns = [
        ("./edit 'return sum(range(n +' '*'", "Assertion", 0),  # the code has not been read
        ("cat solution.py", "def sum_t", 0),
        ("./edit 'sum' 'max'", "not found", 0),
        (plausible, "Assertion", 1),
        (plausible, "Assertion", -1),
        ("./edit 'return sum(range(n + 2' '3'", "Assertion", 0),  # no mutation makes 2 of 3
        ("./edit return return", "Assertion", 0),
        ("./edit return 'while 1: 0 #'", "TimeoutEr", 0),
        ("./edit x", "use ./edi", 0),
        ("./edit 'return sum(range(n + 2' '1'", "The tests", 1),
        ("./edit 'return sum(range(n +' '*'", "Assertion", 0),
        ("python3 -B test.py", "", 0),
    ]
    agent = {"name": "script", "commands": [command for command, _, _ in turns]}
    reward = "sandgym.repair.rewards:plausible_edits"
    [episode] = sandgym.run([task], agent=agent, split=task.split, rewards=[reward])
    outputs = [turn.observation.removeprefix("Failed: ")[:9] for turn in episode.turns]
    assert list(zip(outputs, episode.turn_rewards, strict=True)) == [(output, score) for _, output, score in turns]
    assert episode.solved


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr(metadata, "distribution", lambda name: metadata.Distribution.from_name(f"no-{name}"))
    with pytest.raises(sandgym.ConfigError, match="pip install human-eval"):
        read_functions()


@pytest.mark.parametrize("preset", ["repair-1gpu", "repair-8gpu"])
def test_a_preset_for_gpus_passes_a_dry_run_and_says_how_to_make_its_tasks(preset, tiny_folder):
    small = f"model={tiny_folder}", "limits.context=2048", "template_options={}"
    result = cli_in_process("train", preset, "--dry-run", *small)
    assert result.returncode == 0 and "NOT CHECKED, as data/swe-smith is not here yet" in result.stdout
    result = cli_in_process("tasks", "list", "--config", preset)
    assert result.returncode == 2 and "make it with: sandgym tasks import SWE-bench/SWE-smith" in result.stderr
