"""`sandgym compare`."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy
import pytest
from helpers import cli_in_process, make_step, write_task
from letters import tiny_config
from recorded import HOSTILE, write_run_folder

import sandgym
from sandgym import Episode, Task
from sandgym.runs.analysis.intervals import PairedTask, SolveCount, paired_interval

pytestmark = pytest.mark.usefixtures("own_cache")


def write_run(name, rewards_by_task, checksum="", **settings):
    episodes = [
        Episode(
            id=f"{task}-{member}",
            task=task,
            task_checksum=checksum,
            kind=task[0],
            group=task,
            split="eval",
            draw=0,
            step=0,
            outcome="aborted" if reward is None else "ok",
            reason="",
            reward=reward,
        )
        for task, rewards in rewards_by_task.items()
        for member, reward in enumerate(rewards)
    ]
    write_run_folder(Path(name), episodes, **settings)


def compare(a="a", b="b"):
    return json.loads(cli_in_process("compare", a, b, "--json").stdout)


def test_tasks_count_alike_and_aborted_and_unpaired_ones_not_at_all():
    write_run("a", {"x1": [0, 0, 0, 1], "x2": [1], "y1": [1, None], "y2": [None], "z": [0]}, limits={"turns": 3})
    write_run("b", {"x1": [1, 1], "x2": [1, 1], "y1": [0.9, 0], "y2": [1], "w": [1], "v": [1]})
    result = compare()
    assert [result[key] for key in ("tasks", "a", "b", "difference")] == pytest.approx([3, 0.75, 2 / 3, -1 / 12])
    assert result["low"] < result["difference"] < result["high"]
    assert {kind: row["difference"] for kind, row in result["kinds"].items()} == {"x": 0.375, "y": -1}
    assert [[row["task"] for row in result[side]] for side in ("gained", "lost")] == [["x1"], ["y1"]]
    text = cli_in_process("compare", "a", "b").stdout
    for note in ("only A has 1 task (z)", "only B has 2 tasks", "2 of A's episodes aborted", "limits.turns differs: 3"):
        assert note in text and note in " ".join(result["notes"])
    assert "Neither is shown to be better" in text and "x1: 1 of 4 in A, 2 of 2 in B" in text


def test_a_changed_task_is_named_and_its_name_stays_text():
    write_run("a", {HOSTILE: [0]}, checksum="old")
    write_run("b", {HOSTILE: [1]}, checksum="new")
    text = cli_in_process("compare", "a", "b").stdout
    assert "but not the instructions" in text and "\x1b" not in text and "[bold red]rich[/] :smile:" in text


def test_an_edited_task_folder_is_named_and_a_moved_one_is_not(tmp_path):
    task = write_task(tmp_path / "first/t", data="1")
    sandgym.run(task, agent="nop", out="a")
    sandgym.run(shutil.copytree(task, tmp_path / "second/t"), agent="nop", out="moved")
    assert compare("a", "moved")["notes"] == []
    (task / "tests/test.sh").write_text("echo 1 >/logs/verifier/reward.txt")
    sandgym.run(task, agent="nop", out="b")
    assert "not the instructions, files or tests" in compare()["notes"][0]


def test_what_cannot_be_compared_is_refused():
    write_run("a", {"x": [1]})
    write_run("b", {"y": [1]})
    for other, message in (("b", "no task was graded in both"), ("c", "not a run folder"), ("a@1", "has no step 1")):
        result = cli_in_process("compare", "a", other)
        assert result.returncode == 2 and message in result.stderr


def test_real_runs_with_the_same_settings_get_no_note():
    tasks = [
        Task(id=f"t{n}", steps=(replace(make_step(), solution="touch done"),), files={"n": str(n)}) for n in range(8)
    ]
    sandgym.run(tasks, agent={"name": "script", "commands": ["grep -q '[01]' n && touch done"]}, per_task=2, out="a")
    sandgym.run(tasks, agent="oracle", out="b")
    result = compare()
    assert (result["tasks"], result["a"], result["b"], result["verdict"]) == (8, 0.25, 1, "B is better")
    assert result["notes"] == ['agent.name differs: "script" in A, and "oracle" in B']
    assert compare("b", "b")["notes"] == [] and compare("b", "a")["high"] == -result["low"]


@pytest.mark.slow
def test_a_training_run_is_taken_at_an_evaluation(tiny_folder):
    lines = sandgym.train(tiny_config(tiny_folder, steps=6, eval={"count": 12}), out="run").metrics()
    result = compare("run@0", "run")
    assert (result["tasks"], result["a"], result["b"]) == (12, lines[0]["eval_success"], lines[-1]["eval_success"])
    assert "evaluated at steps 0, 6, and not 3" in cli_in_process("compare", "run@3", "run").stderr
    sandgym.train(tiny_config(tiny_folder, steps=1, eval={"temperature": 0}), out="greedy")
    assert "The temperature differs: 1.0 in A, and 0.0 in B" in compare("run", "greedy")["notes"]


def draw_pass_rates(rng, count, mean_logit, gain):
    """Tasks differ in difficulty, and in how much the second model gains on them."""
    logits = rng.normal(mean_logit, 2, count)
    return 1 / (1 + numpy.exp(-logits)), 1 / (1 + numpy.exp(-logits - gain - rng.normal(0, 1, count)))


@pytest.mark.parametrize(
    ("tasks", "episodes", "ids_per_task", "mean_logit", "gain"),
    [(10, 4, 1, 0, 0.5), (30, 8, 1, 0, 0), (30, 1, 1, 0, 1), (100, 4, 1, -3, 1), (30, 16, 1, -1, 4), (20, 2, 3, 0, 1)],
)
@pytest.mark.slow
def test_the_interval_holds_the_true_difference_95_times_in_100(tasks, episodes, ids_per_task, mean_logit, gain):
    rng = numpy.random.default_rng(0)
    a, b = draw_pass_rates(rng, 10**6, mean_logit, gain)
    truth = (b - a).mean()
    held = 0
    for _ in range(2000):
        rates = draw_pass_rates(rng, tasks, mean_logit, gain)
        a, b = (rng.binomial(episodes, rate.repeat(ids_per_task)).tolist() for rate in rates)
        pairs = [
            PairedTask(str(n), "", str(n // ids_per_task), SolveCount(a[n], episodes), SolveCount(b[n], episodes))
            for n in range(len(a))
        ]
        low, high = paired_interval(pairs)
        held += low <= truth <= high
    print(f"held {held / 20}%")
    assert 0.935 < held / 2000 < 0.97


def test_little_evidence_gives_a_wide_interval():
    def interval(count, a, b):
        return paired_interval([PairedTask(str(n), "", str(n), a, b) for n in range(count)])

    assert (
        interval(2, SolveCount(0, 1), SolveCount(1, 1))[0]
        < 0
        < interval(10, SolveCount(0, 1), SolveCount(1, 1))[0]
        < 0.8
    )
    assert interval(10, SolveCount(8, 8), SolveCount(8, 8)) == pytest.approx((-0.238, 0.238), abs=1e-3)
    # Newcombe's first example, in "Interval estimation for the difference between independent proportions".
    assert interval(1, SolveCount(48, 80), SolveCount(56, 70)) == pytest.approx((0.0524, 0.3339), abs=1e-4)
