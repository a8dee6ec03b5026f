"""Each finding, on a small real run that has its fault."""

import json
import re
from dataclasses import replace

import pytest
from helpers import SMOL, cli_in_process, make_step, make_task, write_files
from judge_server import JudgeServer
from letters import Speaker, tiny_config

import sandgym
from sandgym import Task
from sandgym.loops.config import load_config
from sandgym.loops.resume import list_settings
from sandgym.policy.engines.embedded.engine import EmbeddedEngine

pytestmark = pytest.mark.usefixtures("own_cache")


def paying(pays):
    """Make 16 tasks, of which number n pays `pays(n, what the model said)`."""

    def make(number):
        async def grade(shell):
            return pays(number, await shell.download("said"))

        return Task(id=f"t{number}", steps=(make_step(grade),), files={"number": str(number)})

    return [make(number) for number in range(16)]


def check_findings(run):
    """Return the findings by name, once each is seen to have a figure, real episodes and real keys."""
    findings = sandgym.diagnose(run)
    ids = {episode.id for episode in sandgym.RunFolder.open(getattr(run, "path", run)).episodes()}
    config = load_config("demo", {})
    keys = {*type(config).model_fields, *list_settings(config), "eval.tasks", "coplayers.engine"}
    for finding in findings:
        assert re.search(r"\d", finding.figure) and finding.examples and ids.issuperset(finding.examples)
        assert keys.issuperset(finding.keys) and all(f"`{key}`" in finding.advice for key in finding.keys)
    return {finding.name: finding for finding in findings}


def diagnose(run):
    """Return the findings that do not depend on the machine's speed: on a busy one, any learner may wait."""
    return {name: finding for name, finding in check_findings(run).items() if name != "waiting"}


def train_and_diagnose(folder, **changes):
    """The tiny model's replies are all cut off, after their one token, so that finding is left out."""
    findings = diagnose(sandgym.train(tiny_config(folder, **{"eval": {"enabled": False}} | changes), out="run"))
    findings.pop("cut_off", None)
    return findings


def read_examples(finding):
    return [episode for episode in sandgym.RunFolder.open("run").episodes() if episode.id in finding.examples]


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"algorithm": "ppo"}, {"dtype": "bfloat16", "max_staleness": 1}])
def test_a_run_that_learns_gets_none(tiny_folder, changes):
    run = sandgym.train(tiny_config(tiny_folder, steps=12, groups_per_step=2, eval={"count": 20}, **changes))
    assert run.metrics()[-1]["eval_success"] > 0.8 and diagnose(run) == {}


@pytest.mark.slow
def test_train_ends_with_the_diagnosis_of_cut_replies_and_tasks_that_are_too_hard(tiny_folder, tmp_path):
    config = tiny_config(tiny_folder, tasks="hello", agent="bash", group_size=2, steps=2, eval={"enabled": False})
    write_files(tmp_path, {"config.yaml": json.dumps(config | {"limits": {"turns": 1, "tokens_per_turn": 2}})})
    output = cli_in_process("train", "config.yaml", "--out", "run").stdout
    findings = diagnose("run")
    assert list(findings) == ["cut_off", "equal_rewards"]
    assert "4 of 4 episodes (100%)" in findings["cut_off"].figure and "which is 2" in findings["cut_off"].advice
    assert "2 of 2 groups" in findings["equal_rewards"].figure and "sft_steps" in findings["equal_rewards"].keys
    for text in (output, cli_in_process("diagnose", "run").stdout):
        assert all(str(finding) in text for finding in findings.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pays", "algorithm", "key"),
    [
        (lambda *_: 1, "grpo", "curriculum"),
        (lambda number, _: number % 2, "grpo", "sampling.temperature"),
        (lambda *_: 0, "ppo", "sft_steps"),
    ],
    ids=["too easy", "either", "ppo"],
)
def test_equal_rewards(tiny_folder, pays, algorithm, key):
    settings = {"steps": 3, "groups_per_step": 4, "group_size": 2}
    findings = train_and_diagnose(tiny_folder, tasks=paying(pays), algorithm=algorithm, **settings)
    assert list(findings) == ["equal_rewards"] and key in findings["equal_rewards"].keys


@pytest.mark.slow
def test_replies_with_no_command():
    step = replace(make_step(), instruction="What is the capital of France?")
    settings = {"agent": {"name": "bash", "system": ""}, "limits": {"turns": 1, "tokens_per_turn": 40}}
    sandgym.run([Task(steps=(step,))], model=SMOL, per_task=4, sampling={"temperature": 0.2}, out="run", **settings)
    assert "of 4 episodes" in diagnose("run")["no_command"].figure


@pytest.mark.slow
def test_collapsing_entropy(tiny_folder):
    """Partial credit ranks the letters, so the policy settles on one, and never finds the digit that solves a task."""
    tasks = paying(lambda _, said: 1 if said == b"7" else said.isalpha() * said[0] / 128)
    findings = train_and_diagnose(tiny_folder, tasks=tasks, steps=12, groups_per_step=2, learner={"lr": 0.1})
    assert "entropy_collapse" in findings and set(findings) <= {"entropy_collapse", "equal_rewards", "shaped_reward"}


@pytest.mark.slow
def test_a_drifting_logprob_gap(tiny_folder, monkeypatch):
    generate = EmbeddedEngine.generate
    lines = []

    async def generate_ever_hotter(engine, request):
        return await generate(engine, replace(request, temperature=request.temperature * (1 + 0.002 * len(lines) ** 2)))

    monkeypatch.setattr(EmbeddedEngine, "generate", generate_ever_hotter)
    settings = {
        "steps": 9,
        "max_logprob_gap": 0.5,
        "learner": {"lr": 1e-4},
        "callbacks": lambda line: lines.append(line),
    }
    assert list(train_and_diagnose(tiny_folder, **settings)) == ["logprob_drift"]


def test_aborts_by_cause():
    def grade(shell):
        raise sandgym.EpisodeAborted("the grader's database is down")

    judge = JudgeServer({"tidy": 1})
    judge.next_faults = ["failing"] * 3
    rewards = [judge.config(criteria=[{"name": "tidy", "description": "It is tidy."}], retries=0)]
    tasks = [make_task(), replace(make_task(grade), id="other")]
    try:
        sandgym.run(tasks, agent="nop", per_task=4, rewards=rewards, retries=0, out="run")
    finally:
        judge.close()
    grader, judged = sandgym.diagnose("run")
    assert grader.figure.startswith("4 of 8 (50.0%)") and "limits.grader_seconds" in grader.keys
    assert judged.figure.startswith("3 of 8") and "rewards" in judged.keys
    assert [episode.outcome for episode in read_examples(diagnose("run")["aborts"])] == ["aborted"] * 3


def test_tampering_and_broken_grading():
    task = make_task("[ -e wrecked ] || python3 -c 'print(0)' >/logs/verifier/reward.txt")
    for command, name in (("touch conftest.py", "tampering"), ("touch wrecked", "broke_grading")):
        sandgym.run([task], agent={"name": "script", "commands": [command]}, out=name)
        assert list(diagnose(name)) == [name]


def says_a_letter(episode):
    return episode.trajectory.segments[-1].text.isascii() and episode.trajectory.segments[-1].text.isalpha()


@pytest.mark.slow
def test_a_shaped_reward_that_rises_alone(tiny_folder):
    settings = {"rewards": [says_a_letter], "drop_groups_by": "reward", "steps": 8, "groups_per_step": 2}
    findings = train_and_diagnose(tiny_folder, tasks=paying(lambda *_: 0), **settings)
    assert "says_a_letter changed most" in findings["shaped_reward"].figure


@pytest.mark.slow
def test_training_that_gains_while_held_out_tasks_do_not(tiny_folder):
    tasks = paying(lambda number, said: said.isalpha() if number < 4 else said.isdigit())
    tasks = [replace(task, split="train" if number < 4 else "eval") for number, task in enumerate(tasks)]
    findings = train_and_diagnose(tiny_folder, tasks=tasks, steps=9, groups_per_step=2, eval={})
    assert list(findings) == ["overfitting"]
    assert {episode.split for episode in read_examples(findings["overfitting"])} == {"eval"}


class Sleeper(Speaker):
    async def run(self, env, chat):
        await super().run(env, chat)
        await env.step("sleep 6")


@pytest.mark.slow
def test_a_learner_that_mostly_waits(tiny_folder):
    run = sandgym.train(tiny_config(tiny_folder, agent=Sleeper, steps=2, group_size=24, eval={"enabled": False}))
    findings = check_findings(run)
    findings.pop("cut_off", None)
    assert list(findings) == ["waiting"] and "of their time in commands" in findings["waiting"].figure

    half_waiting = [line | {"seconds": 2 * line.get("rollout_seconds", 0)} for line in run.metrics()]
    write_files(run.path, {"metrics.jsonl": "".join(json.dumps(line) + "\n" for line in half_waiting)})
    assert "waiting" not in check_findings(run)


@pytest.mark.slow
def test_a_run_that_stops_with_an_error_is_diagnosed_too(tiny_folder, tmp_path):
    config = tiny_config(tiny_folder, limits={"context": 8}, retries=0, max_aborts=2)
    write_files(tmp_path, {"config.yaml": json.dumps(config)})
    result = cli_in_process("train", "config.yaml")
    assert result.returncode == 1 and "Raise `limits.context`" in result.stdout
