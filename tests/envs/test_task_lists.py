"""Lists of tasks, tasks that only want an answer, and how many tasks a run plays and counts."""

from dataclasses import replace
from pathlib import Path

import gymnasium
import pytest
import yaml
from helpers import cli_in_process, load, make_step, play, rewards, scripted_policy
from repositories import import_rows
from task_checks import check

import sandgym
from sandgym import ConfigError, Step, Task
from sandgym.agents.bash import BashAgent
from sandgym.runs.summary import EpisodeStats, compute_eval_metrics, wilson_interval

LIST_FILE = """
from sandgym import Step, Task

TASKS = [
    Task(id=f"q{n}", answer_only=True, split="train" if n else "eval",
         steps=(Step(instruction=f"Say {n}.", solution=str(n), grader=lambda reply, n=n: reply == str(n)),))
    for n in range(4)
]
"""


def ask(number, **fields):
    step = Step(instruction=f"Say {number}.", solution=str(number), grader=lambda reply: reply == str(number))
    return Task(steps=(step,), answer_only=True, **fields)


def played(tasks, **settings):
    return [episode.task for episode in sandgym.run(tasks, agent="oracle", **settings)]


def test_a_list_runs_with_its_own_ids_and_splits():
    tasks = [ask(1, id="a", split="train"), ask(2, id="b", split="eval"), ask(3, id="c")]
    assert sorted(played(tasks)) == ["b", "c"]
    assert played(tasks, split="train") == ["a", "c"]
    assert played([tasks[1], "hello"]) == ["hello", "b"]
    assert played({"path": tasks, "only": "b"}) == ["b"]


def test_a_missing_id_does_not_depend_on_the_order():
    assert played([ask(1), ask(2)]) == played([ask(2), ask(1)])[::-1]
    with pytest.raises(ConfigError, match="more than one is named a"):
        played([ask(1, id="a"), ask(2, id="a")])


def test_a_run_on_objects_resumes_only_with_them():
    played([ask(1, id="a")], out="run")
    assert played([ask(1, id="a")], out="run", resume=True) == ["a"]
    with pytest.raises(ConfigError, match="objects in a Python program"):
        sandgym.run(config="run/config.yaml")


def test_a_file_of_tasks_is_checked_and_trained_on(tiny_folder):
    Path("questions.py").write_text(LIST_FILE)
    assert [verdict.status for verdict in check("questions.py")] == ["ok"] * 4
    settings = {"steps": 2, "sft_steps": 1, "groups_per_step": 2, "group_size": 2, "limits": {"tokens_per_turn": 4}}
    folder = sandgym.train(tasks="questions.py", model=str(tiny_folder), **settings)
    assert {(episode.split, episode.task == "q0") for episode in folder.episodes()} == {
        ("train", False),
        ("eval", True),
    }


def test_load_tasks_lets_a_grader_be_wrapped():
    [task] = sandgym.load_tasks("hello")
    changed = replace(task, steps=(replace(task.steps[0], grader=lambda shell: 0.25),))
    assert (rewards([task]), rewards([changed])) == ([1], [0.25])


async def test_an_answer_needs_no_sandbox_and_no_slot(tokenizer):
    policy = scripted_policy(tokenizer, ["<think>Not 8.</think> 7"])
    episode = await play(ask(7), BashAgent(), policy, provider=object(), slots=1)
    assert (episode.reward, episode.outcome, len(episode.trajectory.rows())) == (1, "ok", 1)
    assert [message.role for message in episode.transcript] == ["user", "assistant"]


def test_under_gymnasium_the_last_action_is_the_answer():
    with gymnasium.make("sandgym:Task-v0", task=[ask(7)]) as env:
        assert env.reset(seed=0)[0] == "Say 7."
        assert [env.step(action)[1] for action in ("8", "7", "submit")] == [0, 0, 1]


def test_an_answer_is_replayed():
    Path("questions.py").write_text(LIST_FILE)
    [episode] = sandgym.run("questions.py", agent={"name": "script", "commands": ["0"]}, out="run")
    result = cli_in_process("trace", "run", episode.id, "--replay")
    assert (episode.reward, result.returncode) == (1, 0), result.stdout + result.stderr


def test_a_list_is_found_by_its_import_path(monkeypatch):
    Path("listed_questions.py").write_text(LIST_FILE)
    monkeypatch.syspath_prepend(Path.cwd())
    assert played("listed_questions:TASKS") == ["q0"]


def test_an_answer_only_task_refuses_what_needs_a_sandbox():
    with pytest.raises(ValueError, match="takes no files"):
        ask(1, files={"a": "b"})


@pytest.mark.parametrize(("grader", "problem"), [(lambda reply: 1, "full marks"), (int, "gets no reward")])
def test_check_finds_a_grader_that_mishandles_a_non_answer(grader, problem):
    [verdict] = check(Task(answer_only=True, steps=(Step(instruction="Say 1.", solution="1", grader=grader),)))
    assert verdict.status == "broken" and problem in verdict.problems[0]


def test_intervals_count_distinct_tasks():
    @sandgym.family
    def forty_rows(draw):
        return ask(draw.rng.randrange(40))

    episodes = sandgym.run(forty_rows, agent="oracle", count=100)
    distinct = len({episode.instructions for episode in episodes})
    assert distinct < 20 and EpisodeStats(episodes).pass_at(1) == (1, *wilson_interval(distinct, distinct))
    assert compute_eval_metrics(episodes)["eval_kinds"]["forty_rows"]["distinct"] == distinct
    assert [task.split for task in sandgym.load_tasks(forty_rows, count=1)] == ["train", "eval"]


def test_count_caps_fixed_tasks_only_when_it_is_set():
    import_rows([{"question": f"Say {n}.", "answer": n} for n in range(20)])
    assert len(played("rows", out="all")) == 20
    assert cli_in_process("run", "rows", "count=16", "--agent", "oracle", "--out", "some").returncode == 0
    assert [len(sandgym.run(config=f"{name}/config.yaml")) for name in ("all", "some")] == [20, 16]
    assert set(played("rows", count=2)) < set(played("rows", count=3))

    older = yaml.safe_load(Path("some/config.yaml").read_text())  # as the first release wrote it
    del older["counts_set"]
    assert len(sandgym.run(config=older)) == 20


def test_a_sets_tasks_stay_on_disk():
    import_rows([{"question": "Say 1.", "answer": 1}])
    tasks = load("rows")
    Path("rows/tasks.jsonl").unlink()
    with pytest.raises(sandgym.RunError, match="must stay in place"):
        tasks.draw(0, seed=0)


def test_a_family_that_is_passed_is_the_one_used_though_a_later_one_has_its_name():
    def make(kind):
        @sandgym.family
        def twin(draw):
            return Task(kind=kind, steps=(make_step(),), files={"salt": str(draw.rng.random())})

        return twin

    first, second = make("first"), make("second")
    assert [sandgym.load_tasks(family, count=1)[0].kind for family in (first, second)] == ["first", "second"]
