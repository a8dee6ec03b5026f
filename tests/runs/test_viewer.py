"""The viewer's index and server. `test_viewer_page.py` has the browser."""

import json
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import block, cli_in_process, make_step, make_task, play, scripted_policy
from letters import tiny_config
from recorded import SOLVING_COMMANDS, mixed_run, record_episode, write_run_folder

import sandgym
from sandgym import BashAgent, ConfigError, Episode, Message, RunFolder, Task
from sandgym.records import BranchSpan
from sandgym.runs.folder import episode_to_json
from sandgym.runs.review import list_failing_tests
from sandgym.runs.viewer.api import ViewerApi
from sandgym.runs.viewer.entries import list_entries
from sandgym.runs.viewer.report import Report
from sandgym.runs.viewer.server import make_server
from sandgym.runs.viewer.task_trends import Visit, classify_trend

pytestmark = pytest.mark.usefixtures("own_cache")


def search_ids(api, **query):
    api.answer("runs", {})
    return sorted(row["id"] for row in api.answer("episodes", {"run": "run", **query})["rows"])


async def test_filters(tokenizer):
    await mixed_run(Path("run"), tokenizer)
    api = ViewerApi([Path("run")])
    assert search_ids(api, least="0.5", most="0.5") == search_ids(api, text="RICH[/] :") == ["twice-0"]
    assert search_ids(api, text="Tools-1") == search_ids(api, result="failed", text="tool") == ["tools-1"]
    assert search_ids(api, result="solved", task="HOR") == ["bash-0", "tools-0", "twice-0"]
    assert search_ids(api, task_id="tas") == search_ids(api, least="many") == []
    assert search_ids(api, outcome="aborted", task="TAS", to="0") == ["bash-2"]
    assert search_ids(api, **{"from": "1"}) == search_ids(api, text="%") == search_ids(api, task="' OR 1 --") == []
    advantages = [member["advantage"] for member in api.answer("group", {"run": "run", "id": "bash"})["members"]]
    assert advantages == [pytest.approx(0.707, abs=1e-3), pytest.approx(-0.707, abs=1e-3), None]


def write_branched_run(algorithm, advantage, split):
    """Write a training run by hand, with one group of two branches that have rewards 1 and 0."""
    Path("run").mkdir()
    Path("run/config.yaml").write_text(
        "format_version: 1\nmade_by: train\nmodel: null\nagent: {name: bash}\nsft_steps: 0\n"
        f"algorithm: {algorithm}\nloss:\n  advantage: {advantage}\n"
    )
    common = {"task": "t", "kind": "t", "group": "g", "split": split, "draw": 0, "step": 0, "outcome": "ok"}
    for name, reward in (("g-0", 1.0), ("g-1", 0.0)):
        episode = Episode(id=name, reward=reward, reason="", branch=(BranchSpan(name, 0),), **common)
        RunFolder.open("run").add_episode(episode)


def read_advantages():
    """Return the advantages that the viewer shows for that group's episodes, and for their branch spans."""
    members = ViewerApi([Path("run")]).answer("group", {"run": "run", "id": "g"})["members"]
    return [member["advantage"] for member in members], [member["branch"][0]["advantage"] for member in members]


@pytest.mark.parametrize(("estimator", "size"), [("grpo", 0.5), ("dr_grpo", 0.5), ("rloo", 1)])
def test_built_in_estimators_have_their_advantages_recomputed(estimator, size):
    write_branched_run("grpo", estimator, "train")
    assert read_advantages() == ([size, -size], [size, -size])


@pytest.mark.parametrize(
    ("algorithm", "estimator", "split"),
    [
        ("ppo", "grpo", "train"),
        ("users_code:Algorithm", "grpo", "train"),
        ("grpo", "users_code:estimate", "train"),
        ("grpo", "users_code:estimate", "eval"),
    ],
)
def test_other_estimators_show_no_advantages_and_are_never_imported(tmp_path, monkeypatch, algorithm, estimator, split):
    Path("users_code.py").write_text("open('imported', 'w').close()\nAlgorithm = estimate = None\n")
    monkeypatch.syspath_prepend(tmp_path)
    write_branched_run(algorithm, estimator, split)
    assert read_advantages() == ([None, None], [None, None])
    for command in ("view run --html report.html", "trace run", "export run --format atif --out atif"):
        assert cli_in_process(*command.split()).returncode == 0
    assert not Path("imported").exists() and "users_code" not in sys.modules


async def test_the_index_follows_growth_a_cut_line_damage_and_a_rewrite(tokenizer):
    episode = await record_episode(tokenizer, SOLVING_COMMANDS)
    folder = write_run_folder(Path("run"), [episode])
    line = episode_to_json(replace(episode, id="g-1"))
    api = ViewerApi([Path(".")])
    for text, names in ((f"nonsense\n{line[:99]}", ["g-0"]), (f"{line[99:]}\n", ["g-0", "g-1"])):
        with Path("run/episodes.jsonl").open("a") as file:
            file.write(text)
        assert search_ids(api) == search_ids(ViewerApi([Path("run")])) == names
    Path("run/episodes.jsonl").write_text("")
    for name in ("h-0", "h-1", "h-2"):
        folder.add_episode(replace(episode, id=name))
    assert (
        search_ids(api) == ["h-0", "h-1", "h-2"] and api.answer("episode", {"run": "run", "id": "h-1"})["reward"] == 1
    )


async def test_aborts_are_grouped_by_cause_whatever_their_numbers(tokenizer):
    episode = await record_episode(tokenizer, ["ls"])
    reasons = ["VM bx_2a4f died after 3 s", "no image", "VM bx_77bc died after 41 s"]
    write_run_folder(Path("run"), [replace(episode, id=str(n), reason=reason) for n, reason in enumerate(reasons)])
    causes = ViewerApi([Path("run")]).answer("aborts", {"run": "run"})
    assert [(cause["cause"], cause["count"]) for cause in causes] == [("VM … died after … s", 2), ("no image", 1)]


def test_the_server_answers_only_its_own_name_and_gives_no_file():
    for name in ("run", "other"):
        write_run_folder(Path(name), [])

    def status(path, host):
        connection = HTTPConnection(*server.server_address)
        connection.request("GET", path, headers={"Host": host})
        return connection.getresponse().status

    with make_server(ViewerApi([Path("run")]), 0) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            hosts = "localhost:1", "127.0.0.1", "evil.example", "localhost.evil.example", ""
            assert [status("/api/curves?run=run", host) for host in hosts] == [200, 200, 403, 403, 403]
            paths = "/../other/config.yaml", "/config.yaml", "/api/curves?run=other", "/api/curves?run=run/../other"
            assert {status(path, "localhost") for path in (*paths, "/api/report?run=run")} == {404}
        finally:
            server.shutdown()
    Path("run/metrics.jsonl").unlink()
    Path("run/metrics.jsonl").symlink_to("../other/metrics.jsonl")
    with pytest.raises(ConfigError, match="leads out"):
        ViewerApi([Path("run")])


def ask(api, endpoint, **query):
    api.answer("runs", {})
    return api.answer(endpoint, {"run": "run", **query})


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.slow
def test_a_step_lists_the_episodes_that_its_metrics_count_and_only_trained_ones_carry_loss(tiny_folder, staleness):
    config = tiny_config(tiny_folder, steps=3, group_size=3, groups_per_step=3, max_staleness=staleness)
    sandgym.train(config, out="run", max_refills=2)
    api = ViewerApi([Path("run")])
    run = sandgym.train(config, out="run", max_refills=2, steps=4, resume=True)
    lines = run.metrics()[1:]
    assert any(line["groups_dropped"] for line in lines) and any(line["groups_trained"] for line in lines)
    for line in lines:
        step = str(line["step"])
        rows = ask(api, "episodes", split="train", **{"from": step, "to": step})["rows"]
        assert len(rows) == line["episodes"]
        assert sum(row["reward"] for row in rows) / len(rows) == pytest.approx(line["reward_mean"])
        trained = [row for row in rows if ask(api, "episode", id=row["id"])["carries_loss"]]
        assert sum(row["tokens"] for row in trained) == line.get("trained_tokens", 0)
    held_out = ask(api, "episode", id=ask(api, "episodes", split="eval")["rows"][0]["id"])
    assert (held_out["step"], held_out["carries_loss"]) == (4, False)


def test_a_released_run_has_no_batches_and_its_steps_match_all_the_same():
    shutil.copytree(Path(__file__).parents[1] / "compatibility/releases/d4db725/lora", "run")
    api = ViewerApi([Path("run")])
    for line in RunFolder.open("run").metrics()[1:]:
        rows = ask(api, "episodes", split="train", **{"from": str(line["step"]), "to": str(line["step"])})["rows"]
        trained = [row for row in rows if ask(api, "episode", id=row["id"])["carries_loss"]]
        assert (len(rows), sum(row["tokens"] for row in trained)) == (line["episodes"], line["trained_tokens"])


def test_runs_appear_and_go_and_a_damaged_one_hides_no_other():
    Path("runs").mkdir()
    api = ViewerApi([Path("runs")])
    assert api.list_runs() == []
    for name in ("run", "no-config", "bad-config", "bad-metrics", "odd-config"):
        write_run_folder(Path("runs", name), []).add_metrics({"step": 0, "success": 1})
    config = Path("runs/run/config.yaml").read_text()
    Path("runs/no-config/config.yaml").unlink()
    Path("runs/bad-config/config.yaml").write_text("a: [")
    Path("runs/bad-metrics/metrics.jsonl").write_text('{\n{"step": 1}\n')
    Path("runs/odd-config/config.yaml").write_text(
        "{format_version: 1, made_by: train, loss: 3, sft_steps: x, model: []}"
    )
    damage = {run["name"]: " ".join(run["damage"]) for run in api.list_runs()}
    assert "config.yaml" in damage["no-config"] and "config.yaml" in damage["bad-config"]
    assert "metrics.jsonl: line 1 is damaged" in damage["bad-metrics"] and damage["run"] == ""
    assert ask(api, "curves")["metrics"] == [{"step": 0, "success": 1}]
    assert api.answer("curves", {"run": "bad-metrics"})["metrics"] == [{"step": 1}]
    result = cli_in_process("view", "--html", "report.html")
    assert result.returncode == 0 and "line 1 is damaged" in result.stderr

    Path("runs/bad-config/config.yaml").write_text(config)
    shutil.rmtree("runs/no-config")
    assert [run["is_open"] for run in api.list_runs()] == [True] * 4
    assert cli_in_process("view", "misspelt").returncode == 2


async def test_what_a_small_run_leaves_of_a_report_goes_to_the_large_one(tokenizer):
    episode = await record_episode(tokenizer, SOLVING_COMMANDS)
    for name, count in (("large", 100), ("small", 2)):
        write_run_folder(Path(name), [replace(episode, id=f"{n}-0", group=str(n)) for n in range(count)])
    api = ViewerApi([Path("large"), Path("small")])
    whole = Report(api)
    assert whole.describe_omissions() == {}
    report = Report(api, budget=len(json.dumps(whole.to_dict())) // 2)
    held = {name: len(rows) for name, rows in report.to_dict()["rows"]}
    assert held["small"] == 2 and 45 < held["large"] < 55
    assert list(report.describe_omissions()) == ["large"]
    assert f"holds {held['large']} of the 100 episodes" in report.describe_omissions()["large"]


def test_an_episode_has_each_steps_reward_and_each_named_one():
    steps = make_step(lambda shell: 1), make_step(lambda shell: {"reward": 0.5, "style": 1})
    sandgym.run([Task(steps=steps)], agent="nop", out="run")
    episode = ask(ViewerApi([Path("run")]), "episode", id="eval-0-0-0")
    parts = {part["name"]: part["score"] for part in episode["reward_parts"]}
    assert parts.items() >= {"step 1": 1, "step 2": 0.5, "style": 0.5}.items()
    assert "step 2: 0.5" in cli_in_process("trace", "run").stdout


@pytest.mark.parametrize("runner", ["pytest -p no:cacheprovider", "pytest -v --color=yes", "unittest"])
def test_failing_tests_are_read_from_a_real_runners_output(runner):
    tests = "import unittest\nclass T(unittest.TestCase):\n  def test_good(_): pass\n  def test_bad(_): assert 0\n"
    Path("test_x.py").write_text(tests)
    result = subprocess.run([sys.executable, "-m", *runner.split()], capture_output=True, text=True)
    [failure] = list_failing_tests(SimpleNamespace(grader_output=result.stdout + result.stderr))
    assert "test_bad" in failure


def test_a_logs_errors_are_no_failing_tests_and_parameters_tell_tests_apart():
    output = "ERROR Could not connect\nt.py::c FAILED\nFAILED t.py::c - no\n"
    output += "FAILED t.py::a[1 - 2] - no\nFAILED t.py::a[1 - 3] - no\nnot ok 1 b"
    failures = list_failing_tests(SimpleNamespace(grader_output=output))
    assert failures == ["t.py::c - no", "t.py::a[1 - 2] - no", "t.py::a[1 - 3] - no", "b"]


class Delegator:
    """Asks a sub-agent, goes on, and then replaces its history with a summary."""

    async def run(self, env, chat):
        history = [Message("system", "Lead."), Message("user", "Do it.")]
        history += [(await chat.complete(history)).message, Message("user", "The helper is done.")]
        await chat.complete([Message("system", "Help."), Message("user", "Look around.")])
        await env.step("ls")
        await chat.complete(history)
        await chat.complete([history[0], Message("user", "So far: nothing.")])


async def test_sub_agents_compactions_and_reasoning_are_told_apart(tokenizer):
    replies = "<think>plan</think>delegate", "helping", "back", "compacted"
    entries = list_entries(await play(make_task(), Delegator(), scripted_policy(tokenizer, replies)))
    shown = [(entry["label"] if entry["kind"] == "conversation" else entry["text"]) for entry in entries[2:-1]]
    assert shown == ["delegate", "sub-agent", "helping", "ls", "", "back", "compaction", "compacted"]
    assert [entry["is_sub_agent"] for entry in entries[2:-1]] == [False, True, True, True, True, False, False, False]
    assert entries[2]["reasoning"] == "plan" and entries[7]["input"] == "The helper is done."

    task = replace(make_task(), steps=(make_step(), make_step()))
    two_steps = await play(task, BashAgent(), scripted_policy(tokenizer, [block("submit")] * 2))
    for episode in (two_steps, replace(two_steps, step_starts=())):
        assert "conversation" not in {entry["kind"] for entry in list_entries(episode)}


def test_a_warm_starts_demonstrations_are_no_pass_rate():
    write_branched_run("grpo", "grpo", "train")
    assert [row["cells"] for grid in ask(ViewerApi([Path("run")]), "tasks") for row in grid["rows"]] == [[(1, 1, 2)]]
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("sft_steps: 0", "sft_steps: 1"))
    assert ask(ViewerApi([Path("run")]), "tasks") == []


@pytest.mark.parametrize(
    ("solved_of_4", "trend"),
    [
        ([0, 0, 0], "never solved"),
        ([4], "always solved"),
        ([2], "partly solved"),
        ([0, 4], "learned"),
        ([0, 4, 4, 4, 4, 4, 4, 4, 4], "learned"),
        ([4, 0], "forgotten"),
        ([0, 0, 4, 4, 1, 0], "forgotten"),
        ([2, 3, 1, 2, 3, 2], "partly solved"),
    ],
)
def test_trends(solved_of_4, trend):
    assert classify_trend([Visit(step, solved, 4) for step, solved in enumerate(solved_of_4)]) == trend
