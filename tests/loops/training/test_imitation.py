"""Learning from another model: SFT and DPO on a stored run, and on-policy distillation."""

import json
import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
from endpoint import completion, run_episode, tool_call  # noqa: F401
from helpers import block, call, make_step
from letters import letters, tiny_config
from tiny import tiny_model
from transformers import AutoConfig

import sandgym
from sandgym import ConfigError, RunError, RunFolder, Task
from sandgym.loops.config import load_config
from sandgym.loops.rollout.stored_episodes import StoredEpisodes

SOLVE = "sed -i s/Helo/Hello/ greet.sh"
NO_SANDBOXES = {"eval": {"enabled": False}, "provider": "docker"}  # no engine can be reached in these tests


@pytest.fixture(scope="module")
def student(tiny_folder, tmp_path_factory):
    """The tiny model, with room for the tools' descriptions in single bytes."""
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("student") / "model")
    AutoConfig.from_pretrained(folder, max_position_embeddings=8192).save_pretrained(folder)
    return folder


@pytest.fixture
async def endpoint_run(run_episode):  # noqa: F811
    """The folder of a solved `tools` episode from an endpoint, which reasons, and reuses its calls' ids."""
    calls = [tool_call("shell", json.dumps({"command": SOLVE})), tool_call("shell", '{"command":"ls"}', "c2")]
    episode = await run_episode(
        completion("Writing <|im_end|> it.", "tool_calls", tool_calls=calls, reasoning_content="Sed will do."),
        completion(None, "tool_calls", tool_calls=[tool_call("submit")]),
        agent="tools",
    )
    assert episode.solved
    return "o"


async def sft(student, source, **changes):
    settings = {"model": student, "tasks": "hello", "agent": "tools", "algorithm": "sft", "steps": 1, "sft_batch": 1}
    settings |= {"eval": {"enabled": False}, "demonstrations": source, "limits": {"tokens_per_turn": 400}}
    return await sandgym.train_async({**settings, "model": str(student)}, **changes)


def trained_episodes(run):
    return [episode for episode in run.episodes() if episode.split == "train"]


def replies(episode):
    return [episode.trajectory.segments[index].text for index in episode.trajectory.replies]


async def test_an_endpoints_calls_are_trained_in_the_students_format_with_no_sandbox(student, endpoint_run):
    run = await sft(student, endpoint_run, **NO_SANDBOXES)
    [rendered] = trained_episodes(run)
    second_call = call("shell", command="ls").replace('"command": ', '"command":')
    first = f"<think>\nSed will do.\n</think>\n\nWriting <|im_end|> it.\n{call('shell', command=SOLVE)}\n{second_call}"
    assert replies(rendered) == [first, call("submit")]
    [row] = rendered.trajectory.rows()
    assert run.metrics()[1]["trained_tokens"] == len(row.positions) > 200

    # The real agent and sandbox give the very same tokens.
    [replayed] = trained_episodes(await sft(student, {"source": endpoint_run, "replay": True}))
    assert replayed.solved and replayed.timings and replayed.trajectory.rows() == [row]


async def test_reasoning_can_be_left_out_and_another_prompt_means_a_replay(student, endpoint_run, caplog):
    caplog.set_level("INFO")
    run = await sft(student, {"source": endpoint_run, "reasoning": False}, **{"agent.system": "Be brief."})
    [episode] = trained_episodes(run)
    assert "Be brief." in episode.trajectory.segments[0].text and replies(episode)[0].startswith("Writing")
    assert episode.solved and "the agent or its options differ" in caplog.text


@pytest.mark.parametrize(
    ("changes", "quoted"),
    [
        ({"limits": {"tokens_per_turn": 20}}, "hello: .*tokens_per_turn.* leave 20"),
        ({"agent": "bash"}, "No command found"),
    ],
)
async def test_if_no_demonstration_works_the_run_stops_and_quotes_the_first(student, endpoint_run, changes, quoted):
    with pytest.raises(RunError, match=f"no demonstration can be trained on.*{quoted}"):
        await sft(student, endpoint_run, **changes, steps=100, sft_batch=32, max_refills=0)


async def test_the_tools_agent_learns_from_solutions(student):
    [episode] = trained_episodes(await sft(student, "oracle"))
    assert episode.solved and replies(episode)[0].startswith('<tool_call>\n{"name": "shell"')
    assert replies(episode)[-1] == call("submit")


async def test_dpo_pairs_an_endpoints_episodes_and_a_cut_reply_gets_no_stop_token(student, run_episode):  # noqa: F811
    script = completion(block(SOLVE)), completion("I would", "length")
    await run_episode(*script, per_task=2, concurrency=1, limits={"turns": 1})
    run = await sft(student, "o", algorithm="dpo", agent="bash", sft_batch=None, groups_per_step=1, **NO_SANDBOXES)
    winner, loser = trained_episodes(run)
    assert (replies(winner), replies(loser)) == ([block(SOLVE)], ["I would"])
    assert [len(e.trajectory.segments[1].ids) for e in (winner, loser)] == [len(block(SOLVE)) + 1, len("I would")]
    assert run.metrics()[1]["dpo_pairs"] == 1 and run.metrics()[1]["loss"] == pytest.approx(0.6931, abs=1e-4)


@pytest.mark.slow
def test_dpo_trains_a_models_own_episodes_as_they_were_sampled_and_resumes(tiny_folder):
    config = tiny_config(tiny_folder, limits={"tokens_per_turn": 1}, eval={"enabled": False}, group_size=3)
    stored = sandgym.run(config=config, split="train", count=3, per_task=12, out="stock")
    config |= {"algorithm": "dpo", "demonstrations": "stock", "groups_per_step": 3, "learner": {"lr": 0.003}}
    unbroken = sandgym.train(config, steps=4)
    sandgym.train(config, steps=2, out="o")
    run = sandgym.train(config, steps=4, out="o", resume=True)

    sampled = {(episode.task, episode.trajectory.rows()[0].ids, episode.reward) for episode in stored}
    assert {(e.task, e.trajectory.rows()[0].ids, e.reward) for e in run.episodes()} <= sampled
    margins = [line["dpo_margin"] for line in run.metrics()[1:]]
    assert margins == [line["dpo_margin"] for line in unbroken.metrics()[1:]] and margins[0] == 0 < margins[-1]
    assert all(line["groups_trained"] == 3 for line in run.metrics()[1:])


def test_dpo_needs_episodes_that_differ_on_one_task(tiny_folder):
    config = tiny_config(tiny_folder)
    sandgym.run(config=config, split="train", count=8, out="stock")
    with pytest.raises(ConfigError, match=r"no two episodes with different rewards.*-n 8"):
        sandgym.train(config, algorithm="dpo", demonstrations="stock")


def test_the_diffs_of_stored_episodes_stay_on_disk_until_they_are_drawn():
    [episode] = sandgym.run("hello", agent="oracle", out="stock")
    diff = "+" * 2**20
    for member in range(1, 9):
        RunFolder.open("stock").add_episode(replace(episode, id=f"{episode.group}-{member}", diff=diff))
    config = load_config(None, {"tasks": "hello", "algorithm": "sft", "demonstrations": "stock"})
    tasks = config.task_set()
    tracemalloc.start()
    try:
        stored = StoredEpisodes(config, tasks)
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held_bytes < 4 * len(diff)
    assert any(stored.choose(episode.task, draw)[0].diff == diff for draw in range(8))


def test_a_task_whose_files_have_changed_is_replayed_and_graded_anew(tiny_folder):
    def make(salt, reward):
        async def grade(shell):
            return reward

        return [Task(id="t", steps=(make_step(grade),), files={"salt": salt})]

    config = tiny_config(tiny_folder, eval={"enabled": False})
    sandgym.run(make("a", 1), config=config, out="stored")
    settings = {"algorithm": "sft", "demonstrations": "stored", "steps": 1, "sft_batch": 1}
    with pytest.raises(RunError, match="scored 0 in its replay"):
        sandgym.train(config, tasks=make("b", 0), **settings)


def distill(tiny_folder, teacher, **changes):
    settings = {"algorithm": "distill", "teacher": str(teacher), "eval": {"enabled": False}, "tasks": letters}
    return sandgym.train(tiny_config(tiny_folder, **settings | changes))


def test_a_student_that_equals_its_teacher_has_nothing_to_learn(tiny_folder):
    settings = {"agent": "letters:Speller", "limits": {"tokens_per_turn": 3}, "sampling": {"temperature": 0.7}}
    line = distill(tiny_folder, tiny_folder, steps=1, group_size=3, **settings).metrics()[1]
    assert line["trained_tokens"] > 12 and abs(line["teacher_kl"]) < 1e-5 and line["grad_norm"] < 1e-4


def test_a_teacher_with_another_tokenizer_is_refused(tiny_folder, tokenizer):
    tiny_model().save_pretrained("teacher")
    tokenizer.save_pretrained("teacher")
    with pytest.raises(ConfigError, match="teacher: teacher has another tokenizer"):
        distill(tiny_folder, "teacher")
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_student_learns_the_task_from_its_teacher_with_no_reward(tiny_folder):
    teacher = sandgym.train(tiny_config(tiny_folder, steps=12), out="teacher").checkpoint()
    lines = distill(tiny_folder, teacher, steps=12, shuffle_rewards=True).metrics()[1:]
    assert lines[0]["reward_mean"] < 0.5 and sum(line["reward_mean"] for line in lines[-3:]) / 3 > 0.8
    assert lines[-1]["teacher_kl"] < lines[0]["teacher_kl"] / 2
