"""Training islands, which merge through a folder."""

import asyncio
import json
import multiprocessing
from pathlib import Path

import pytest
import torch
from helpers import eventually
from letters import tiny_config
from safetensors.torch import load_file

import sandgym
from sandgym import ConfigError, RunError, RunFolder
from sandgym.loops.islands.merging import split_into_fragments, take_outer_step

DECOUPLED = {"sync": "decoupled", "local_steps": 2, "fragments": 3}


def island(folder, index, islands=None, **changes):
    settings = {"eval": {"enabled": False}, "checkpoint_every": 1, "keep_checkpoints": None, "steps": 4}
    store = {"count": 2, "index": index, "store": str(Path("store").absolute()), "timeout": 60}
    return tiny_config(folder, islands=store | (islands or {}), **settings | changes)


async def train_both(folder, *arguments, **changes):
    configs = [island(folder, index, *arguments, **changes) for index in (0, 1)]
    runs = (sandgym.train_async(config, out=f"island-{index}", resume=True) for index, config in enumerate(configs))
    return await asyncio.gather(*runs)


def weights(checkpoint):
    [path] = checkpoint.glob("*.safetensors")
    return torch.cat([tensor.flatten() for tensor in load_file(path).values()])


def test_the_outer_step_is_torchs_nesterov_sgd():
    parameter = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([parameter], lr=0.7, momentum=0.9, nesterov=True)
    anchor, velocity = torch.ones(1), torch.zeros(1)
    for change in torch.tensor([[-0.3], [0.1], [0.5]]):
        parameter.grad = -change
        optimizer.step()
        anchor, velocity = take_outer_step(anchor, velocity, change, 0.7, 0.9)
        torch.testing.assert_close(anchor, parameter.detach())


def test_fragments_are_of_about_the_same_size():
    assert split_into_fragments({"a": 1, "b": 5, "c": 3, "d": 3}, 2) == [["b", "a"], ["c", "d"]]
    assert split_into_fragments({"a": 1}, 8) == [["a"]]


@pytest.mark.slow
async def test_strict_islands_take_the_mean_of_their_steps_on_their_own_draws(tiny_folder):
    runs = await train_both(tiny_folder, steps=2, groups_per_step=2, group_size=6)
    changes = [weights_of_round(0, index) for index in (0, 1)]
    start, merged = (load_file(folder / "model.safetensors") for folder in (tiny_folder, runs[0].checkpoint(1)))
    assert not torch.equal(changes[0]["model.norm.weight"], changes[1]["model.norm.weight"])
    for name, value in merged.items():
        torch.testing.assert_close(value, start[name] + (changes[0][name] + changes[1][name]) / 2, rtol=0, atol=0)
    assert torch.equal(weights(runs[0].checkpoint()), weights(runs[1].checkpoint()))
    draws = [{episode.draw for episode in run.episodes()} for run in runs]
    assert sorted([*draws[0], *draws[1]]) == list(range(8))
    assert all(line["logprob_gap"] < 1e-4 for run in runs for line in run.metrics()[1:])


def weights_of_round(number, index):
    return load_file(f"store/rounds/{number}-{index}.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("islands", "changes"),
    [
        ({}, {"dtype": "bfloat16"}),
        (DECOUPLED, {}),
        (DECOUPLED, {"algorithm": "ppo", "learner": {"lr": 0.03, "lora": {}}}),
    ],
    ids=["strict-avg", "decoupled", "decoupled-lora"],
)
async def test_islands_learn_and_end_with_the_same_weights(tiny_folder, islands, changes):
    runs = await train_both(tiny_folder, islands, steps=14, **changes)
    assert all(sum(line["reward_mean"] for line in run.metrics()[-3:]) / 3 > 0.7 for run in runs)
    assert torch.equal(weights(runs[0].checkpoint()), weights(runs[1].checkpoint()))
    assert all(run.metrics()[-1]["merges"] >= 4 for run in runs)
    assert not Path("store/rounds/0-0.safetensors").exists()
    with pytest.raises(ConfigError, match="has kept only those from"):  # a machine that was lost with its checkpoints
        await sandgym.train_async(island(tiny_folder, 1, islands, steps=14, **changes), out="new", resume=True)


def test_a_decoupled_island_that_is_stopped_says_that_its_model_is_its_own(tiny_folder, caplog):
    def stop(metrics):
        if metrics["step"]:
            raise sandgym.StopTraining

    sandgym.train(island(tiny_folder, 0, DECOUPLED), callbacks=stop)
    assert "is not the mean of all islands'" in caplog.text


def train_in_process(config, out):
    sandgym.train(config, out=out, resume=True)


@pytest.mark.slow
@pytest.mark.parametrize("islands", [{}, DECOUPLED], ids=["strict-avg", "decoupled"])
def test_an_island_that_is_killed_rejoins(tiny_folder, islands):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["sandgym.loops.training.loop", "transformers.models.llama.modeling_llama"])

    def start(index, **changes):
        config = island(tiny_folder, index, islands, steps=12, checkpoint_every=4, **changes)
        process = context.Process(target=train_in_process, args=(config, Path(f"island-{index}").absolute()))
        process.start()
        return process

    processes = [start(0), start(1)]
    try:
        log = Path("island-1/metrics.jsonl")
        assert eventually(lambda: log.exists() and len(log.read_text().splitlines()) > 6, 120)
        processes[1].kill()
        processes[1].join()
        processes.append(start(1, learner={"lr": 0.02}))  # so its steps come out otherwise the second time
        for process in processes:
            process.join(120)
        assert [process.exitcode for process in processes] == [0, -9, 0]
    finally:
        for process in processes:
            process.kill()
    runs = [RunFolder.open(f"island-{index}") for index in (0, 1)]
    assert (runs[1].path / "undone/metrics.jsonl").exists()
    for step in (12,) if islands else (4, 8, 12):
        assert torch.equal(weights(runs[0].checkpoint(step)), weights(runs[1].checkpoint(step)))
    assert all([line["step"] for line in run.metrics()] == list(range(13)) for run in runs)


@pytest.mark.slow
async def test_an_island_that_stays_away_is_named_and_no_step_is_lost(tiny_folder):
    await train_both(tiny_folder, steps=1)
    with pytest.raises(RunError, match=r"island 1 was last at step 1, and has been silent for 0\.3 s"):
        await sandgym.train_async(island(tiny_folder, 0, {"timeout": 0.3}, steps=2), out="island-0", resume=True)
    runs = await train_both(tiny_folder, steps=2)
    assert torch.equal(weights(runs[0].checkpoint()), weights(runs[1].checkpoint()))


@pytest.mark.slow
def test_a_decoupled_island_goes_on_alone_until_the_timeout(tiny_folder):
    with pytest.raises(RunError, match="island 1 has not taken its first step"):
        sandgym.train(island(tiny_folder, 0, DECOUPLED | {"timeout": 1}, steps=500, checkpoint_every=0), out="o")
    last = RunFolder.open("o").metrics()[-1]
    assert last["step"] > 2 and last["merges"] == 0 and RunFolder.open("o").checkpoint(last["step"]).exists()


@pytest.mark.slow
async def test_islands_that_differ_and_damaged_changes_are_refused(tiny_folder):
    with pytest.raises(RunError, match="island 1 has not taken"):
        await sandgym.train_async(island(tiny_folder, 0, {"timeout": 0.1}), out="first")
    other_model = (await sandgym.train_async(tiny_config(tiny_folder, steps=1))).checkpoint()
    refusals = {
        r"learner.lr \(0.01 there, 0.5 here\)": island(tiny_folder, 1, learner={"lr": 0.5}),
        "the model's weights": island(other_model, 1),
        "islands.sync": island(tiny_folder, 1, {"sync": "decoupled"}),
        "island 0 has already joined": island(tiny_folder, 0),
        "no group may span a merge": island(tiny_folder, 1, max_staleness=1),
    }
    for message, config in refusals.items():
        with pytest.raises(ConfigError, match=message):
            await sandgym.train_async(config, out="second")
    assert not Path("second").exists()

    header = json.loads(Path("store/rounds/0-0.json").read_text())
    Path("store/rounds/0-0.json").write_text(json.dumps(header | {"sha256": "0"}))
    with pytest.raises(RunError, match=r"0-0.safetensors is damaged"):
        await sandgym.train_async(island(tiny_folder, 1, concurrency=3))
