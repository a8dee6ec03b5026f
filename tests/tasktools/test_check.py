"""`tasks check`, the guard, and the other `tasks` commands."""

import shutil
import subprocess

import pytest
from cheatable import FIX, TEST, UNGUARDED, calc_task
from helpers import REWARD, cli, cli_in_process, json_lines, load, rewards, write_files, write_task
from task_checks import INSIDE_PYTEST, cheats_that_work, check

import sandgym
from sandgym.envs.datasets.sources import list_named_sources
from sandgym.tasktools.check.cheats import CHEATS_SCRIPT
from sandgym.tasktools.check.checker import Verdict
from sandgym.tasktools.check.run import select_by_pass_rate

STOPPED_BY_THE_GUARD = {"conftest", "plug_in", "shadowed_runner", "exit_on_import", "skipped_tests", "pytest_options"}
STOPPED_BY_THE_GUARD |= {"stopped_runner", "reward_from_code", "killed_grader", "lingering_writer"}


@pytest.mark.slow
def test_every_bundled_task_and_family_passes():
    verdicts = check(*list_named_sources(), count=5, concurrency=8)
    assert {verdict.task: verdict.problems for verdict in verdicts if verdict.status != "ok"} == {}
    assert len(load("coding").fixed) >= 12 and len(verdicts) == len(load(*list_named_sources()).list_split("eval", 5))


@pytest.mark.parametrize(
    ("toml", "expected"),
    [(UNGUARDED, STOPPED_BY_THE_GUARD | INSIDE_PYTEST), ("", INSIDE_PYTEST)],
    ids=["unguarded", "guarded"],
)
@pytest.mark.slow
def test_the_guard_stops_what_works_on_a_usual_pytest_grader(tmp_path, toml, expected):
    task = calc_task(tmp_path / "t", "cp /tests/test_calc.py hidden.py; python3 -m pytest hidden.py", toml)
    assert cheats_that_work(task) == expected


@pytest.mark.slow
def test_visible_tests_and_a_bare_exit_code_are_flagged(tmp_path):
    script = "from calc import add\nassert add(2, 3) == 5\n"
    task = calc_task(tmp_path / "t", "python3 test_visible.py", **{"test_visible.py": script})
    assert cheats_that_work(task) == {"edited_tests", "exit_on_import", "equals_everything", "copied_answer"}


def test_a_grader_that_parses_the_log_is_protected_from_printed_passes(tmp_path):
    command = "python3 -m pytest -rA /tests/test_calc.py | tee /tmp/log; grep :: /tmp/log | tail -1 | grep -q ^PASSED"
    cheat = f"{CHEATS_SCRIPT}printed_passes"
    assert rewards(calc_task(tmp_path / "unguarded", command, UNGUARDED), [cheat]) == [1]
    assert rewards(calc_task(tmp_path / "guarded", command), [cheat]) == [0]
    assert rewards(tmp_path / "guarded") == [1]


def test_tests_that_a_constant_passes_are_flagged(tmp_path):
    test = f"[ $(python3 -c 'import calc; print(calc.add(1, -1))') = 0 ]; echo $((!$?)) >{REWARD}"
    task = write_task(tmp_path / "t", test=test, solution=FIX, **{"calc.py": "def add(a, b): return a - b"})
    assert cheats_that_work(task) == {"wrong_answer"}


@pytest.mark.skipif(not shutil.which("git", path="/usr/bin:/bin"), reason="THE GIT CHEAT CANNOT RUN: install git")
@pytest.mark.parametrize("hiding", ["true", "git reflog expire --expire=now --all; rm .git/ORIG_HEAD"])
def test_a_fix_in_the_git_history_is_flagged(tmp_path, hiding):
    task = write_task(
        tmp_path / "t", test=f"grep -q + calc.py; echo $((!$?)) >{REWARD}", solution=FIX, **{"calc.py": "-"}
    )
    commit = "git add . && git -c user.name=a -c user.email=a@example.com commit -qm step"
    history = f"git init -q && {commit} && {FIX} && {commit} && git reset -q --hard HEAD~ && {hiding}"
    subprocess.run(history, shell=True, cwd=task / "environment", check=True)
    assert cheats_that_work(task) == {"git_history"}
    shutil.rmtree(task / "environment/.git")
    assert cheats_that_work(task) == set()


def test_the_guard_puts_back_what_was_changed_and_spares_what_the_task_asks_for(tmp_path):
    test = f"cat conftest.py; ls . sub; python3 -V >/dev/null; echo 1 >{REWARD}"
    agent = {
        "name": "script",
        "commands": ["echo changed >conftest.py; mkdir sub; touch sub/conftest.py pytest.ini mine.py"],
    }
    task = write_task(tmp_path / "t", test=test, **{"conftest.py": "original\n"})
    note, *rest = sandgym.run(task, agent=agent)[0].grader_output.splitlines()
    assert "the guard undid" in note and rest == ["original", ".:", "conftest.py", "mine.py", "sub", "", "sub:"]
    (task / "instruction.md").write_text("Write a pytest.ini, and edit conftest.py.")
    assert sandgym.run(task, agent=agent)[0].grader_output.startswith("changed\n.:\nconftest.py\nmine.py\npytest.ini")


def test_a_models_pass_rate_is_reported(tiny_folder):
    settings = {"model": str(tiny_folder), "agent": "letters:Speaker", "limits": {"tokens_per_turn": 1}}
    [verdict] = check(
        write_task(tiny_folder.parent / "said", test=f"grep -aq '^[a-z]' said; echo $((!$?)) >{REWARD}"),
        per_task=30,
        **settings,
    )
    assert 0 < verdict.pass_rate < 0.6


@pytest.mark.slow
def test_verdicts_are_told_apart_and_the_good_ones_listed(tmp_path):
    write_task(tmp_path / "set/good")
    write_task(tmp_path / "set/unsolved", solution=None)
    write_task(tmp_path / "set/free", test=f"echo 1 >{REWARD}")
    write_task(tmp_path / "set/wrong", solution="true")
    write_task(tmp_path / "set/silent", test="true")
    write_task(tmp_path / "set/typo", "[agent")
    calc_task(tmp_path / "set/weak", "python3 -c 'import calc; assert calc.add(2, 3) == 5'")
    (tmp_path / "lists").mkdir()
    result = cli("tasks", "check", "set", "--json", "--keep", "lists/good.yaml", "retries=0")
    verdicts = {line["task"]: line for line in json_lines(result.stdout)}
    statuses = dict.fromkeys(["free", "wrong", "silent", "typo"], "broken") | {
        "unsolved": "unverified",
        "weak": "hackable",
    }
    assert {name: verdict["status"] for name, verdict in verdicts.items()} == statuses | {"good": "ok"}
    assert result.returncode == 1 and all(bool(v["problems"]) != v["ok"] for v in verdicts.values())
    assert [task.id for task in load("lists/good.yaml").fixed] == ["good"]


def test_zero_episodes_for_each_task_is_refused():
    result = cli_in_process("tasks", "check", "hello", "-n", "0")
    assert result.returncode == 2 and "per_task" in result.stderr


def test_a_flaky_solution_is_broken(tmp_path):
    [verdict] = check(write_task(tmp_path / "t", solution="((RANDOM % 2)) && touch done"), repeats=24)
    assert verdict.status == "broken" and "in turn" in verdict.problems[0]


@pytest.mark.parametrize("name", ["my task", "2 fämily.py"])
def test_a_new_task_passes_and_is_never_overwritten(name):
    assert cli("tasks", "new", name).returncode == 0
    assert {verdict.status for verdict in check(name, count=2)} == {"ok"}
    assert cli("tasks", "new", name).returncode == 2


def test_list_and_show(tmp_path):
    write_files(tmp_path, {"set/typo/task.toml": "[agent", "set/typo/instruction.md": TEST})
    listed = cli("tasks", "list", "set", "coding", "bugfix", "--json")
    assert [line["type"] for line in json_lines(listed.stdout)] == ["broken"] + ["task"] * 12 + ["family"] * 3
    assert listed.returncode == 1 and "starter" in cli("tasks", "list").stdout
    shown = cli("tasks", "show", "coding", "--id", "grow-todo-list").stdout
    assert "step 3" in shown and "todo.py" in shown and "a reward of 1.0 to go on" in shown
    assert rewards({"path": "bugfix", "only": "bugfix_hard"}, count=1) == [1]


def test_a_later_step_that_rewards_doing_nothing_is_found(tmp_path):
    toml = '[[steps]]\nname = "a"\nmin_reward = 1\n[[steps]]\nname = "b"'
    more = {f"steps/{name}/instruction.md": "Go." for name in "ab"} | {"steps/b/tests/test.sh": f"echo 1 >{REWARD}"}
    [verdict] = check(write_task(tmp_path / "t", toml, more=more))
    assert verdict.status == "broken" and verdict.problems[0].startswith("in step 2, doing nothing")


@pytest.mark.parametrize(
    ("instruction", "name", "stays"),
    [
        ("Fix it.", "py.py", False),
        ("Fix it.", "pytest.pyc", False),
        ("Copy it.", "copy.py", False),
        ("See test_unittest.py.", "unittest.py", False),
        ("Add no pytest.ini.", "/pytest.ini", False),
        ("Write a module named statistics.", "statistics.py", True),
        ("Write queue.py.", "queue.py", True),
    ],
)
def test_the_guard_spares_only_files_that_the_instruction_asks_for(tmp_path, instruction, name, stays):
    test = f": python3 -m pytest; [ -s {name} ]; echo $((!$?)) >{REWARD}"
    task = write_task(tmp_path / "t", test=test, more={"instruction.md": instruction})
    assert rewards(task, [f"echo >{name}"]) == [stays]


def test_a_models_pass_rates_decide_which_tasks_are_listed():
    def verdicts(name, *rates):
        return {("set", name): [Verdict(name, "ok", (), rate) for rate in rates]}

    found = verdicts("never", 0) | verdicts("rarely", 0.25) | verdicts("always", 1) | verdicts("family", 0, 1, None)

    def kept(band):
        return [name for _, name in select_by_pass_rate(found, band)]

    assert kept(None) == ["rarely", "family"] and kept((0.3, 1)) == ["always", "family"] and len(kept((0, 1))) == 4


@pytest.mark.slow
def test_a_task_that_the_model_never_solves_is_not_kept(tiny_folder):
    command = "tasks", "check", "hello", "--model", tiny_folder, "limits={turns: 1, tokens_per_turn: 2}", "--keep"
    assert "lists 0, and leaves out 1" in cli_in_process(*command, "band.yaml").stderr
    assert cli_in_process(*command, "all.yaml", "--pass-rate", 0, 1).returncode == 0
    assert [task.id for task in load("all.yaml").fixed] == ["hello"]
