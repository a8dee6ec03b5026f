"""Changing a run from outside: callbacks, losses, algorithms, the best checkpoint, and the Python API."""

import asyncio
import logging
from pathlib import Path

import pytest
import torch
from helpers import cli_in_process, make_step, write_task
from letters import Speaker, letters, tiny_config
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import sandgym
from sandgym import ConfigError, RunError, RunFolder, StopTraining, Task
from sandgym.loops.config import load_config
from sandgym.loops.training.best_metric import BestMetric
from sandgym.runs.checkpoints import read_manifest

SMALL = {"group_size": 4, "eval": {"count": 1}, "eval_every": 0, "checkpoint_every": 0}
EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def config(tiny_folder, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES.parent)
    return tiny_config(tiny_folder, **SMALL)


def list_folders(run):
    return sorted(path.name for path in (run.path / "checkpoints").iterdir())


def stop_at(metrics, step):
    if metrics["step"] == step:
        raise StopTraining


@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.slow
def test_a_callback_stops_a_run_with_a_final_checkpoint_and_it_can_go_on(config, step):
    seen = []

    async def note(metrics):
        seen.append(dict(metrics))
        metrics.clear()

    run = sandgym.train(config, steps=3, callbacks=[note, {"name": stop_at, "step": step}, note], out="o")
    assert seen[::2] == seen[1::2] == run.metrics() and len(run.metrics()) == step + 1
    assert list_folders(run) == ["final"] and read_manifest(run.checkpoint()).progress.step == step
    assert [line["step"] for line in sandgym.train(config, steps=3, out="o", resume=True).metrics()] == [0, 1, 2, 3]


def test_a_callback_that_fails_is_named_and_loses_no_step(config):
    with pytest.raises(RunError, match="the callback <lambda> failed on step 1: ZeroDivisionError"):
        sandgym.train(config, steps=3, callbacks=lambda metrics: 1 / (1 - metrics["step"]), out="o")
    assert list_folders(RunFolder.open("o")) == ["step-000001"]
    with pytest.raises(ConfigError, match="was an object in a Python program"):
        sandgym.train("o/config.yaml", out="o", resume=True)


@pytest.mark.slow
def test_task_weights_from_a_callback_hold_and_survive_a_resume(config, tmp_path, caplog):
    for name in "a/1", "a/2", "b/3", "b/4":
        write_task(tmp_path / name)

    def reweigh(metrics, run):
        if metrics["step"] == 1:
            run.set_task_weights({"a": 0, "4": 0, "typo": 1})

    config |= {"tasks": ["a", "b"], "groups_per_step": 4, "group_size": 2}
    sandgym.train(config, steps=2, callbacks=reweigh, out="o")
    run = sandgym.train(config, steps=3, out="o", resume=True)
    by_step = [{e.task for e in run.episodes() if (e.split, e.step) == ("train", step)} for step in range(3)]
    assert by_step == [set("1234"), {"3"}, {"3"}]
    assert "'typo', which seems to name no task" in caplog.text and "'a'" not in caplog.text


@sandgym.family
def other(draw):
    return Task(steps=(make_step(),), files={"salt": str(draw.rng.random())})


@pytest.mark.slow
def test_a_resume_goes_on_under_other_weights_and_repeats_no_task(config, monkeypatch):
    def train(steps, tasks):
        return sandgym.train(config, tasks=tasks, steps=steps, groups_per_step=4, group_size=2, out="o", resume=True)

    train(1, [letters, other])
    with monkeypatch.context() as killed, pytest.raises(ZeroDivisionError):  # just as the new weights are stored
        killed.setattr("sandgym.loops.training.checkpointing.reopen_run", lambda *_: 1 / 0)
        train(2, [{"path": letters, "weight": 3}, {"path": other, "weight": 1}])
    train(2, [{"path": letters, "weight": 3}, {"path": other, "weight": 1}])
    run = train(3, [{"path": letters, "weight": 1}, {"path": other, "weight": 3}])
    trained = [episode for episode in run.episodes() if episode.split == "train"]
    assert [sum(e.kind == "letters" for e in trained if e.step == step) for step in range(3)] == [4, 6, 2]
    assert len({episode.task for episode in trained}) == 12


@pytest.mark.slow
def test_the_early_stopping_example_stops_and_the_best_checkpoint_is_kept(config):
    assert all(len((EXAMPLES / name).read_text().splitlines()) < 30 for name in ("early_stopping.py", "custom_loss.py"))
    settings = {"callbacks": "examples.early_stopping:stop_on_plateau", "keep_best": "eval_success", "group_size": 12}
    run = sandgym.train(config, steps=40, eval_every=1, eval={"count": 4}, keep_checkpoints=1, **settings)
    scores = [line["eval_success"] for line in run.metrics()]
    best = read_manifest(run.best_checkpoint).progress.step
    assert best == scores.index(max(scores)) == len(scores) - 3
    assert list_folders(run) == ["best", "final"]
    assert AutoModelForCausalLM.from_pretrained(run.best_checkpoint)


@pytest.mark.slow
def test_the_best_checkpoint_holds_its_steps_weights_across_a_resume(config):
    config |= {"keep_best": "lr", "checkpoint_every": 1, "keep_checkpoints": None, "algorithm": "ppo"}
    config["learner"] |= {"warmup_steps": 1, "final_lr_ratio": 0.1, "decay_steps": 3}
    sandgym.train(config, steps=3, out="o")
    run = sandgym.train(config, steps=4, out="o", resume=True)
    best, second = (load_file(folder / "model.safetensors") for folder in (run.best_checkpoint, run.checkpoint(2)))
    torch.testing.assert_close(best, second, rtol=0, atol=0)


def test_a_warm_starts_lines_are_never_the_best_but_by_their_evaluations():
    lines = [{"step": 1, "success": 1, "eval_success": 0.5}, {"step": 2, "success": 0.2, "eval_success": 0.4}]
    assert list(map(BestMetric("success", {}, sft_steps=1).update, lines)) == [False, True]
    assert list(map(BestMetric("eval_success", {}, sft_steps=1).update, lines)) == [True, False]
    assert list(map(BestMetric("-eval_success", {}, sft_steps=1).update, lines)) == [True, True]


def test_task_weights_that_are_set_as_a_run_fails_are_kept(config, monkeypatch):
    async def fail(self):
        raise RunError("the sync failed")

    monkeypatch.setattr("sandgym.loops.training.loop.TrainingLoop._sync_weights", fail)
    with pytest.raises(RunError, match="the sync failed"):
        sandgym.train(
            config, callbacks=lambda line, run: line["step"] and run.set_task_weights({"letters": 2}), out="o"
        )
    assert read_manifest(RunFolder.open("o").checkpoint(1)).progress.cursor.task_weights == {"letters": 2}


def test_keys_that_a_users_algorithm_may_not_read_are_warned_of():
    class Plain(sandgym.Algorithm):
        def loss(self, inputs):
            return sandgym.LossOutputs(-inputs.logprobs)

    [warning] = load_config("demo", {"algorithm": Plain, "loss.advantage": "rloo"}).make_algorithm().list_warnings()
    assert warning.startswith("loss.advantage: no effect, unless Plain reads it")


def test_a_mistyped_best_metric_stops_the_run_at_its_first_line(config):
    with pytest.raises(RunError, match="no metric is named eval_sucess, and the closest are eval_success"):
        sandgym.train(config, keep_best="eval_sucess")


@pytest.mark.slow
def test_the_custom_loss_example_trains_and_logs_its_metric(config):
    def first_step(**loss):
        return sandgym.train(config, steps=1, group_size=12, loss=loss).metrics()[1]

    line = first_step(policy="examples.custom_loss:asymmetric_reinforce")
    assert line["positive_fraction"] == pytest.approx(line["reward_mean"])
    reinforce = first_step(policy=lambda inputs: -inputs.tokens.advantages * inputs.logprobs)
    assert line["grad_norm"] != pytest.approx(reinforce["grad_norm"]) == first_step()["grad_norm"]


@pytest.mark.slow
def test_an_algorithm_a_family_an_agent_and_an_estimator_are_given_as_objects(config):
    class Cautious(sandgym.GRPO):
        def loss(self, inputs):
            return sandgym.LossOutputs(super().loss(inputs).loss, {"mine": inputs.tokens.rewards})

    objects = {
        "algorithm": Cautious,
        "agent": Speaker,
        "tasks": letters,
        "loss": {"advantage": lambda rewards: rewards},
    }
    run = sandgym.train(config, steps=1, group_size=12, **objects, out="o")
    stored = run.read_config()
    assert (stored["algorithm"], stored["agent"]) == ("<python>:Cautious", {"name": "letters:Speaker"})
    line = sandgym.train(config, steps=2, group_size=12, **objects, out="o", resume=True).metrics()[-1]
    assert line["mine"] == pytest.approx(line["reward_mean"]) and line["grad_norm"] > 0


async def test_two_agents_of_one_class_are_not_mixed_up():
    class Runner:
        uses_model = False

        def __init__(self, command, hook=None):
            self.command = command

        async def run(self, env, chat):
            await env.step(self.command)

    agents = Runner("echo a"), Runner("echo b"), {"name": Runner, "command": "echo c", "hook": print}
    runs = await asyncio.gather(*(sandgym.run_async("hello", agent=agent) for agent in agents))
    assert [episode.turns[0].observation for [episode] in runs] == ["a\n", "b\n", "c\n"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": {"policy": lambda inputs: inputs.logprobs.mean()}}, "must give a loss for each token"),
        ({"loss": {"policy": lambda inputs: inputs.tokens.advantages}}, "would train nothing"),
        ({"loss": {"policy": "no.such:loss"}}, "loss.policy: cannot load"),
        ({"loss": {"policy": "ddpo"}}, "choose from clip, gspo, cispo, dppo"),
        ({"algorithm": "json:loads"}, "must be a subclass of sandgym.Algorithm"),
        ({"callbacks": lambda: None}, "callbacks: .*too many positional"),
        ({"algorithm": "dpo"}, "give a run's folder, or policy"),
        ({"algorithm": "distill"}, "teacher: algorithm=distill needs one"),
        ({"teacher": "t"}, "set algorithm=distill"),
        ({"algorithm": "distill", "teacher": "t", "loss": {"advantage": "rloo"}}, "has no use for it"),
        ({"algorithm": "ppo", "loss": {"credit": "step"}}, "loss.credit: algorithm=ppo has no use"),
        ({"trainer": "verl", "callbacks": print}, "callbacks: leave it out"),
        ({"algorithm": "dpo", "demonstrations": {"source": "policy", "per_task": 1}}, "needs 2 or more"),
        ({"algorithm": "sft", "keep_best": "success"}, "use eval_success"),
        ({"sft_batch": 4}, "sft_batch: it is for SFT"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(config, settings, message):
    with pytest.raises(ConfigError, match=message):
        sandgym.train(config, **settings, out="o")
    assert not Path("o").exists()


async def test_train_async_leaves_the_loop_free_and_shows_progress(config, capsys):
    training = asyncio.create_task(sandgym.train_async(config, steps=1, progress=True))
    ticks = 0
    while not training.done():
        await asyncio.sleep(0.001)
        ticks += 1
    assert ticks > 10 and training.result().checkpoint().exists()
    shown = capsys.readouterr().err
    assert "step 1/1: sampling" in shown and "step   1  reward" in shown


def test_a_file_of_tasks_and_an_agent_is_loaded_once(tmp_path, capfd):
    Path("once_only.py").write_text(
        "import sandgym\nopen('loads', 'a').write('x')\nTASKS = sandgym.load_tasks('hello')\n"
        "class Idle:\n    uses_model = False\n    async def run(self, env, chat): pass\n"
    )
    assert cli_in_process("run", "once_only.py", "--agent", "once_only:Idle").returncode == 0
    assert Path("loads").read_text() == "x" and not Path("__pycache__").exists()
    sandgym.run("once_only.py", agent="nop")  # a later run sees any edit
    assert Path("loads").read_text() == "xx"


def test_steps_that_train_nothing_say_so_and_so_does_the_run(tiny_folder):
    Path("c.yaml").write_text(
        f"model: {tiny_folder}\ntasks: hello\nagent: letters:Speaker\nlimits: {{tokens_per_turn: 1}}"
    )
    small = "steps=2", "groups_per_step=1", "group_size=2", "max_refills=0", "eval.enabled=false"
    result = cli_in_process("train", "c.yaml", *small)
    assert "step 1 trains nothing, as none of its episodes was solved. Try a warm start" in result.stderr
    assert "step 2 trains nothing" in result.stderr and result.stderr.count("Try a warm start") == 1
    assert "Trained" not in result.stdout and "is unchanged" in result.stdout


def test_a_warm_start_is_turned_off_by_its_steps_alone(caplog):
    caplog.set_level(logging.WARNING)
    assert len(load_config("code", {"sft_steps": 0}).phases) == 1
    result = cli_in_process("train", "code", "sft_steps=0", "model=./absent", "--dry-run")
    assert result.returncode == 0 and "sft_batch has no effect" in result.stderr


def test_a_dry_run_checks_a_gpu_config_on_any_machine(tiny_folder):
    def dry_run(*overrides):
        return cli_in_process("train", "gpu", f"model={tiny_folder}", "--dry-run", *overrides)

    result = dry_run("limits.context=2048")
    assert result.returncode == 0 and "Sandboxes: NOT CHECKED" in result.stdout and "2,048 tokens" in result.stdout
    assert "limits.context: 16384 is more than" in dry_run().stderr
    assert dry_run("tasks=nowhere").returncode == dry_run("callbacks=no:thing").returncode == 2
    assert not list(Path().iterdir())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_a_lora_checkpoint_holds_only_its_adapter_and_still_serves_as_a_model(config, dtype):
    from sandgym.policy.models import load_model

    config |= {"algorithm": "ppo", "checkpoint_every": 1, "dtype": dtype, "learner": {"lr": 0.01, "lora": {}}}
    run = sandgym.train(config, steps=2)
    stopped = sandgym.train(config, steps=2, callbacks={"name": stop_at, "step": 1})
    step = run.checkpoint(1)
    assert not (step / "model.safetensors").exists() and list_folders(stopped) == ["final"]

    whole = load_file(stopped.checkpoint() / "model.safetensors")
    assert cli_in_process("merge", step, "--out", "merged", "--dtype", dtype).returncode == 0
    torch.testing.assert_close(load_file("merged/model.safetensors"), whole, rtol=0, atol=0)
    ids = torch.tensor([[5, 6, 7]])
    if dtype == "float32":
        expected = load_model(str(stopped.checkpoint()), torch.float32, torch.device("cpu"))(ids).logits
        torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(step)(ids).logits, expected, atol=1e-4, rtol=0)
        on_top = sandgym.train(config, model=str(step), steps=2, **{"learner.lora.merge_checkpoints": True})
        assert (on_top.checkpoint(1) / "model.safetensors").exists()
        assert str(step.resolve()) in (on_top.checkpoint() / "adapter/adapter_config.json").read_text()
